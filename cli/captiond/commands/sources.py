"""`captiond sources`."""

from functools import partial
from typing import Annotated

import typer

from captiond.commands.deletion import DeleteCorrectionsOption, run_deletion
from captiond.console import escape_unprintable, format_local_time, print_stderr, print_table
from captiond.context import open_client

app = typer.Typer(help="List and forget the sources that `bulk` has scanned.")


@app.callback(invoke_without_command=True)
def _run_default_command(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_sources()


@app.command(name="list")
def list_sources() -> None:
    """List sources."""
    with open_client(allow_embedded=True) as client:
        sources = client.sources()
    print_table(
        ["ID", "FILES", "GONE", "SCANNED", "SOURCE"],
        (
            [
                source.id,
                source.files,
                source.gone,
                format_local_time(source.scanned_at) if source.scanned_at else "never",
                escape_unprintable(
                    f"{source.machine}:{source.source}" if source.machine else source.source
                ),
            ]
            for source in sources
        ),
    )


@app.command(name="forget")
def forget_source(
    source_id: Annotated[str, typer.Argument(metavar="SOURCE_ID")],
    delete_corrections: DeleteCorrectionsOption = False,
) -> None:
    """Delete a source's jobs, captions and thumbnails. Its images and sidecars are kept."""
    with open_client(allow_embedded=True) as client:
        run_deletion(
            partial(client.forget_source, source_id), delete_corrections=delete_corrections
        )
    print_stderr("Deleted.")
