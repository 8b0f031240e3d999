"""`captiond train`, and the flags that `finetune` shares with it."""

from pathlib import Path
from typing import Annotated

import typer

from captiond.commands.evaluate import EncodingOption, create_reporter
from captiond.commands.flags import CaptionsOption, DeviceOption, ImagesOption, ThreadsOption
from captiond.console import print_table
from captiond.context import configure_process

_SPLIT_HELP = "A file that lists images, or a split name."

OutputOption = Annotated[
    Path, typer.Option("--output", "-o", file_okay=False, help="The model directory to write.")
]
TrainSplitOption = Annotated[str | None, typer.Option(help=_SPLIT_HELP)]
ValSplitOption = Annotated[
    str | None, typer.Option(help=_SPLIT_HELP, show_default="a seeded sample")
]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option("--set", help="A recipe override, such as training.batch_images=16. Repeatable."),
]
SeedOption = Annotated[int | None, typer.Option(help="Short for --set training.seed=N.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace an existing model.")]


def train_model(
    recipe: Annotated[
        str,
        typer.Argument(
            help="compact, resnet-lstm, resnet-transformer, inception-transformer, or a YAML file."
        ),
    ],
    captions: CaptionsOption,
    images: ImagesOption,
    output: OutputOption,
    train_split: TrainSplitOption = None,
    val_split: ValSplitOption = None,
    encoding: EncodingOption = None,
    overrides: OverridesOption = None,
    epochs: Annotated[int | None, typer.Option(help="Short for --set training.epochs=N.")] = None,
    seed: SeedOption = None,
    encoder_weights: Annotated[
        str | None,
        typer.Option(help="An .h5 file for Inception; otherwise a directory or a hub id."),
    ] = None,
    overwrite: OverwriteOption = False,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Train a captioner on TensorFlow. The same command resumes an interrupted run."""
    settings = configure_process(device=device, threads=threads)
    from captiond_core.inference.devices import selection

    selection.require_extra("Training", extra="train")
    from captiond_training.data.splits import DatasetSpec
    from captiond_training.train.pipeline import run_training
    from captiond_training.train.recipe import load_recipe

    header, *rows = run_training(
        DatasetSpec(captions, images, train_split, val_split, encoding),
        output,
        recipe=load_recipe(recipe, merge_overrides(overrides, epochs=epochs, seed=seed)),
        settings=settings,
        encoder_weights=encoder_weights,
        overwrite=overwrite,
        reporter=create_reporter(),
    )
    print_table(header, rows)


def merge_overrides(overrides: list[str] | None, **flags: int | None) -> list[str]:
    """Return `overrides`, followed by `training.NAME=VALUE` for the `flags` that are not None."""
    flag_overrides = (
        f"training.{name}={value}" for name, value in flags.items() if value is not None
    )
    return [*(overrides or ()), *flag_overrides]
