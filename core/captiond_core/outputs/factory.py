"""The output writers for a bulk job, shared by the workers and the command line."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from captiond_core import atomic_write
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.allowlist import PathAllowlist, resolve_location
from captiond_core.filesystem.base import get_filesystem
from captiond_core.filesystem.entries import Entry
from captiond_core.outputs.digest_store import OutputDigestStore, SourceHistory
from captiond_core.outputs.imagefolder import ImagefolderWriter
from captiond_core.outputs.manifest import ManifestWriter
from captiond_core.outputs.sidecars import SidecarWriter
from captiond_core.paths import unescape_path
from captiond_core.schemas.bulk import IMAGEFOLDER_FILE, BulkJobSpec, SourceRequest, SourceType


class OutputWriters:
    def __init__(
        self,
        spec: BulkJobSpec,
        allowlist: PathAllowlist,
        digest_store: OutputDigestStore,
        former_sources: Sequence[str] = (),
    ) -> None:
        """`former_sources` are the earlier locations of a renamed source, oldest first."""
        self._spec = spec
        self._allowlist = allowlist
        self._digest_store = digest_store
        self._source_history = SourceHistory(spec.source, former_sources)
        self._source_filesystem = get_filesystem(spec.source, allowlist)
        self.manifest_writer = self._create_manifest_writer()

    def create_sidecar_writer(self) -> SidecarWriter | None:
        """Return None if sidecars are disabled. Do not reuse the writer: it caches listings."""
        if self._spec.sidecars is None:
            return None
        return SidecarWriter(
            self._source_filesystem,
            self._digest_store,
            self._spec.sidecars,
            overwrite=self._spec.overwrite,
            source_history=self._source_history,
        )

    def check_source_available(self, source_type: SourceType) -> None:
        """Raise if a directory source has no images, to avoid writing to an empty mount point.

        The volume may have been unmounted during a long job.
        """
        if source_type == "folder":
            entries = self._source_filesystem.scan(self._spec.source, self._spec.glob_filter)
            if not any(entry.entry_type == "image" for entry in entries):
                raise CaptiondError(
                    ErrorCode.SOURCE_UNAVAILABLE,
                    f"{self._spec.source} no longer has images. Check that its volume is mounted.",
                )

    def check_entries(self, entries: Iterable[Entry]) -> Iterable[Entry]:
        """Wrap the `entries` of a scan so that the scan fails if an output is not writable."""
        if self.manifest_writer is not None:
            self.manifest_writer.check_write_access()
        if not (isinstance(self._spec, SourceRequest) and self._spec.dry_run):
            entries = self._remove_temporary_files(entries)
        sidecar_writer = self.create_sidecar_writer()
        return entries if sidecar_writer is None else sidecar_writer.check_entries(entries)

    def _create_manifest_writer(self) -> ManifestWriter | None:
        if self._spec.manifest is None:
            return None
        location, output_format = self._spec.manifest
        self._allowlist.resolve_allowed_location(location)
        directory = location.rpartition("/")[0] or "/"
        filesystem = get_filesystem(location, self._allowlist.restrict_to_directory(directory))
        if output_format == "imagefolder" and location.endswith(f"/{IMAGEFOLDER_FILE}"):
            return ImagefolderWriter(
                filesystem,
                self._digest_store,
                location,
                self._spec.source,
                source_filesystem=self._source_filesystem,
                overwrite=self._spec.overwrite,
            )
        return ManifestWriter(
            filesystem, self._digest_store, location, output_format, overwrite=self._spec.overwrite
        )

    def _remove_temporary_files(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            is_removed = (
                entry.entry_type == "skipped"
                and entry.source.startswith("/")
                and atomic_write.is_temporary_name(entry.source.rpartition("/")[2])
                # A client's listing names files on another host; its job's allowlist is empty.
                and self._allowlist.get_denial_reason(resolve_location(entry.source)) is None
                and atomic_write.remove_file_if_abandoned(Path(unescape_path(entry.source)))
            )
            if not is_removed:
                yield entry
