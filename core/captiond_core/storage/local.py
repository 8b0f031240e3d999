"""Objects as files under one directory."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from captiond_core.storage.base import ByteRange, StorageError


class LocalStorage:
    """A key is written once and recorded only afterwards, so no reader sees a partial file."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def create_bucket(self) -> None:
        self.check_availability()  # `open_storage` creates `_root` if its volume is mounted

    def create_root(self) -> None:
        with _translate_errors():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def put(self, key: str, content: IO[bytes], *, durable: bool) -> None:
        self.check_availability()  # otherwise mkdir would recreate the root on an empty mount point
        path = self._root / key
        with _translate_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())

    def get(self, key: str, byte_range: ByteRange | None = None) -> bytes | None:
        with (
            _translate_errors(),
            suppress(FileNotFoundError),
            (self._root / key).open("rb") as file,
        ):
            if byte_range is None:
                return file.read()
            file.seek(byte_range[0])
            return file.read(byte_range[1] - byte_range[0])
        self.check_availability()  # on an unmounted volume the object is unavailable, not missing
        return None

    def list_objects(self, directory: str) -> Iterator[tuple[str, datetime]]:
        for parent_directory, _, filenames in os.walk(self._root / directory):
            for path in (Path(parent_directory, name) for name in filenames):
                with _translate_errors(), suppress(FileNotFoundError):
                    modified_at = datetime.fromtimestamp(path.stat().st_mtime, UTC)
                    yield path.relative_to(self._root).as_posix(), modified_at

    def delete(self, keys: Sequence[str]) -> None:
        paths = [self._root / key for key in keys]
        self.check_availability()
        last_error = None
        for path in paths:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                last_error = error
        # Remove empty job directories, but not top-level ones, which have concurrent writers.
        for directory in {path.parent for path in paths}:
            if self._root not in (directory, directory.parent):
                with suppress(OSError):
                    directory.rmdir()
        if last_error:
            raise StorageError(str(last_error))

    def list_deleted_keys(self, directory: str) -> Iterator[str]:
        return iter(())

    def purge_versions(self, keys: Sequence[str]) -> None:
        """No-op: local storage is not versioned."""

    def check_availability(self) -> None:
        if not (self._root.is_dir() and os.access(self._root, os.W_OK)):
            raise StorageError(f"{self._root} is missing or not writable. Is its volume mounted?")


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(str(error)) from error
