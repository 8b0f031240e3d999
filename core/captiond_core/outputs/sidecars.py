"""Sidecars: a text or XMP file next to each image, containing its caption."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple, Protocol

from more_itertools import chunked

from captiond_core import paths
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.base import FileSystem, read_limited_bytes
from captiond_core.filesystem.entries import Entry
from captiond_core.filesystem.errors import LocationError
from captiond_core.outputs import xmp
from captiond_core.outputs.boilerplate import is_boilerplate
from captiond_core.outputs.digest_store import (
    UNWRITTEN_DIGEST,
    OutputDigestStore,
    SourceHistory,
    digest_text,
)
from captiond_core.schemas.bulk import MAX_DIGEST_KEYS, SidecarOptions
from captiond_core.schemas.jobs import SidecarReport

_MAX_SIDECAR_BYTES = 64 * 2**20


class CaptionedImage(Protocol):
    """The fields of an `Item` that a sidecar is built from."""

    @property
    def source(self) -> str: ...

    @property
    def caption(self) -> str | None: ...

    @property
    def model_caption(self) -> str | None: ...


class _Sidecar(NamedTuple):
    image_location: str
    location: str
    text: str
    exists: bool
    # The `STEM.xmp` that programs would read if this `NAME.xmp` had no caption.
    shadowed_location: str | None = None
    model_text: str | None = None  # the value of `text` before a correction


class _DirectoryIndex:
    """The sidecars and image stems in one directory."""

    def __init__(self, names: Sequence[str], extension: str) -> None:
        # Maps stem + `extension` to the existing name, whose extension may differ in case.
        self.sidecar_names: dict[str, str] = {}
        self._stem_counts: Counter[str] = Counter()
        self._secondary_stem_counts: Counter[str] = Counter()
        for name in names:
            suffix = paths.get_suffix(name)
            if suffix in paths.SECONDARY_IMAGE_SUFFIXES:
                self._secondary_stem_counts[_get_stem(name)] += 1
            elif suffix in paths.IMAGE_SUFFIXES:
                self._stem_counts[_get_stem(name)] += 1
            elif suffix == extension.lower():
                canonical_name = _get_stem(name) + extension
                if name == canonical_name or canonical_name not in self.sidecar_names:
                    self.sidecar_names[canonical_name] = name

    def is_stem_shared(self, name: str) -> bool:
        image_count = self._stem_counts[_get_stem(name)]
        suffix = paths.get_suffix(name)
        if suffix in paths.SECONDARY_IMAGE_SUFFIXES:
            image_count += self._secondary_stem_counts[_get_stem(name)]
        elif suffix not in paths.IMAGE_SUFFIXES:  # recognized by its content, so not yet counted
            image_count += 1
        return image_count > 1


class SidecarWriter:
    def __init__(
        self,
        filesystem: FileSystem,
        digest_store: OutputDigestStore,
        options: SidecarOptions,
        *,
        overwrite: bool,
        source_history: SourceHistory | None = None,
    ) -> None:
        self._filesystem = filesystem
        self._digest_store = digest_store
        self._options = options
        self._overwrite = overwrite
        self._source_history = source_history
        self._is_xmp = options.format == "xmp"
        self._extension = ".xmp" if self._is_xmp else options.extension
        # Cache one listing per directory, to avoid a NAS or S3 round trip per image.
        self._get_directory_index = lru_cache(64)(self._build_directory_index)
        self._report = SidecarReport()

    def check_entries(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Yield `entries`. Raise at the first image whose missing sidecar cannot be created."""
        previous_directory = None
        write_error = None
        for entry in entries:
            if entry.entry_type == "image":
                directory = entry.source.rpartition("/")[0]
                if directory != previous_directory:
                    is_first_directory = previous_directory is None
                    write_error = self._find_write_error(directory, probe_write=is_first_directory)
                    previous_directory = directory
                if write_error:
                    sidecar = self._locate_sidecar(entry.source, "")
                    if sidecar and not sidecar.exists:
                        raise write_error
            yield entry

    def write_items(
        self, items: Iterable[CaptionedImage], report: SidecarReport | None = None
    ) -> SidecarReport:
        """Write a sidecar for each item with a caption. Return the updated or new `report`.

        An error for one sidecar is counted in the report and does not affect the others.
        """
        self._report = report or SidecarReport()
        for batch in chunked(filter(attrgetter("caption"), items), MAX_DIGEST_KEYS):
            sidecars = {}
            for item in sorted(batch, key=attrgetter("source")):
                with self._capture_error(item.source):
                    if sidecar := self._locate_sidecar(item.source, item.caption or ""):
                        if item.model_caption and item.model_caption != item.caption:
                            model_text = self._format_text(item.model_caption)
                            sidecar = sidecar._replace(model_text=model_text)
                        sidecars[digest_text(sidecar.location)] = sidecar
            self._write_batch(sidecars)
        return self._report

    def _write_batch(self, sidecars: dict[str, _Sidecar]) -> None:
        stored_digests = self._load_digests(sidecars)
        pending_digests = {}
        sidecars_to_inspect = {}
        for key, sidecar in sidecars.items():
            digests = stored_digests.get(key, [])
            new_digest = digest_text(sidecar.text.strip())
            if sidecar.exists and digests == [new_digest] and not self._overwrite:
                continue  # the sidecar is either current or user-edited
            with self._capture_error(sidecar.location):
                # Only if untracked: in a tracked sidecar, `model_text` is a user edit.
                if not digests:
                    digests = stored_digests[key] = self._find_model_text_digests(sidecar)
                content = self._read_replaceable_content(sidecar, digests)
                if content is not None:
                    if self._may_hide_description(sidecar, content):
                        sidecars_to_inspect[key] = sidecar
                    pending_digests[key] = [*(digests[-3:] or [UNWRITTEN_DIGEST]), new_digest]
        for key in self._find_blocked_sidecars(sidecars_to_inspect):
            del pending_digests[key]
        self._digest_store.put(pending_digests)

        written_digests = {}
        for key, digests in pending_digests.items():
            sidecar = sidecars[key]
            with self._capture_error(sidecar.location):
                # Reread just before the write: a photo manager may be editing the sidecar too.
                content = self._read_replaceable_content(sidecar, stored_digests.get(key, []))
                if content is not None:
                    self._replace_content(sidecar, content)
                    written_digests[key] = digests[-1:]
        self._digest_store.put(written_digests)

    def _load_digests(self, sidecars: dict[str, _Sidecar]) -> dict[str, list[str]]:
        entries = self._digest_store.get(list(sidecars))
        if self._source_history is not None:
            unrecorded_locations = [
                sidecar.location
                for key, sidecar in sidecars.items()
                if sidecar.exists and not entries.get(key)
            ]
            entries |= self._source_history.move_entries(self._digest_store, unrecorded_locations)
        return entries

    def _find_model_text_digests(self, sidecar: _Sidecar) -> list[str]:
        """Return the digest of `model_text` if the sidecar has that text, as after a rename."""
        if not (sidecar.exists and sidecar.model_text):
            return []
        model_text = sidecar.model_text.strip()
        has_model_text = model_text in self._parse_texts(self._read_sidecar(sidecar.location))
        return [digest_text(model_text)] if has_model_text else []

    def _may_hide_description(self, sidecar: _Sidecar, content: bytes) -> bool:
        """Return whether the write would set a field that overrides an embedded description."""
        if not self._is_xmp or self._overwrite:
            return False
        texts = self._parse_texts(content)
        if texts == {sidecar.text.strip()}:
            return False
        return all(map(is_boilerplate, texts)) or not xmp.has_image_description(content)

    def _find_blocked_sidecars(self, sidecars: dict[str, _Sidecar]) -> set[str]:
        """Return the keys of the `sidecars` whose image has a description or cannot be read.

        A marker is stored for each described image, so a rerun opens it only if it has changed.
        """
        if not sidecars:
            return set()
        from captiond_core.outputs.embedded import read_descriptions

        marker_keys = {key: digest_text(f"described\n{key}") for key in sidecars}
        stored_markers = self._digest_store.get(list(marker_keys.values()))
        new_markers = {}
        blocked_keys = set(sidecars)
        for key, sidecar in sidecars.items():
            with self._capture_error(sidecar.image_location):
                fingerprint = self._filesystem.get_fingerprint(sidecar.image_location)
                marker = [digest_text(f"{fingerprint}\n{sidecar.text}")]
                if stored_markers.get(marker_keys[key]) != marker:
                    with self._filesystem.open(sidecar.image_location) as image_file:
                        descriptions = read_descriptions(image_file)
                    if descriptions <= {sidecar.text.strip()}:
                        blocked_keys.remove(key)
                        continue
                    new_markers[marker_keys[key]] = marker
                self._report.kept += 1
                self._report.add_warning(
                    sidecar.image_location, "A sidecar would hide the embedded description."
                )
        self._digest_store.put(new_markers)
        return blocked_keys

    def _locate_sidecar(self, source: str, caption: str) -> _Sidecar | None:
        """Return the sidecar of `source`, or report a name collision and return None."""
        directory, _, name = source.rpartition("/")
        directory_index = self._get_directory_index(directory)
        text = self._format_text(caption)
        default_name = _get_stem(name) + self._extension
        stem_sidecar_name = directory_index.sidecar_names.get(default_name)
        if self._is_xmp:
            full_sidecar_name = directory_index.sidecar_names.get(f"{name}.xmp")
            if full_sidecar_name or not stem_sidecar_name:
                location = f"{directory}/{full_sidecar_name or f'{name}.xmp'}"
                is_shadowing = stem_sidecar_name and stem_sidecar_name != full_sidecar_name
                shadowed_location = f"{directory}/{stem_sidecar_name}" if is_shadowing else None
                return _Sidecar(source, location, text, bool(full_sidecar_name), shadowed_location)
        sidecar_name = stem_sidecar_name or default_name
        if directory_index.is_stem_shared(name) or stem_sidecar_name == name:
            self._report.clashes += 1
            self._report.add_warning(
                source, f"{sidecar_name} was not written because another image has the same stem."
            )
            return None
        return _Sidecar(source, f"{directory}/{sidecar_name}", text, bool(stem_sidecar_name))

    def _read_replaceable_content(self, sidecar: _Sidecar, digests: list[str]) -> bytes | None:
        """Return the sidecar's content, or None if it has user-edited text that must be kept."""
        sidecar_exists = sidecar.exists or self._filesystem.exists(sidecar.location)
        content = self._read_sidecar(sidecar.location) if sidecar_exists else b""
        texts = self._parse_texts(content)
        if sidecar_exists and not texts and digests and UNWRITTEN_DIGEST not in digests:
            texts = {""}  # the user deleted the generated caption
        user_texts = {text for text in texts if digest_text(text) not in digests}
        if sidecar.shadowed_location and all(map(is_boilerplate, texts)):
            user_texts |= self._parse_texts(self._read_sidecar(sidecar.shadowed_location))
        if self._is_xmp:  # photo managers copy a camera's boilerplate into the sidecar
            user_texts = {text for text in user_texts if not is_boilerplate(text)}
        if user_texts - {sidecar.text.strip()} and not self._overwrite:
            self._report.kept += 1
            self._report.add_warning(
                sidecar.location, "The file has text that captiond did not write."
            )
            return None
        return content

    def _replace_content(self, sidecar: _Sidecar, old_content: bytes) -> None:
        old_texts = self._parse_texts(old_content)
        if old_texts == {sidecar.text.strip()}:
            return
        text = sidecar.text
        content = xmp.set_caption(old_content, text) if self._is_xmp else text.encode()
        self._filesystem.write(sidecar.location, io.BytesIO(content))
        self._report.written += 1
        if old_texts:
            self._report.replaced += 1

    def _build_directory_index(self, directory: str) -> _DirectoryIndex:
        return _DirectoryIndex(self._filesystem.list_names(directory or "/"), self._extension)

    def _find_write_error(self, directory: str, *, probe_write: bool) -> CaptiondError | None:
        try:
            self._filesystem.check_write_access(directory or "/", probe_write=probe_write)
        except CaptiondError as error:
            return CaptiondError(error.code, f"{error.message} See also --exclude.")
        return None

    def _format_text(self, caption: str) -> str:
        return f"{self._options.prefix}{caption}{self._options.suffix}"

    def _parse_texts(self, content: bytes) -> set[str]:
        if self._is_xmp:
            return xmp.read_captions(content) if content else set()
        return {content.decode("utf-8-sig", "backslashreplace").strip()} - {""}

    def _read_sidecar(self, location: str) -> bytes:
        with self._filesystem.open(location) as file:
            content = read_limited_bytes(file, _MAX_SIDECAR_BYTES)
        if len(content) == _MAX_SIDECAR_BYTES:
            raise CaptiondError(
                ErrorCode.UNWRITABLE_OUTPUT,
                f"A sidecar must be smaller than {_MAX_SIDECAR_BYTES:,} bytes.",
            )
        return content

    @contextmanager
    def _capture_error(self, location: str) -> Iterator[None]:
        """Suppress a `CaptiondError` and add it to the report as a failure of `location`."""
        try:
            yield
        except CaptiondError as error:
            message = error.message
            if isinstance(error, LocationError) and error.location == location:
                message = f"The file {error.detail}"  # the warning already starts with `location`
            self._report.failed += 1
            self._report.add_warning(location, message)


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0] or name
