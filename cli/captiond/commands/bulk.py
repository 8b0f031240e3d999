"""`captiond bulk`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from captiond.commands.bulk_flags import SourceArgument, add_bulk_flags, build_request
from captiond.commands.flags import DeviceOption, ModelOption, ThreadsOption
from captiond.commands.options import add_caption_flags
from captiond_core.errors import CaptiondError, ErrorCode

if TYPE_CHECKING:
    from captiond_core.schemas.items import ExportFormat
    from captiond_core.schemas.options import Options


@add_caption_flags
@add_bulk_flags
def caption_source(
    source: SourceArgument,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Report the planned work and its estimated time.")
    ] = False,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Maximum number of images to caption.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Caption unchanged files too.")] = False,
    restart: Annotated[
        bool,
        typer.Option("--restart", help="Cancel the source's unfinished job instead of joining it."),
    ] = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="Print the job id and exit; the server runs the job.")
    ] = False,
    upload: Annotated[
        bool, typer.Option("--upload", help="Upload the files even if the server can read them.")
    ] = False,
    model: ModelOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    *,
    bulk_flags: dict[str, Any],
    options: "Options",
) -> None:
    """Caption new images in a directory, bucket or URL list, with or without a server."""
    from captiond.bulk.command import run_bulk_job
    from captiond_core.schemas.bulk import SourceRequest

    flags: dict[str, Any] = {**bulk_flags, "source": source, "model": model, "limit": limit}
    flags |= {"dry_run": dry_run, "force": force, "restart": restart}
    stdout_format: ExportFormat | None = None
    if flags["output"] == "-":
        del flags["output"]
        output_format = flags.pop("output_format")
        if output_format == "imagefolder":
            message = "The imagefolder format requires a file."
            raise CaptiondError(ErrorCode.INVALID_REQUEST, message, field="--output")
        stdout_format = "csv" if output_format == "csv" else "jsonl"
    is_successful = run_bulk_job(
        build_request(SourceRequest, flags, options),
        stdout_format=stdout_format,
        upload=upload,
        detach=detach,
        device=device,
        thread_count=threads,
    )
    raise typer.Exit(0 if is_successful else 1)
