"""The training pipeline, from a dataset and a recipe to a model directory."""

from pathlib import Path

from captiond_core.inference.devices.cpu import count_usable_cores
from captiond_core.settings import Settings
from captiond_training.common.dataset_setup import prepare_splits
from captiond_training.common.output_directory import OutputDirectory
from captiond_training.common.reporter import NULL_REPORTER, Reporter
from captiond_training.data.splits import DatasetSpec
from captiond_training.train.recipe import TrainRecipe


def run_training(
    dataset_spec: DatasetSpec,
    output_path: Path,
    *,
    recipe: TrainRecipe,
    settings: Settings,
    encoder_weights: str | None = None,
    overwrite: bool = False,
    reporter: Reporter = NULL_REPORTER,
) -> list[list[str]]:
    """Train a model into `output_path`, and return a table of its validation scores."""
    with OutputDirectory(output_path, overwrite=overwrite) as output_directory:
        # The TensorFlow import is slow, so `output_path` is validated first.
        from captiond_core.inference.models.encoder_decoder.framework import configure_device
        from captiond_training.train.loop import TrainingLoop

        device = configure_device(
            settings.device, thread_count=settings.threads or count_usable_cores()
        )
        splits = prepare_splits(dataset_spec, recipe.training, output_directory, settings, reporter)
        reporter.log_message(
            f"Training on {len(splits.train):,} images "
            f"and validating on {len(splits.validation):,}, on {device}."
        )
        loop = TrainingLoop(
            recipe,
            splits,
            output_directory,
            reporter,
            encoder_weights=encoder_weights,
            settings=settings,
        )
        loop.run_epochs()
        return loop.save_model()
