"""The models on this machine: pinned hub revisions, and the names from `captiond models add`."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from captiond_core.atomic_write import write_atomically
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.settings import Settings

_MODEL_NAME = re.compile(r"\w[\w./@-]{0,99}", re.ASCII)


class FileKeyValueStore:
    """Stores each key's text in a separate file, so that writers need no shared lock."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def read_entries(self) -> dict[str, str]:
        keys = sorted(unquote(path.name) for path in self._directory.glob("[!.]*"))
        return {key: value for key in keys if (value := self.get(key))}

    def get(self, key: str) -> str | None:
        try:
            return self._get_path(key).read_text("utf-8").strip("\r\n") or None
        except OSError:
            return None

    def get_mtime_ns(self, key: str) -> int | None:
        """Return the time of the last `put` of `key`, or None if `key` is absent."""
        try:
            return self._get_path(key).stat().st_mtime_ns
        except OSError:
            return None

    def put(self, key: str, value: str) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        with write_atomically(self._get_path(key), mode=0o644) as file:
            file.write(f"{value}\n".encode())

    def delete(self, key: str) -> None:
        self._get_path(key).unlink(missing_ok=True)

    def _get_path(self, key: str) -> Path:
        return self._directory / quote(key, safe="@", errors="surrogateescape")


def open_pinned_revisions(settings: Settings) -> FileKeyValueStore:
    """Open the store of commit hashes by hub model id. Only `captiond models pull` updates one."""
    return FileKeyValueStore(settings.cache_dir / "pins")


def open_download_records(settings: Settings) -> FileKeyValueStore:
    """Open the store of the files added to Hugging Face's cache, as JSON by repository."""
    return FileKeyValueStore(settings.cache_dir / "downloads")


def open_registered_models(settings: Settings) -> FileKeyValueStore:
    """Open the store that maps a model name to a directory, or to a hub id and commit hash."""
    return FileKeyValueStore(settings.home / "models")


def resolve_source(model: str, settings: Settings) -> str:
    return open_registered_models(settings).get(model) or model


def find_model_directory(source: str) -> Path | None:
    path = os.path.expanduser(source)  # noqa: PTH111 - pathlib raises for an unknown user
    return Path(path) if os.path.isdir(path) else None  # noqa: PTH112 - Path may raise OSError


def is_available_locally(model: str, settings: Settings) -> bool:
    """Return whether `model` can be loaded without a download."""
    return bool(
        open_registered_models(settings).get(model)
        or open_pinned_revisions(settings).get(model)
        or find_model_directory(model)
    )


def validate_model_name(name: str) -> None:
    if not _MODEL_NAME.fullmatch(name):
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST,
            f"{name!r} is not a valid model name. Pass --name with only letters, digits and ._-/",
        )
