"""`captiond models`."""

from typing import Annotated

import typer

from captiond.commands.flags import DeviceOption
from captiond.context import configure_process

app = typer.Typer(help="List, download, add and remove this machine's models.")

_SOURCE_HELP = "A Hugging Face id with an optional @REVISION, or a directory."


@app.callback(invoke_without_command=True)
def _run_default_command(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_models()


@app.command(name="list")
def list_models() -> None:
    """List local models, and the models that a running server's workers have loaded."""
    from captiond import model_management

    model_management.print_models(configure_process())


@app.command(name="pull")
def pull_model(
    model: Annotated[
        str | None, typer.Argument(help=_SOURCE_HELP, show_default="the default model")
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Download a model's latest revision for offline use, and print the revision."""
    from captiond import model_management

    settings = configure_process(device=device)
    print(model_management.pull_model(model or settings.model, settings))


@app.command(name="add")
def add_model(
    source: Annotated[str, typer.Argument(help=_SOURCE_HELP)],
    name: Annotated[
        str | None,
        typer.Option(help="The name for `options.model`.", show_default="the id or directory name"),
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Pull a model, register it for `serve` and `worker` to load, and print its name."""
    from captiond import model_management

    model_management.add_model(source, name, configure_process(device=device))


@app.command(name="remove")
def remove_model(name: Annotated[str, typer.Argument(help="A name from `models list`.")]) -> None:
    """Stop serving a model, and delete only the files that captiond downloaded for it."""
    from captiond import model_management

    model_management.remove_model(name, configure_process())
