"""Prepares the splits of a training run, and reports the excluded images."""

from itertools import islice

from pydantic import BaseModel

from captiond_core.settings import Settings
from captiond_training.common.output_directory import EXCLUSIONS_FILE, OutputDirectory
from captiond_training.common.reporter import Reporter
from captiond_training.data.splits import DatasetSpec, Splits, build_splits

_MAX_LOGGED_EXCLUSIONS = 20


def prepare_splits(
    dataset_spec: DatasetSpec,
    training_config: BaseModel,
    output_directory: OutputDirectory,
    settings: Settings,
    reporter: Reporter,
) -> Splits:
    """Split `dataset_spec` according to `training_config`, the `training` section of a recipe."""
    split_options = training_config.model_dump(include={"validation_share", "subsample", "seed"})
    with reporter.open_progress() as update_progress:
        splits = build_splits(
            dataset_spec, settings=settings, update_progress=update_progress, **split_options
        )
    for warning in splits.warnings:
        reporter.log_message(warning)
    output_directory.write_exclusions(splits.exclusions)
    for image_name, reason in islice(splits.exclusions.items(), _MAX_LOGGED_EXCLUSIONS):
        reporter.log_message(f"{image_name}: {reason}")
    if splits.exclusions:
        exclusions_path = output_directory.path / EXCLUSIONS_FILE
        reporter.log_message(
            f"Excluded images: {len(splits.exclusions):,}, listed in {exclusions_path}."
        )
    return splits
