"""A `metadata.jsonl`, with the other files that `datasets` needs to load every captioned image."""

import glob
import io
import json
import os
import posixpath
import re
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import IO

import structlog

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.allowlist import S3_SCHEME
from captiond_core.filesystem.base import FileSystem
from captiond_core.filesystem.errors import translate_write_errors
from captiond_core.outputs import splits
from captiond_core.outputs.digest_store import OutputDigestStore
from captiond_core.outputs.image_links import ImageLinks
from captiond_core.outputs.manifest import ManifestWriter, format_metadata_row
from captiond_core.outputs.pillow_support import is_supported_by_pillow
from captiond_core.outputs.tracked_file import TrackedFile
from captiond_core.paths import get_suffix, is_within, unescape_path
from captiond_core.schemas.bulk import IMAGEFOLDER_FILE
from captiond_core.schemas.items import Item

log = structlog.get_logger()

_CONFIG_FILE = ".huggingface.yaml"
_DEFAULT_SPLIT = "train"
# The suffixes for which `datasets` selects its imagefolder loader. They exclude AVIF and HEIC.
_LOADER_SUFFIXES = frozenset(
    {".apng", ".bmp", ".gif", ".ico", ".j2c", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpf"}
    | {".jpg", ".jpx", ".png", ".psd", ".tif", ".tiff", ".webp"}
)

# The offsets of rows in the root file, by split directory. The key "" is for rows in no split.
_RowOffsets = dict[str, "array[int]"]


class ImagefolderWriter(ManifestWriter):
    """The file at the root lists every image, and each split directory gets a separate file."""

    def __init__(
        self,
        filesystem: FileSystem,
        digest_store: OutputDigestStore,
        location: str,
        source: str,
        *,
        source_filesystem: FileSystem,
        overwrite: bool,
    ) -> None:
        super().__init__(filesystem, digest_store, location, "imagefolder", overwrite=overwrite)
        self._digest_store = digest_store
        self._source = source
        self._source_filesystem = source_filesystem
        self._overwrite = overwrite
        self._is_bucket = location.startswith(S3_SCHEME)

    def check_write_access(self) -> None:
        is_any_bucket = self._is_bucket or self._source.startswith(S3_SCHEME)
        if is_any_bucket and not is_within(self._source, self._directory):
            raise CaptiondError(
                ErrorCode.UNWRITABLE_OUTPUT,
                f"`datasets` loads only images under the directory of {IMAGEFOLDER_FILE}, and a "
                f"bucket cannot be linked. Write the file in {self._source}, "
                f"not in {self._directory}.",
            )
        if self._needs_output_directory():
            self._check_parent_directory()
            return
        super().check_write_access()
        if not self._is_bucket:
            for name in self._filesystem.list_names(self._directory):
                if splits.find_split_directory(self._directory, name):
                    self._get_tracked_file(f"{name}/{IMAGEFOLDER_FILE}").check_file_replaceable()

    def write(self, pages: Iterable[Iterable[Item]]) -> None:
        links = ImageLinks(self._source)
        with tempfile.TemporaryFile() as staging_file, translate_write_errors(self._directory):
            offsets = self._stage_root_file(pages, links, staging_file)
            if self._is_bucket:
                self._file.write(staging_file)
                self._write_bucket_splits(offsets, links, staging_file)
            else:
                if self._needs_output_directory():  # `check_write_access` also runs in a dry run
                    Path(unescape_path(self._directory)).mkdir(exist_ok=True)
                self._write_directory(offsets, links, staging_file)

    def _needs_output_directory(self) -> bool:
        """Return whether to create the output directory, which must not contain the source."""
        if self._is_bucket or is_within(self._source, self._directory):
            return False
        return not self._filesystem.exists(self._directory)

    def _check_parent_directory(self) -> None:
        """Raise unless the parent directory is writable. A missing parent may be unmounted."""
        parent = posixpath.dirname(self._directory)
        parent_path = Path(unescape_path(parent))
        if not (parent_path.is_dir() and os.access(parent_path, os.W_OK | os.X_OK)):
            raise CaptiondError(
                ErrorCode.UNWRITABLE_OUTPUT,
                f"The output directory {self._directory} cannot be created: its parent {parent} is "
                "not an existing, writable directory.",
            )

    def _stage_root_file(
        self, pages: Iterable[Iterable[Item]], links: ImageLinks, staging_file: IO[bytes]
    ) -> _RowOffsets:
        @lru_cache(4096)
        def find_split_directory(directory: str) -> str:
            base_directory = (
                self._directory if is_within(directory, self._directory) else self._source
            )
            return splits.find_split_directory(
                self._directory, directory[len(base_directory) + 1 :]
            )

        offsets: _RowOffsets = defaultdict(lambda: array("Q"))
        offset = 0
        for image_location, caption in self._select_loadable_images(pages):
            offsets[find_split_directory(image_location.rpartition("/")[0])].append(offset)
            file_name = links.get_file_name(image_location, self._directory)
            offset += staging_file.write(format_metadata_row(file_name, caption).encode())
        return offsets

    def _select_loadable_images(self, pages: Iterable[Iterable[Item]]) -> Iterator[tuple[str, str]]:
        """Yield the location and caption of each image that Pillow opens, and report omissions."""
        self.warnings = []
        omitted_count = 0
        first_omitted_path = ""
        for item in chain.from_iterable(pages):
            if item.caption is None:
                continue
            if is_supported_by_pillow(self._source_filesystem, item.source):
                yield item.source, item.caption
            else:
                omitted_count += 1
                first_omitted_path = first_omitted_path or item.source
        if omitted_count:
            message = f"Images omitted from {IMAGEFOLDER_FILE} because Pillow cannot open them"
            log.warning(message, image_count=omitted_count, first_image=first_omitted_path)
            self.warnings.append(f"{message}: {omitted_count:,}, such as {first_omitted_path}")

    def _write_bucket_splits(
        self, offsets: _RowOffsets, links: ImageLinks, staging_file: IO[bytes]
    ) -> None:
        unassigned_offsets = offsets.pop("", None)
        if unassigned_offsets and offsets:
            log.warning(
                "Images outside the split prefixes are only in the root metadata.jsonl",
                location=self._directory,
                image_count=len(unassigned_offsets),
            )
        for directory, row_offsets in offsets.items():
            self._write_split(directory, row_offsets, links, staging_file)

    def _write_directory(
        self, offsets: _RowOffsets, links: ImageLinks, staging_file: IO[bytes]
    ) -> None:
        summary = splits.DirectorySummary.from_directory(self._directory)
        generated_directories = {
            directory
            for directory in summary.directories_with_metadata
            if self._get_tracked_file(f"{directory}/{IMAGEFOLDER_FILE}").is_unmodified()
        }
        has_split_names = (
            summary.has_other_split_files
            or summary.directories_with_metadata - generated_directories
        )
        unassigned_offsets = offsets.pop("", None)
        if unassigned_offsets and (offsets or has_split_names):
            offsets[_DEFAULT_SPLIT].extend(unassigned_offsets)

        self._file.write(staging_file)
        links.sync_links(self._directory)
        samples_by_directory = {}
        for directory, row_offsets in offsets.items():
            self._get_path(directory).mkdir(parents=True, exist_ok=True)
            samples_by_directory[directory] = self._write_split(
                directory, row_offsets, links, staging_file
            )
            links.sync_links(f"{self._directory}/{directory}")
        for directory in generated_directories - offsets.keys():
            self._get_path(f"{directory}/{IMAGEFOLDER_FILE}").unlink()
            links.sync_links(f"{self._directory}/{directory}")
        needs_config = links.has_links(self._directory) or _may_select_other_loader(
            summary.suffix_counts
        )
        if unassigned_offsets and not offsets and needs_config:
            rows = _read_rows(staging_file, unassigned_offsets)
            samples_by_directory[""] = next(
                (name for name, _ in rows if get_suffix(name) in _LOADER_SUFFIXES), None
            )
        self._write_config(samples_by_directory)

    def _write_split(
        self, directory: str, row_offsets: Iterable[int], links: ImageLinks, staging_file: IO[bytes]
    ) -> str | None:
        """Write a split's metadata. Return one `file_name` with a suffix in `_LOADER_SUFFIXES`."""
        sample_file_name = None
        with tempfile.TemporaryFile() as split_file:
            for root_file_name, caption in _read_rows(staging_file, row_offsets):
                image_location = links.get_image_location(root_file_name, self._directory)
                file_name = links.get_file_name(image_location, f"{self._directory}/{directory}")
                split_file.write(format_metadata_row(file_name, caption).encode())
                if sample_file_name is None and get_suffix(file_name) in _LOADER_SUFFIXES:
                    sample_file_name = file_name
            self._get_tracked_file(f"{directory}/{IMAGEFOLDER_FILE}").write(split_file)
        return sample_file_name

    def _write_config(self, samples_by_directory: dict[str, str | None]) -> None:
        """Write the config that lists each split's files for `load_dataset(directory)`.

        That call selects a loader by the most frequent suffix, which may be that of the sidecars,
        and it does not find linked images. So each metadata file is listed with one sample image.
        """
        config_file = self._get_tracked_file(_CONFIG_FILE)
        if not samples_by_directory or self._has_dataset_card_config():
            if config_file.is_unmodified():
                self._get_path(_CONFIG_FILE).unlink()
            return
        patterns_by_split = defaultdict(list)
        for directory, sample_file_name in sorted(samples_by_directory.items()):
            split = (splits.find_splits(directory) or [_DEFAULT_SPLIT])[0]
            for name in filter(None, (IMAGEFOLDER_FILE, sample_file_name)):
                patterns_by_split[split].append(glob.escape(posixpath.join(directory, name)))
        data_files = [{"split": split, "path": paths} for split, paths in patterns_by_split.items()]
        config = {"configs": [{"config_name": "default", "data_files": data_files}]}
        content = json.dumps(config, indent=2, ensure_ascii=False)  # JSON is YAML
        if not config_file.has_user_content():
            config_file.write(io.BytesIO(content.encode()))

    def _has_dataset_card_config(self) -> bool:
        dataset_card_path = self._get_path("README.md")
        return (
            dataset_card_path.is_file()
            and re.search(rb"(?m)^configs:", dataset_card_path.read_bytes()) is not None
        )

    def _get_tracked_file(self, relative_path: str) -> TrackedFile:
        location = f"{self._directory}/{relative_path}"
        return TrackedFile(
            self._filesystem,
            self._digest_store,
            location,
            overwrite=self._overwrite,
            scope=self._directory,
        )

    def _get_path(self, relative_path: str) -> Path:
        return Path(unescape_path(f"{self._directory}/{relative_path}"))


def _may_select_other_loader(suffix_counts: Counter[str]) -> bool:
    """Return whether a suffix outside `_LOADER_SUFFIXES` is the most frequent, or tied for it."""
    image_count = max(suffix_counts[image_suffix] for image_suffix in _LOADER_SUFFIXES)
    return any(
        file_count >= image_count
        for file_suffix, file_count in suffix_counts.items()
        if file_suffix not in _LOADER_SUFFIXES
    )


def _read_rows(staging_file: IO[bytes], offsets: Iterable[int]) -> Iterator[tuple[str, str]]:
    for offset in offsets:
        staging_file.seek(offset)
        row = json.loads(staging_file.readline())
        yield row["file_name"], row["text"]
