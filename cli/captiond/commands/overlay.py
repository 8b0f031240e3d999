"""`captiond overlay`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from captiond.commands.flags import DeviceOption, ModelOption, PathsArgument, ThreadsOption
from captiond.commands.options import add_caption_flags
from captiond.context import configure_process
from captiond_core.errors import CaptiondError, ErrorCode

if TYPE_CHECKING:
    from captiond_core.schemas.options import Options


@add_caption_flags
def draw_overlays(
    paths: PathsArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="The output directory.")
    ] = Path("captioned"),
    captions: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="An --output file or a dataset. Defaults to the .txt sidecar, then the model.",
        ),
    ] = None,
    font: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A TrueType or OpenType font."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace earlier copies.")] = False,
    attention: Annotated[
        bool,
        typer.Option("--attention", help="Draw a trained Transformer's attention for each word."),
    ] = False,
    model: ModelOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    *,
    options: "Options",
) -> None:
    """Draw each image's caption on a copy of it. Exits with 1 if any failed."""
    settings = configure_process(model=model, device=device, threads=threads)
    from captiond.overlays import OverlayWriter

    if attention and captions:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST, "--attention uses the model's own captions, not --captions."
        )
    writer = OverlayWriter(paths, output, settings, font_path=font, overwrite=overwrite)
    failed_count = writer.write_overlays(captions, options, attention=attention)
    raise typer.Exit(1 if failed_count else 0)
