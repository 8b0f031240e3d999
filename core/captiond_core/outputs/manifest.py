"""A manifest: one file that lists every image of a source with its caption."""

import json
import posixpath
import tempfile
from collections.abc import Iterable
from pathlib import Path

from captiond_core.atomic_write import remove_abandoned_files
from captiond_core.filesystem.allowlist import S3_SCHEME
from captiond_core.filesystem.base import FileSystem
from captiond_core.outputs.digest_store import OutputDigestStore
from captiond_core.outputs.tracked_file import TrackedFile
from captiond_core.paths import unescape_path
from captiond_core.results import export
from captiond_core.schemas.bulk import OutputFormat
from captiond_core.schemas.items import Item

# `json.dumps` would create an encoder per call.
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


class ManifestWriter:
    def __init__(
        self,
        filesystem: FileSystem,
        digest_store: OutputDigestStore,
        location: str,
        output_format: OutputFormat,
        *,
        overwrite: bool,
    ) -> None:
        self._filesystem = filesystem
        self._directory = posixpath.dirname(location)
        self._output_format = output_format
        self._file = TrackedFile(filesystem, digest_store, location, overwrite=overwrite)
        self.warnings: list[str] = []  # messages for the user about the last `write`

    def check_write_access(self) -> None:
        self._filesystem.check_write_access(self._directory, probe_write=True)
        self._file.check_file_replaceable()
        if not self._directory.startswith(S3_SCHEME):
            remove_abandoned_files(Path(unescape_path(self._directory)))

    def write(self, pages: Iterable[Iterable[Item]]) -> None:
        with tempfile.TemporaryFile() as staging_file:
            if self._output_format != "imagefolder":
                staging_file.write(export.format_header(self._output_format).encode())
            for items in pages:
                staging_file.write(self._format_page(items).encode())
            self._file.write(staging_file)

    def _format_page(self, items: Iterable[Item]) -> str:
        if self._output_format != "imagefolder":
            return export.format_items(items, self._output_format)
        return "".join(
            format_metadata_row(self._get_relative_path(item.source), item.caption)
            for item in items
            if item.caption is not None
        )

    def _get_relative_path(self, source: str) -> str:
        relative_path = source.removeprefix(f"{self._directory}/")
        if relative_path != source:  # the common case, which avoids the much slower `relpath`
            return relative_path
        return posixpath.relpath(source, self._directory)


def format_metadata_row(file_name: str, caption: str) -> str:
    return f'{{"file_name": {_encode_json(file_name)}, "text": {_encode_json(caption)}}}\n'
