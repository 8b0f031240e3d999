"""Confirmation before a deletion that would remove corrections."""

import sys
from typing import Annotated, Protocol

import typer

from captiond.console import print_stderr
from captiond_core.errors import ErrorCode

DeleteCorrectionsOption = Annotated[
    bool,
    typer.Option("--delete-corrections", help="Also delete corrections that nothing else uses."),
]


class DeleteFunction(Protocol):
    def __call__(self, *, delete_corrections: bool) -> None: ...


def run_deletion(delete_resource: DeleteFunction, *, delete_corrections: bool) -> None:
    """Call with `delete_corrections=False` first, to get the correction count from the error."""
    from captiond.client import ApiError

    try:
        delete_resource(delete_corrections=False)
        return
    except ApiError as error:
        if error.code != ErrorCode.HAS_CORRECTIONS:
            raise
        warning = error.reason
    if delete_corrections:
        print_stderr(warning)
    elif sys.stdin.isatty():
        typer.confirm(f"{warning} Continue?", abort=True, err=True)
    else:
        sys.exit(f"Error: {warning} Pass --delete-corrections to confirm.")
    delete_resource(delete_corrections=True)
