"""`captiond serve`, and the commands that run its components separately."""

from enum import StrEnum
from typing import Annotated

import typer

from captiond.commands.flags import DeviceOption, ModelOption, ThreadsOption
from captiond.console import print_stderr
from captiond.context import configure_process, open_backends
from captiond_worker.supervisor import parent_watchdog

HostOption = Annotated[str | None, typer.Option(help="Address to bind.", show_default="127.0.0.1")]
PortOption = Annotated[int | None, typer.Option(help="0 selects a free port.", show_default="8000")]
NameOption = Annotated[str | None, typer.Option(help="Worker name; must be unique.")]


class Role(StrEnum):
    ALL = "all"
    IO = "io"
    MODEL = "model"


def run_service(
    host: HostOption = None,
    port: PortOption = None,
    model: ModelOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Run the whole service: the API, an I/O worker, model workers and beat."""
    settings = configure_process(host=host, port=port, model=model, device=device, threads=threads)
    from captiond import processes

    processes.run_service(settings)


def run_api(host: HostOption = None, port: PortOption = None) -> None:
    """Run the HTTP API."""
    settings = configure_process(host=host, port=port)
    from captiond import processes

    processes.run_api(settings)


def run_workers(
    role: Annotated[
        Role, typer.Option(help="io fetches and delivers; model captions; all runs one of each.")
    ] = Role.ALL,
    model: ModelOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    name: NameOption = None,
    supervised: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run Celery workers, and restart them if they exit."""
    if supervised:
        parent_watchdog.start_watchdog()
    settings = configure_process(model=model, device=device, threads=threads)
    from captiond import processes

    if supervised:
        raise typer.Exit(processes.run_supervised_worker(settings, name, role=role))
    roles = processes.WORKER_ROLES if role is Role.ALL else [role]
    load_extra_models = role is not Role.IO and model is None
    processes.run_supervisor(settings, name, roles=roles, load_extra_models=load_extra_models)


def run_beat(name: NameOption = None) -> None:
    """Run the scheduler that starts scheduled jobs, and the sweep that recovers lost work."""
    from captiond import processes

    processes.run_beat(configure_process(), name)


def migrate_database(
    create_bucket: Annotated[
        bool, typer.Option("--create-bucket", help="Also create the S3 bucket if it is missing.")
    ] = False,
) -> None:
    """Create or upgrade the database schema."""
    with open_backends(configure_process(), upgrade=True) as backends:
        if create_bucket:
            backends.storage.create_bucket()
            print_stderr("The bucket exists.")
        print_stderr("The database is up to date.")
