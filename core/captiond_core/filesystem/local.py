"""The `FileSystem` implementation for local directories."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from captiond_core.atomic_write import PREFIX, write_atomically
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.allowlist import PathAllowlist
from captiond_core.filesystem.entries import Entry
from captiond_core.filesystem.errors import build_read_error, translate_write_errors
from captiond_core.filesystem.walk import DirectoryWalker
from captiond_core.paths import GlobFilter, escape_path, unescape_path


class LocalFileSystem:
    def __init__(self, allowlist: PathAllowlist) -> None:
        self._allowlist = allowlist

    def scan(self, directory: str, glob_filter: GlobFilter) -> Iterator[Entry]:
        if not self.exists(directory):
            raise build_missing_source_error(directory)
        walker = DirectoryWalker(glob_filter, self._allowlist)
        return walker.walk_tree(str(self._resolve_path(directory)))

    def list_names(self, directory: str) -> list[str]:
        try:
            return list(map(escape_path, os.listdir(self._resolve_path(directory))))  # noqa: PTH208
        except OSError as error:
            raise build_read_error("directory", error) from error

    def exists(self, location: str) -> bool:
        return os.path.lexists(unescape_path(location))

    def get_fingerprint(self, location: str) -> str:
        try:
            stat_result = self._resolve_path(location).stat()
        except OSError as error:
            raise build_read_error("file", error) from error
        return f"{stat_result.st_size} {stat_result.st_mtime_ns} {stat_result.st_ctime_ns}"

    @contextmanager
    def open(self, location: str) -> Iterator[IO[bytes]]:
        try:
            with open(self._resolve_path(location), "rb", opener=_open_descriptor) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise OSError(errno.EINVAL, "Not a regular file")
                yield file
        except OSError as error:
            raise build_read_error("file", error) from error

    def write(self, location: str, content: IO[bytes]) -> None:
        directory, _, file_name = location.rpartition("/")
        path = Path(
            unescape_path(
                f"{self._allowlist.resolve_allowed_location(directory or '/')}/{file_name}"
            )
        )
        with translate_write_errors(location):
            if path.is_symlink():  # a write through a link could overwrite any file
                raise OSError(errno.ELOOP, "Is a symbolic link")
            with write_atomically(path, durable=True) as file:
                _copy_permissions(path, file.fileno())
                shutil.copyfileobj(content, file)

    def check_write_access(self, directory: str, *, probe_write: bool) -> None:
        if probe_write or not os.access(unescape_path(directory), os.W_OK):
            with translate_write_errors(directory):
                tempfile.TemporaryFile(prefix=PREFIX, dir=self._resolve_path(directory)).close()

    def _resolve_path(self, location: str) -> Path:
        return Path(unescape_path(self._allowlist.resolve_allowed_location(location)))


def build_missing_source_error(location: str, *, field: str | None = None) -> CaptiondError:
    return CaptiondError(
        ErrorCode.SOURCE_UNAVAILABLE,
        f"{location} does not exist. Check that its volume is mounted. Nothing was removed.",
        field=field,
    )


def _open_descriptor(path: str, flags: int) -> int:
    # `path` may have become a symbolic link or a FIFO since it was resolved.
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _copy_permissions(path: Path, descriptor: int) -> None:
    """Apply the mode and owner of `path`, if it exists, to the file `descriptor`."""
    with suppress(FileNotFoundError, PermissionError):  # only root may change a file's owner
        stat_result = path.stat()
        os.fchmod(descriptor, stat.S_IMODE(stat_result.st_mode))
        os.fchown(descriptor, stat_result.st_uid, stat_result.st_gid)
