"""`captiond doctor`."""

from typing import Annotated, Literal

import typer

from captiond.context import configure_process
from captiond_core.urls import mask_url_password


def run_diagnostics(
    only: Annotated[
        Literal["model", "io", "beat"] | None,
        typer.Option(help="Check only that this machine's process in this role is alive."),
    ] = None,
) -> None:
    """Check the service's dependencies and suggest fixes. Exits with 1 if any check fails."""
    settings = configure_process()
    from captiond.diagnostics import Diagnostics
    from captiond_core.backends import Backends

    diagnostics = Diagnostics(Backends(settings))
    results = [diagnostics.check_local_process(only)] if only else diagnostics.run_all_checks()
    all_passed = True
    for result in results:
        status = "ok" if result.passed else "FAIL"
        message = mask_url_password(result.message)
        print(f"{status:5} {result.subject:11} {message}".rstrip(), flush=True)
        all_passed &= result.passed
    raise typer.Exit(0 if all_passed else 1)
