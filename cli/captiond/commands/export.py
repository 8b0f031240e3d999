"""`captiond export`."""

from pathlib import Path
from typing import Annotated

import typer

from captiond.commands.flags import ThreadsOption
from captiond.console import print_stderr
from captiond.context import configure_process


def export_model(
    model: Annotated[
        str,
        typer.Argument(help="A directory from `captiond train`, or a ViT-GPT-2 directory or id."),
    ],
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantize DINOv2. A ViT-GPT-2 is always quantized.")
    ] = False,
    images: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="Typical images, for the parity check."),
    ] = None,
    captions: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="References for --images, to compare CIDEr-D."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", file_okay=False, help="Export a copy to this directory."),
    ] = None,
    web: Annotated[
        Path | None,
        typer.Option(file_okay=False, help="Write a static web page to this directory instead."),
    ] = None,
    runtime: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="The onnxruntime-web archive, if npm cannot fetch it."
        ),
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace another tool's graphs, or an edited page."),
    ] = False,
    threads: ThreadsOption = None,
) -> None:
    """Add ONNX graphs to a model, so that it serves faster and needs no extra."""
    settings = configure_process(threads=threads)
    from captiond_training.export.pipeline import run_export

    report = run_export(
        model,
        settings=settings,
        int8=int8,
        images_directory=images,
        captions_path=captions,
        output_directory=output,
        web_directory=web,
        runtime_archive=runtime,
        overwrite=overwrite,
    )
    if web:
        print_stderr(
            f"Serve {web} from any web server, such as python3 -m http.server -b 127.0.0.1 -d {web}"
        )
    print(report.model_dump_json(indent=2, exclude_none=True))
