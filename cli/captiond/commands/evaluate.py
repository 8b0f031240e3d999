"""`captiond evaluate`, and the helpers that `train` and `finetune` share with it."""

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from captiond.commands.flags import CaptionsOption, DeviceOption, ImagesOption, ThreadsOption
from captiond.commands.options import add_caption_flags
from captiond.console import escape_unprintable, print_stderr, print_table
from captiond.context import configure_process

if TYPE_CHECKING:
    from captiond_core.schemas.options import Options
    from captiond_training.common.reporter import Reporter

EncodingOption = Annotated[
    str | None,
    typer.Option(help="The encoding of --captions, such as cp1251.", show_default="detected"),
]


@add_caption_flags
def evaluate_models(
    captions: CaptionsOption,
    images: ImagesOption,
    model: Annotated[
        list[str] | None, typer.Option(help="A name, a Hugging Face id or a directory. Repeatable.")
    ] = None,
    predictions: Annotated[
        list[Path] | None,
        typer.Option(exists=True, dir_okay=False, help="Another tool's captions. Repeatable."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", file_okay=False, help="A directory.", show_default="evaluation"
        ),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(
            help="A split name, all, or a file that lists images.", show_default="test, if present"
        ),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The size of a seeded sample.")] = None,
    clip_model: Annotated[str | None, typer.Option(help="A CLIP model, for CLIPScore.")] = None,
    encoding: EncodingOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    *,
    options: "Options",
) -> None:
    """Score models, or other tools' captions, against references."""
    settings = configure_process(device=device, threads=threads)
    from captiond_training.evaluation.evaluator import run_evaluation
    from captiond_training.evaluation.report import REPORT_FILE, build_table

    output = output or _find_unused_path("evaluation")
    reporter = create_reporter()
    evaluation = run_evaluation(
        captions,
        images,
        output,
        settings=settings,
        models=model or (),
        prediction_files=predictions or (),
        options=options,
        split=split,
        limit=limit,
        encoding=encoding,
        clip_model=clip_model,
        reporter=reporter,
    )
    header, *rows = build_table(evaluation)
    print_table(list(map(escape_unprintable, header)), rows)
    for message in evaluation.notes:
        reporter.log_message(message)
    print_stderr(
        f"Images: {evaluation.data.scored_images:,}. "
        f"References per image: {evaluation.data.references_per_image:g}. "
        f"Parentheses show 95% intervals. See {output / REPORT_FILE}"
    )


def create_reporter() -> "Reporter":
    """Return a reporter that writes to stderr. Messages can contain untrusted file names."""
    from captiond.progress import open_progress_bar
    from captiond_training.common.reporter import Reporter

    return Reporter(lambda message: print_stderr(escape_unprintable(message)), open_progress_bar)


def _find_unused_path(base_name: str) -> Path:
    """Return `base_name`, with the lowest suffix (-2, -3, ...) needed for an unused path."""
    paths = (Path(f"{base_name}-{suffix}" if suffix > 1 else base_name) for suffix in count(1))
    return next(path for path in paths if not path.exists())
