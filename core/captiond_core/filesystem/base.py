"""The interface to users' directories and buckets, which hold sources and outputs."""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO, Protocol

from captiond_core.filesystem.allowlist import S3_SCHEME, PathAllowlist
from captiond_core.filesystem.entries import Entry
from captiond_core.filesystem.local import LocalFileSystem
from captiond_core.paths import GlobFilter


class FileSystem(Protocol):
    """A location is an absolute path or an `s3://` URL. Every failure raises `CaptiondError`."""

    def scan(self, directory: str, glob_filter: GlobFilter) -> Iterator[Entry]: ...

    def list_names(self, directory: str) -> list[str]:
        """Return the names of the direct children of `directory`."""

    def exists(self, location: str) -> bool: ...

    def get_fingerprint(self, location: str) -> str:
        """Return a value that changes when the file's content changes."""

    def open(self, location: str) -> AbstractContextManager[IO[bytes]]: ...

    def write(self, location: str, content: IO[bytes]) -> None:
        """Replace the file at `location` atomically, even across a power failure."""

    def check_write_access(self, directory: str, *, probe_write: bool) -> None:
        """Raise if `directory` is not writable. `probe_write` tests it with a temporary file."""


def get_filesystem(location: str, allowlist: PathAllowlist) -> FileSystem:
    if location.startswith(S3_SCHEME):
        from captiond_core.filesystem.s3 import S3FileSystem  # boto3 is slow to import

        return S3FileSystem(allowlist)
    return LocalFileSystem(allowlist)


def read_limited_bytes(file: IO[bytes], limit_bytes: int) -> bytes:
    """Read up to `limit_bytes` in chunks, because `read(n)` allocates n bytes in advance."""
    content = io.BytesIO()
    while chunk := file.read(min(2**16, limit_bytes - content.tell())):
        content.write(chunk)
    return content.getvalue()
