"""Splits a dataset into training and validation examples with no image file in common."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from captiond_core.errors import CaptiondError
from captiond_core.filesystem.walk import read_image
from captiond_core.images.decode import ResizeSpec, decode_image
from captiond_core.paths import escape_path
from captiond_core.settings import Settings
from captiond_training.common.reporter import ProgressCallback, ignore_progress
from captiond_training.data.datasets import Dataset, Example
from captiond_training.data.errors import DatasetError

_MAX_SAMPLED_VALIDATION_IMAGES = 2000


@dataclass(frozen=True)
class DatasetSpec:
    """The location of training data. A split is a name in the captions file, or a list file."""

    captions_path: Path
    images_directory: Path
    train_split: str | None = None
    validation_split: str | None = None
    encoding: str | None = None

    def load_split(self, split: str | None) -> Dataset:
        return Dataset(
            self.captions_path,
            self.images_directory,
            split=split,
            default_split="train",
            encoding=self.encoding,
        )


@dataclass(frozen=True)
class Splits:
    """`train` and `validation` are keyed by the SHA-256 digest of the image file."""

    train: dict[str, Example]
    validation: dict[str, Example]
    exclusions: dict[str, str]  # the reason for each excluded image, keyed by name
    captions_name: str
    captions_sha256: str
    warnings: Sequence[str] = ()

    @property
    def fingerprint(self) -> str:
        """All digests and references. Changing this format invalidates saved checkpoints."""
        return str(
            [
                [(digest, example.references) for digest, example in examples.items()]
                for examples in (self.train, self.validation)
            ]
        )


def build_splits(
    spec: DatasetSpec,
    *,
    validation_share: float,
    subsample: float,
    seed: int,
    settings: Settings,
    update_progress: ProgressCallback = ignore_progress,
) -> Splits:
    """Load the splits of `spec`. If no validation split exists, hold out `validation_share`."""
    train_dataset = spec.load_split(spec.train_split)
    validation_split = spec.validation_split
    if validation_split is None and train_dataset.split and train_dataset.has_split("val"):
        validation_split = "val"
    exclusions = dict(train_dataset.exclusions)
    validation_dataset = spec.load_split(validation_split) if validation_split else None
    if validation_dataset:
        exclusions |= validation_dataset.exclusions
        shared_examples = set(train_dataset.examples) & set(validation_dataset.examples)
        if train_dataset.split and shared_examples:
            first_image_name = min(example.name for example in shared_examples)
            raise DatasetError(
                f"{first_image_name} is in both splits, as are {len(shared_examples) - 1} more."
            )

    train_examples = _index_by_digest(train_dataset, exclusions, settings, update_progress)
    if validation_dataset:
        validation_examples = _index_by_digest(
            validation_dataset, exclusions, settings, update_progress
        )
    else:
        validation_count = min(
            _MAX_SAMPLED_VALIDATION_IMAGES, max(1, round(validation_share * len(train_examples)))
        )
        validation_examples = {
            digest: train_examples[digest]
            for digest in _shuffle_digests(train_examples, seed)[:validation_count]
        }
    train_digests = _shuffle_digests(train_examples.keys() - validation_examples.keys(), seed)
    if not train_digests or not validation_examples:
        raise DatasetError(
            f"Each split needs a readable image; got {len(train_digests)} for training "
            f"and {len(validation_examples)} for validation."
        )
    train_count = max(1, round(subsample * len(train_digests)))
    return Splits(
        train={digest: train_examples[digest] for digest in train_digests[:train_count]},
        validation=validation_examples,
        exclusions=exclusions,
        captions_name=escape_path(spec.captions_path.name),
        captions_sha256=train_dataset.sha256,
        warnings=train_dataset.warnings,
    )


def _shuffle_digests(digests: Iterable[str], seed: int) -> list[str]:
    return sorted(digests, key=lambda digest: hashlib.sha256(f"{seed}{digest}".encode()).digest())


def _index_by_digest(
    dataset: Dataset,
    exclusions: dict[str, str],
    settings: Settings,
    update_progress: ProgressCallback,
) -> dict[str, Example]:
    """Merge the examples of identical files, and add undecodable images to `exclusions`."""
    examples: dict[str, Example] = {}
    for completed_count, example in enumerate(dataset.examples, start=1):
        try:
            image_bytes = read_image(example.source, limit_bytes=settings.max_image_bytes)
            decode_image(image_bytes, resize_spec=ResizeSpec.from_square_side(8), settings=settings)
        except CaptiondError as error:
            exclusions[example.name] = error.message
            continue
        digest = hashlib.sha256(image_bytes).hexdigest()
        if duplicate_example := examples.get(digest):
            example = replace(
                duplicate_example, references=duplicate_example.references + example.references
            )
        examples[digest] = example
        update_progress(completed_count, len(dataset.examples), "")
    return examples
