"""A buffer for an incoming image, which checks its size and format and computes its hash."""

import hashlib
from tempfile import SpooledTemporaryFile
from typing import IO

from captiond_core.images import formats
from captiond_core.storage import StorageError

_IN_MEMORY_BYTES = 2**20


class Spool:
    """Raises `CaptiondError` as soon as `limit_bytes` is exceeded or the format is unsupported."""

    def __init__(self, *, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 - closed by close()
        self._hash = hashlib.sha256()
        self._header = b""
        self._size = 0
        self.final_url: str | None = None  # the last redirect's target, also if the fetch failed

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    @property
    def is_in_memory(self) -> bool:
        return self._size <= _IN_MEMORY_BYTES

    @property
    def memory_bytes(self) -> int:
        return self._size if self.is_in_memory else 0

    def write(self, chunk: bytes) -> None:
        self._size += len(chunk)
        formats.check_file_size(self._size, limit_bytes=self._limit_bytes)
        if len(self._header) < formats.HEADER_BYTES:
            self._header += chunk[: formats.HEADER_BYTES]
            if len(self._header) >= formats.HEADER_BYTES:
                formats.detect_format(self._header)
        self._hash.update(chunk)
        try:
            self._file.write(chunk)
        except OSError as error:
            raise StorageError(f"Writing the temporary file failed: {error}") from error

    def validate_format(self) -> None:
        """Validate the header at EOF: `write` skips files shorter than `HEADER_BYTES`."""
        formats.detect_format(self._header)

    def rewind_file(self) -> IO[bytes]:
        self._file.seek(0)
        return self._file

    def close(self) -> None:
        self._file.close()
