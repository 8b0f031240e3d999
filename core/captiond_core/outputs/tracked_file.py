"""An output file that is replaced only while it has content that captiond wrote."""

import hashlib
from typing import IO

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.base import FileSystem
from captiond_core.outputs.digest_store import UNWRITTEN_DIGEST, OutputDigestStore, digest_text


class TrackedFile:
    def __init__(
        self,
        filesystem: FileSystem,
        digest_store: OutputDigestStore,
        location: str,
        *,
        overwrite: bool,
        scope: str = "",
    ) -> None:
        """`scope` identifies the multi-file output that contains `location`, for the digest key."""
        self._filesystem = filesystem
        self._digest_store = digest_store
        self._location = location
        self._overwrite = overwrite
        self._key = digest_text(f"{scope}\n{location}" if scope else location)

    def check_file_replaceable(self) -> str:
        """Return the digest of the current content. Raise if it may not be replaced."""
        current_digest = self._read_digest()
        if not (self._overwrite or self._is_generated(current_digest)):
            raise CaptiondError(
                ErrorCode.UNWRITABLE_OUTPUT,
                f"{self._location} has text that captiond did not write, or that was edited since. "
                "Specify another output file, or pass --overwrite.",
            )
        return current_digest

    def has_user_content(self) -> bool:
        return not self._is_generated(self._read_digest())

    def is_unmodified(self) -> bool:
        """Return whether the file's digest is recorded for this location and scope."""
        recorded_digests = set(self._get_recorded_digests()) - {UNWRITTEN_DIGEST}
        return bool(recorded_digests) and self._read_digest() in recorded_digests

    def write(self, content: IO[bytes]) -> None:
        content.seek(0)
        old_digest = self.check_file_replaceable()
        new_digest = _compute_digest(content)
        self._digest_store.put({self._key: [old_digest, new_digest]})
        if new_digest != old_digest:
            content.seek(0)
            self._filesystem.write(self._location, content)
        self._digest_store.put({self._key: [new_digest]})

    def _is_generated(self, content_digest: str) -> bool:
        return (
            content_digest in {UNWRITTEN_DIGEST, digest_text("")}
            or content_digest in self._get_recorded_digests()
            # A file that was moved, or whose directory was renamed, is under another key.
            or self._digest_store.has_digest(content_digest)
        )

    def _get_recorded_digests(self) -> list[str]:
        return self._digest_store.get([self._key]).get(self._key, [])

    def _read_digest(self) -> str:
        if not self._filesystem.exists(self._location):
            return UNWRITTEN_DIGEST
        with self._filesystem.open(self._location) as file:
            return _compute_digest(file)


def _compute_digest(file: IO[bytes]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    while chunk := file.read(2**20):
        digest.update(chunk)
    return digest.hexdigest()
