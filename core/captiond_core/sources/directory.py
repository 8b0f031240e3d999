"""The images under a directory or an S3 prefix."""

from collections.abc import Iterator
from dataclasses import dataclass

from captiond_core.filesystem.base import FileSystem
from captiond_core.filesystem.entries import Entry
from captiond_core.paths import GlobFilter


@dataclass(frozen=True)
class DirectorySource:
    filesystem: FileSystem
    location: str
    glob_filter: GlobFilter

    def scan(self) -> Iterator[Entry]:
        """Return the entries. Raise eagerly, before any output check, if `location` is missing."""
        return self.filesystem.scan(self.location, self.glob_filter)
