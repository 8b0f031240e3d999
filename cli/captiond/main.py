"""The `captiond` command. Commands import their dependencies lazily, to keep startup fast."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from captiond import __version__
from captiond.commands import (
    bulk,
    caption,
    doctor,
    evaluate,
    export,
    finetune,
    jobs,
    keys,
    models,
    overlay,
    schedule,
    service,
    sources,
    train,
    webhooks,
)
from captiond.commands.help import PlainHelpGroup
from captiond_core.errors import CaptiondError
from captiond_core.urls import mask_url_password
from captiond_worker.supervisor import parent_watchdog

_COMPONENTS_PANEL = "Components of `serve`, run separately"

app = typer.Typer(cls=PlainHelpGroup, pretty_exceptions_enable=False, add_completion=False)
app.command(name="serve")(service.run_service)
app.command(name="caption")(caption.caption_images)
app.command(name="bulk")(bulk.caption_source)
app.command(name="overlay")(overlay.draw_overlays)
app.command(name="doctor")(doctor.run_diagnostics)
app.command(name="evaluate", rich_help_panel="Model tools")(evaluate.evaluate_models)
app.command(name="finetune", rich_help_panel="Model tools")(finetune.finetune_model)
app.command(name="train", rich_help_panel="Model tools")(train.train_model)
app.command(name="export", rich_help_panel="Model tools")(export.export_model)
app.add_typer(jobs.app, name="jobs")
app.add_typer(models.app, name="models")
app.add_typer(schedule.app, name="schedule")
app.add_typer(sources.app, name="sources")
app.add_typer(keys.app, name="keys")
app.add_typer(webhooks.app, name="webhooks")
app.command(name="api", rich_help_panel=_COMPONENTS_PANEL)(service.run_api)
app.command(name="worker", rich_help_panel=_COMPONENTS_PANEL)(service.run_workers)
app.command(name="beat", rich_help_panel=_COMPONENTS_PANEL)(service.run_beat)
app.command(name="migrate", rich_help_panel=_COMPONENTS_PANEL)(service.migrate_database)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _handle_global_options(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Self-hosted image captioning."""
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> None:
    # Imports allocate many long-lived objects. Garbage collection passes over them, at startup
    # and at exit, took over a third of a short command's run time.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not be Unicode
    try:
        app(prog_name="captiond")
    except (CaptiondError, OSError) as error:
        message = mask_url_password(str(error))
        sys.exit(1 if parent_watchdog.send_crash_report(message) else f"Error: {message}")
    except Exception as error:
        message = mask_url_password(f"{type(error).__name__}: {error}")
        if parent_watchdog.send_crash_report(message, error):
            sys.exit(1)
        raise
