"""A dataset of images with reference captions."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from captiond_core.filesystem.walk import read_image
from captiond_core.images.decode import DecodedImage, ResizeSpec, decode_image
from captiond_core.settings import Settings
from captiond_core.tabular.text import IMAGE_SUFFIX_PATTERN, iter_lines, to_cell
from captiond_training.data.caption_files import read_records, read_text
from captiond_training.data.errors import DatasetError
from captiond_training.data.image_index import ImageIndex

_SPLIT_ALIASES = {
    "validation": "val",
    "valid": "val",
    "dev": "val",
    "training": "train",
    "restval": "train",
}


@dataclass(frozen=True)
class Example:
    name: str  # the path relative to the images directory
    source: str  # the absolute path
    references: tuple[str, ...]


class Dataset:
    """`split` is a split name in `captions_path`, "all", or the path of a file of image names.

    If `split` is None, it is `default_split` if `captions_path` defines that, otherwise "all".
    """

    def __init__(
        self,
        captions_path: Path,
        images_directory: Path,
        *,
        split: str | None = None,
        default_split: str = "all",
        encoding: str | None = None,
    ) -> None:
        self._index = ImageIndex(images_directory)
        self.warnings: list[str] = []
        records = read_records(
            captions_path, "references", encoding=encoding, on_warning=self.warnings.append
        )
        self._names_by_id = {record.id: record.image for record in records if record.id}
        self.splits = sorted({record.split for record in records if record.split})
        split = split or (default_split if self.has_split(default_split) else "all")
        self.split = None if split == "all" else split
        split_path = None
        if self.split and self.has_split(split):
            split = _normalize_split(split)
            records = [record for record in records if _normalize_split(record.split) == split]
        elif self.split:
            split_path = Path(split)

        image_names = dict.fromkeys(record.image for record in records)
        sources = self._index.resolve_names(image_names)
        if not sources:
            raise DatasetError(
                f"{images_directory} has none of the images in {captions_path}, "
                f"such as {next(iter(image_names))}."
            )
        references_by_source: dict[str, list[str]] = defaultdict(list)
        for record in records:
            if record.image in sources:
                references_by_source[sources[record.image]] += filter(_has_words, record.captions)
        if split_path:
            image_names = dict.fromkeys(self._read_split_file(split_path))
            sources = self._index.resolve_names(image_names)
            references_by_source = {
                source: references_by_source[source] for source in sources.values()
            }

        self.missing_names = [name for name in image_names if name not in sources]
        # The reason for each excluded image, keyed by name.
        self.exclusions = dict.fromkeys(self.missing_names, "Not found in the images directory.")
        self.examples: list[Example] = []
        for source, reference_captions in references_by_source.items():
            name = self._index.get_relative_path(source)
            if reference_captions:
                self.examples.append(Example(name, source, tuple(reference_captions)))
            else:
                self.exclusions[name] = "No reference caption."
        if not self.examples:
            raise DatasetError(
                f"No selected image in {images_directory} has a caption in {captions_path}."
            )
        with captions_path.open("rb") as file:
            self.sha256 = hashlib.file_digest(file, "sha256").hexdigest()

    def has_split(self, split: str) -> bool:
        return _normalize_split(split) in map(_normalize_split, self.splits)

    def read_predictions(self, path: Path) -> dict[str, str]:
        """Return the captions in `path`, keyed by source. A record without a caption maps to ""."""
        records = read_records(path, "predictions", on_warning=self.warnings.append)
        image_names = [self._names_by_id.get(record.image, record.image) for record in records]
        sources = self._index.resolve_names(dict.fromkeys(image_names))
        captions_by_source: dict[str, str] = {}
        for record, name in zip(records, image_names, strict=True):
            if name not in sources:
                continue
            for caption in record.captions or ("",):
                if captions_by_source.setdefault(sources[name], caption) != caption:
                    raise DatasetError(f"{path} has several captions for {name}; expected one.")
        if not any(example.source in captions_by_source for example in self.examples):
            raise DatasetError(f"No image in {path}, such as {image_names[0]}, is in the dataset.")
        return captions_by_source

    def _read_split_file(self, path: Path) -> list[str]:
        if not path.is_file():
            hint = f" Available splits: {', '.join(self.splits)}." if self.splits else ""
            raise DatasetError(f"{path} is neither a file nor a split in the captions.{hint}")
        image_names = [to_cell(line).strip('\t",; ') for line in iter_lines(read_text(path))]
        # If any line has an image suffix, the lines without one are titles or headers.
        image_names = [
            name for name in image_names if re.search(f"{IMAGE_SUFFIX_PATTERN}$", name)
        ] or image_names
        return [self._names_by_id.get(name, name) for name in image_names if name]


def load_image(source: str, resize_spec: ResizeSpec, settings: Settings) -> DecodedImage:
    image_bytes = read_image(source, limit_bytes=settings.max_image_bytes)
    return decode_image(image_bytes, resize_spec=resize_spec, settings=settings)


def _normalize_split(split: str | None) -> str:
    split_name = (split or "").lower()
    return _SPLIT_ALIASES.get(split_name, split_name)


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))
