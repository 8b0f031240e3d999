"""The storage protocol."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import IO, Protocol

ByteRange = tuple[int, int]  # start (inclusive) and end (exclusive)


class StorageError(Exception):
    """Storage is unavailable or full. The error is not attributed to any item."""


class Storage(Protocol):
    def put(self, key: str, content: IO[bytes], *, durable: bool) -> None:
        """Store `content`. Unless `durable` is set, a power failure may lose or corrupt it."""

    def get(self, key: str, byte_range: ByteRange | None = None) -> bytes | None:
        """Return the object's bytes within `byte_range`, or None if `key` does not exist."""

    def list_objects(self, directory: str) -> Iterator[tuple[str, datetime]]:
        """Yield the key and the modification time of each object under `directory`."""

    def delete(self, keys: Sequence[str]) -> None:
        """Delete `keys`, ignoring missing ones. An error is raised only after trying every key."""

    def list_deleted_keys(self, directory: str) -> Iterator[str]:
        """Yield the keys under `directory` that are deleted but still have versions."""

    def purge_versions(self, keys: Sequence[str]) -> None:
        """Delete every version of `keys` that the bucket policy does not protect."""

    def check_availability(self) -> None:
        """Raise `StorageError` if storage is unavailable."""

    def create_bucket(self) -> None:
        """Create the bucket, unless it exists. A directory is created by `open_storage`."""
