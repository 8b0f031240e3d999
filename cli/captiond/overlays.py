"""Writes copies of images with a caption or attention maps drawn on them."""

import io
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from captiond.console import escape_unprintable, print_stderr
from captiond.progress import open_progress_bar
from captiond_core.atomic_write import remove_abandoned_files
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.allowlist import PathAllowlist, resolve_location
from captiond_core.filesystem.entries import Entry
from captiond_core.filesystem.local import LocalFileSystem
from captiond_core.filesystem.walk import find_images, read_image
from captiond_core.images import overlay
from captiond_core.images.attention import render_attention_maps
from captiond_core.images.decode import decode_full_size
from captiond_core.paths import escape_path, is_within, unescape_path
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings
from captiond_core.tabular.text import to_text
from captiond_training.data.caption_files import read_records

# The EXIF tag value that identifies generated files. Existing outputs depend on this value.
_EXIF_MARKER = "A captioned copy, by captiond"
_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}

OverlayResult = tuple[str, str | None]  # a source, and an error message if it failed


class OverlayWriter:
    def __init__(
        self,
        paths: Sequence[Path],
        output_directory: Path,
        settings: Settings,
        *,
        font_path: Path | None,
        overwrite: bool,
    ) -> None:
        self._settings = settings
        self._overwrite = overwrite
        self._font_path = font_path
        overlay.load_font(font_path, 10)  # validate `font_path` before any image is read
        self._output_directory = output_directory
        self._filesystem = LocalFileSystem(PathAllowlist([escape_path(output_directory)], settings))
        self._entries: dict[str, Entry] = {}
        self._output_paths: dict[str, Path] = {}
        self._assign_output_paths(paths)

    def write_overlays(
        self, captions_file: Path | None, options: Options, *, attention: bool
    ) -> int:
        """Write every overlay and print its path. Return the number of failures."""
        image_count = len(self._output_paths)
        if not image_count:
            raise CaptiondError(ErrorCode.NOT_FOUND, "No images were found.")
        for directory in {path.parent for path in self._output_paths.values()}:
            remove_abandoned_files(directory)
        if attention:
            results = self._write_attention_maps(options)
        else:
            results = self._write_caption_overlays(captions_file, options)
        failed_count = 0
        with open_progress_bar() as update_progress:
            for completed_count, (source, error_message) in enumerate(results, start=1):
                if error_message is None:
                    print(escape_unprintable(str(self._output_paths[source])), flush=True)
                else:
                    failed_count += 1
                    print_stderr(f"{escape_unprintable(source)}: {error_message}")
                update_progress(completed_count, image_count, "")
        print_stderr(f"{image_count - failed_count} drawn, {failed_count} failed.")
        return failed_count

    def _assign_output_paths(self, paths: Sequence[Path]) -> None:
        used_paths = set()
        output_root = resolve_location(escape_path(self._output_directory))
        for input_path in paths:
            # Skip earlier outputs, unless `input_path` is inside the output directory.
            input_root = resolve_location(escape_path(input_path))
            skip_outputs = input_path.is_dir() and not is_within(input_root, output_root)
            for entry in find_images([input_path]):
                if entry.entry_type not in {"image", "unlisted"} or entry.source in self._entries:
                    continue
                location = resolve_location(entry.source)
                if skip_outputs and is_within(location, output_root) and location != output_root:
                    continue
                image_path = Path(unescape_path(entry.source))
                output_path = self._build_output_path(
                    image_path, input_path, use_subdirectory=len(paths) > 1
                )
                while output_path in used_paths:
                    output_path = output_path.with_stem(f"{output_path.stem}_")
                used_paths.add(output_path)
                self._entries[entry.source] = entry
                self._output_paths[entry.source] = output_path

    def _build_output_path(
        self, image_path: Path, input_path: Path, *, use_subdirectory: bool
    ) -> Path:
        """`use_subdirectory` adds the name of `input_path`, if a directory, to the output path."""
        if image_path == input_path:
            path = self._output_directory / image_path.name
        else:
            subdirectory = input_path.resolve().name if use_subdirectory else ""
            path = self._output_directory / subdirectory / image_path.relative_to(input_path)
        return path if path.suffix.lower() in _FORMATS else path.with_name(f"{path.name}.jpg")

    def _write_caption_overlays(
        self, captions_file: Path | None, options: Options
    ) -> Iterator[OverlayResult]:
        """Take captions from `captions_file`; without one, from sidecars and then the model."""
        self._create_output_directory()
        captions = _read_captions(captions_file, self._output_paths) if captions_file else {}
        uncaptioned_entries = []
        for source, output_path in self._output_paths.items():
            try:
                if captions_file:
                    caption = captions.get(resolve_location(source))
                else:
                    caption = _read_sidecar(source)
            except (CaptiondError, OSError) as error:
                yield source, f"The sidecar cannot be read: {error}"
                continue
            if error_message := self._find_conflict(output_path):
                yield source, error_message
            elif caption:
                yield source, self._write_caption_overlay(source, caption)
            elif captions_file:
                yield source, f"{captions_file} has no caption for this image."
            else:
                uncaptioned_entries.append(self._entries[source])
        if uncaptioned_entries:
            from captiond_core.inference.captioner import Captioner
            from captiond_core.offline import caption_files

            for item in caption_files(Captioner.load(self._settings), uncaptioned_entries, options):
                if item.error:
                    yield item.source, item.error.message
                else:
                    yield item.source, self._write_caption_overlay(item.source, item.caption or "")

    def _write_attention_maps(self, options: Options) -> Iterator[OverlayResult]:
        """Write one grid for each image, with the decoder's attention for each word."""
        from captiond_core.inference.captioner import Captioner
        from captiond_core.inference.models.encoder_decoder.runner import EncoderDecoderRunner

        captioner = Captioner.load(self._settings)
        runner = captioner.runner
        if not (
            isinstance(runner, EncoderDecoderRunner)
            and runner.manifest.decoder.kind == "transformer"
        ):
            raise CaptiondError(
                ErrorCode.UNSUPPORTED_OPTION,
                "--attention needs a --model trained with a Transformer recipe.",
            )
        captioner.validate_options(options)

        def render_grid(image_bytes: bytes, image: Image.Image) -> Image.Image:
            [(_, result)] = captioner.caption_images([(None, image_bytes, options)])
            if isinstance(result, CaptiondError):
                raise result
            assert result.image is not None
            attention_maps = runner.compute_attention_maps(result.image, result.caption.text)
            return render_attention_maps(
                image, result.caption.text, attention_maps, font_path=self._font_path
            )

        self._create_output_directory()
        for source, output_path in self._output_paths.items():
            yield source, self._find_conflict(output_path) or self._write_image(source, render_grid)

    def _create_output_directory(self) -> None:
        self._output_directory.mkdir(parents=True, exist_ok=True)
        self._filesystem.check_write_access(escape_path(self._output_directory), probe_write=True)

    def _find_conflict(self, output_path: Path) -> str | None:
        """Return an error message if `output_path` exists and must not be replaced."""
        if not os.path.lexists(output_path):
            return None
        try:
            with Image.open(output_path, formats=["JPEG", "PNG"]) as existing_image:
                is_generated = existing_image.getexif().get(overlay.SOFTWARE_TAG) == _EXIF_MARKER
        except (OSError, ValueError, Image.DecompressionBombError):
            is_generated = False
        if not is_generated:
            return f"{output_path} exists and was not written by captiond. Pass another --output."
        return None if self._overwrite else f"{output_path} already exists. See --overwrite."

    def _write_caption_overlay(self, source: str, caption: str) -> str | None:
        def render_caption(_: bytes, image: Image.Image) -> Image.Image:
            overlay.draw_caption(image, caption, font_path=self._font_path)
            return image

        return self._write_image(source, render_caption)

    def _write_image(
        self, source: str, render_overlay: Callable[[bytes, Image.Image], Image.Image]
    ) -> str | None:
        """Save the result of `render_overlay` for `source`. Return an error message on failure."""
        output_path = self._output_paths[source]
        buffer = io.BytesIO()
        try:
            image_bytes = read_image(source, limit_bytes=self._settings.max_image_bytes)
            image = render_overlay(
                image_bytes, decode_full_size(image_bytes, settings=self._settings)
            )
            exif = Image.Exif()
            exif[overlay.SOFTWARE_TAG] = _EXIF_MARKER
            image.save(buffer, _FORMATS[output_path.suffix.lower()], quality=92, exif=exif)
            output_path.parent.mkdir(parents=True, exist_ok=True)
            buffer.seek(0)
            self._filesystem.write(escape_path(output_path.absolute()), buffer)
        except (CaptiondError, OSError) as error:
            return str(error)
        return None


def _read_sidecar(source: str) -> str | None:
    path = Path(unescape_path(source)).with_suffix(".txt")
    return to_text(path.read_bytes()).strip() if path.is_file() else None


def _read_captions(captions_file: Path, sources: Iterable[str]) -> dict[str, str]:
    """Return captions by resolved path.

    Paths are relative to the working directory in an export, and to the file in a dataset.
    The base directory that matches more of `sources` is used; on a tie, the first in
    `base_directories`.
    """
    records = read_records(captions_file, "predictions")
    captions = {record.image: record.captions[0] for record in records if record.captions}
    captions_directory = escape_path(captions_file.parent)
    base_directories = (
        (captions_directory, ".") if captions_file.stem == "metadata" else (".", captions_directory)
    )
    candidate_mappings = (
        {
            resolve_location(posixpath.join(base_directory, name)): caption
            for name, caption in captions.items()
        }
        for base_directory in base_directories
    )
    source_paths = set(map(resolve_location, sources))
    return max(candidate_mappings, key=lambda mapping: len(mapping.keys() & source_paths))
