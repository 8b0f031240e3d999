"""Digests of the content that captiond wrote, which distinguish generated from user-edited files.

Before a write, the file's entry lists the digests of both the old and the new content; afterwards
it lists only the new digest. A crash at any point therefore leaves the file recognized.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from captiond_core.ids import hash_text

UNWRITTEN_DIGEST = "0" * 32  # the old digest of a file that captiond has not written yet


class OutputDigestStore(Protocol):
    """Workers access the store in the database; the command line accesses it through the API."""

    def get(self, keys: Sequence[str]) -> dict[str, list[str]]: ...

    def put(self, digests: Mapping[str, list[str]]) -> None: ...

    def has_digest(self, content_digest: str) -> bool:
        """Return whether any key lists `content_digest`. This scans all of the owner's entries."""


@dataclass(frozen=True)
class SourceHistory:
    """The current and former locations of a source directory."""

    source: str
    former_sources: Sequence[str]  # oldest first

    def move_entries(
        self, digest_store: OutputDigestStore, locations: Sequence[str]
    ) -> dict[str, list[str]]:
        """Move each file's newest entry under a former source to its current key.

        Return the moved entries. The former key is cleared, so that it is not stale if the
        directory is renamed back.
        """
        moved_entries: dict[str, list[str]] = {}
        for former_source in reversed(self.former_sources):
            if former_source == self.source:
                continue
            current_keys = {
                digest_text(former_source + location.removeprefix(self.source)): key
                for location in locations
                if (key := digest_text(location)) not in moved_entries
            }
            entries = digest_store.get(list(current_keys)) if current_keys else {}
            former_keys = [key for key, digests in entries.items() if digests]
            entries_to_move = {current_keys[key]: entries[key] for key in former_keys}
            digest_store.put(entries_to_move)
            digest_store.put({key: [] for key in former_keys})
            moved_entries |= entries_to_move
        return moved_entries


def digest_text(text: str) -> str:
    return hash_text(text).hex()
