"""The fine-tuning pipeline: score the base model, train it, and compare the result with it."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.checkpoints.hub import find_checkpoint, format_provenance
from captiond_core.inference.devices import selection
from captiond_core.inference.devices.cpu import count_usable_cores
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings
from captiond_training.common.dataset_setup import prepare_splits
from captiond_training.common.output_directory import (
    EVALUATION_DIRECTORY,
    MODEL_CARD_FILE,
    TEST_SPLIT_FILE,
    OutputDirectory,
)
from captiond_training.common.reporter import NULL_REPORTER, Reporter
from captiond_training.data.splits import DatasetSpec
from captiond_training.evaluation.evaluator import Evaluator
from captiond_training.evaluation.report import Evaluation
from captiond_training.finetune import comparison
from captiond_training.finetune.recipe import load_recipe

_SAVE_AND_SCORE_RESERVE_S = 45
_TUNED_EVAL_TIME_FACTOR = 1.3  # relative to the base model, since captions can become longer


def run_finetuning(
    dataset_spec: DatasetSpec,
    output_path: Path,
    *,
    settings: Settings,
    recipe_name: str | None = None,
    overrides: Sequence[str] = (),
    max_minutes: float | None = None,
    overwrite: bool = False,
    reporter: Reporter = NULL_REPORTER,
) -> Evaluation:
    """Fine-tune `settings.model` into `output_path`, and return the base and tuned scores.

    `recipe_name` defaults to the recipe of the architecture. `max_minutes` limits the whole call.
    """
    deadline = time.monotonic() + 60 * (max_minutes or math.inf)
    # These imports are slow, so they follow `deadline` and count toward `max_minutes`.
    import torch

    from captiond_training.finetune.architectures import get_model_class
    from captiond_training.finetune.loop import FinetuneLoop

    device = selection.resolve_device(settings.device)
    torch.set_num_threads(settings.threads or count_usable_cores())
    checkpoint = find_checkpoint(settings.model, settings)
    if checkpoint.directory.resolve() == output_path.resolve():
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST, "Must differ from the base model.", field="--output"
        )
    model_class = get_model_class(checkpoint)
    base_name = format_provenance(settings.model, checkpoint)
    recipe = load_recipe(recipe_name or model_class.default_recipe, overrides)
    with OutputDirectory(output_path, overwrite=overwrite) as output_directory:
        splits = prepare_splits(dataset_spec, recipe.training, output_directory, settings, reporter)
        eval_splits = comparison.EvalSplits.from_examples(splits.validation, max_minutes)
        model = model_class(checkpoint, device, settings)
        loop = FinetuneLoop(
            model,
            recipe,
            splits,
            eval_splits,
            output_directory,
            reporter,
            base_name=base_name,
            settings=settings,
        )
        reporter.log_message(
            f"Fine-tuning {settings.model} on {device} in {model.precision}, with "
            f"{len(splits.train):,} training, {loop.validation_count:,} validation and "
            f"{len(eval_splits.test):,} test images."
        )
        for warning in eval_splits.get_warnings(len(splits.train)):
            reporter.log_message(warning)

        # Evaluate the base model first, to estimate the time to reserve for the tuned model.
        evaluator = Evaluator(
            dataset_spec.captions_path,
            dataset_spec.images_directory,
            split="all",
            encoding=dataset_spec.encoding,
            settings=settings,
            reporter=reporter,
        )
        evaluator.select_examples(eval_splits.test, split="held-out")
        start_time = time.monotonic()
        base_run = evaluator.run_model(settings.model, Options(), use_exported_graphs=False)
        base_duration_s = time.monotonic() - start_time
        deadline -= _TUNED_EVAL_TIME_FACTOR * base_duration_s + _SAVE_AND_SCORE_RESERVE_S
        if deadline < time.monotonic():
            raise CaptiondError(
                ErrorCode.INVALID_REQUEST,
                f"Evaluation alone needs more than {max_minutes:g} minutes on this machine.",
                field="--max-minutes",
            )

        loop.run_stages(deadline)
        loop.save_model(comparison.format_model_card(base_name, splits, loop.history))
        del loop, model  # free the weights before the saved model is loaded
        test_split_text = "".join(f"{example.name}\n" for example in eval_splits.test)
        (output_path / TEST_SPLIT_FILE).write_text(test_split_text, "utf-8")
        tuned_run = evaluator.run_model(str(output_path.absolute()), Options())
        evaluation = evaluator.write_report(
            [base_run, tuned_run], output_path / EVALUATION_DIRECTORY
        )
        with (output_path / MODEL_CARD_FILE).open("a", encoding="utf-8") as file:
            file.write(comparison.format_comparison_section(evaluation))
    return evaluation
