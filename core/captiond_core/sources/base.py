"""The protocol for the sources of a bulk job, and the factory that selects an implementation."""

from collections.abc import Iterator
from typing import Protocol

from captiond_core.filesystem.allowlist import PathAllowlist
from captiond_core.filesystem.base import get_filesystem
from captiond_core.filesystem.entries import Entry
from captiond_core.schemas.bulk import BulkJobSpec, SourceType
from captiond_core.sources.directory import DirectorySource


class Source(Protocol):
    def scan(self) -> Iterator[Entry]:
        """Return the source's entries. Raise `CaptiondError` if the source cannot be read."""


def open_source(spec: BulkJobSpec, source_type: SourceType, allowlist: PathAllowlist) -> Source:
    filesystem = get_filesystem(spec.source, allowlist)
    if source_type == "folder":
        return DirectorySource(filesystem, spec.source, spec.glob_filter)
    from captiond_core.sources.url_list import UrlListSource  # its parsers are slow to import

    return UrlListSource(filesystem, spec.source, spec.url_column, spec.encoding)
