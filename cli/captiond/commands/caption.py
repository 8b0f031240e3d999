"""`captiond caption`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from captiond.commands.flags import DeviceOption, ModelOption, PathsArgument, ThreadsOption
from captiond.commands.options import add_caption_flags
from captiond.context import configure_process

if TYPE_CHECKING:
    from captiond_core.schemas.options import Options


@add_caption_flags
def caption_images(
    paths: PathsArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="Write every field to a .jsonl or .csv file; - for JSON Lines on stdout.",
        ),
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite", help="Replace an --output file that this command did not write."
        ),
    ] = False,
    model: ModelOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    *,
    options: "Options",
) -> None:
    """Caption files and directories in this process, with no server. Exits with 1 if any failed."""
    settings = configure_process(model=model, device=device, threads=threads)
    from captiond.offline_run import caption_paths
    from captiond.output_file import create_item_writer

    if output is None and (options.candidates or options.trace):
        output = Path("-")  # the plain text format cannot represent candidates or a trace
    writer = create_item_writer(output, settings.cache_dir, overwrite=overwrite)
    failed_count = caption_paths(paths, options, settings, writer)
    raise typer.Exit(1 if failed_count else 0)
