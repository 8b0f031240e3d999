"""`captiond finetune`."""

from typing import Annotated

import typer

from captiond.commands.evaluate import EncodingOption, create_reporter
from captiond.commands.flags import (
    CaptionsOption,
    DeviceOption,
    ImagesOption,
    ModelOption,
    ThreadsOption,
)
from captiond.commands.train import (
    OutputOption,
    OverridesOption,
    OverwriteOption,
    SeedOption,
    TrainSplitOption,
    ValSplitOption,
    merge_overrides,
)
from captiond.console import print_stderr, print_table
from captiond.context import configure_process


def finetune_model(
    captions: CaptionsOption,
    images: ImagesOption,
    output: OutputOption,
    model: ModelOption = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            help="lora, staged, or a YAML file.", show_default="lora for SmolVLM, else staged"
        ),
    ] = None,
    max_minutes: Annotated[
        float | None,
        typer.Option(min=1, help="A time limit for the whole command. The schedule adapts to it."),
    ] = None,
    train_split: TrainSplitOption = None,
    val_split: ValSplitOption = None,
    encoding: EncodingOption = None,
    overrides: OverridesOption = None,
    seed: SeedOption = None,
    overwrite: OverwriteOption = False,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Fine-tune SmolVLM or ViT-GPT-2 on your captions, and compare it with its base."""
    settings = configure_process(model=model, device=device, threads=threads)
    from captiond_core.inference.devices import selection

    selection.require_extra("Fine-tuning")
    from captiond_training.common.output_directory import EVALUATION_DIRECTORY
    from captiond_training.data.splits import DatasetSpec
    from captiond_training.evaluation.report import REPORT_FILE
    from captiond_training.finetune import comparison
    from captiond_training.finetune.pipeline import run_finetuning

    reporter = create_reporter()
    evaluation = run_finetuning(
        DatasetSpec(captions, images, train_split, val_split, encoding),
        output,
        settings=settings,
        recipe_name=recipe,
        overrides=merge_overrides(overrides, seed=seed),
        max_minutes=max_minutes,
        overwrite=overwrite,
        reporter=reporter,
    )
    header, *rows = comparison.build_table(evaluation)
    print_table(header, rows)
    for message in (*evaluation.notes, comparison.format_summary(evaluation)):
        reporter.log_message(message)
    report_path = output / EVALUATION_DIRECTORY / REPORT_FILE
    print_stderr(f"Parentheses show 95% intervals. See {report_path}")
