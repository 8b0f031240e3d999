"""`captiond schedule`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from captiond.commands.bulk_flags import SourceArgument, add_bulk_flags, build_request
from captiond.commands.flags import ModelOption
from captiond.commands.options import add_caption_flags
from captiond.console import escape_unprintable, format_local_time, print_stderr, print_table
from captiond.context import open_client

if TYPE_CHECKING:
    from captiond.client import Client
    from captiond_core.schemas.bulk import Schedule
    from captiond_core.schemas.options import Options

app = typer.Typer(help="Run bulk jobs on the server on a cron schedule.")

ScheduleId = Annotated[str, typer.Argument(metavar="SCHEDULE_ID")]


@app.callback(invoke_without_command=True)
def _run_default_command(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_schedules()


@app.command(name="add")
@add_caption_flags
@add_bulk_flags
def add_schedule(
    source: SourceArgument,
    cron: Annotated[str, typer.Option(help='Five fields, such as "0 2 * * *" for 02:00 daily.')],
    model: ModelOption = None,
    *,
    bulk_flags: dict[str, Any],
    options: "Options",
) -> None:
    """Add a schedule and print its id. Paths are on the server, under CAPTIOND_FOLDER_ROOTS."""
    from captiond_core.schemas.bulk import ScheduleRequest

    flags = bulk_flags | {"source": source, "cron": cron, "model": model}
    request = build_request(ScheduleRequest, flags, options)
    with open_client(allow_embedded=True) as client:
        schedule = client.schedules.add(**request.model_dump(mode="json", exclude_unset=True))
    print(schedule.id)
    print_stderr(
        f"The first run is at {_format_next_run(schedule)}, if `captiond serve` is running."
    )


@app.command(name="list")
def list_schedules() -> None:
    """List schedules, with the result of each one's last run."""
    with open_client(allow_embedded=True) as client:
        rows = [
            [
                schedule.id,
                schedule.cron,
                _format_next_run(schedule),
                _format_last_run(client, schedule),
                escape_unprintable(schedule.source),
            ]
            for schedule in client.schedules.list()
        ]
    print_table(["ID", "CRON", "NEXT RUN", "LAST RUN", "SOURCE"], rows)


@app.command(name="show")
def show_schedule(schedule_id: ScheduleId) -> None:
    """Print a schedule as JSON."""
    with open_client(allow_embedded=True) as client:
        print(client.schedules.get(schedule_id).model_dump_json(indent=2))


@app.command(name="pause")
def pause_schedule(schedule_id: ScheduleId) -> None:
    """Pause a schedule. A run in progress continues."""
    with open_client(allow_embedded=True) as client:
        client.schedules.pause(schedule_id)
    print_stderr("Paused.")


@app.command(name="resume")
def resume_schedule(schedule_id: ScheduleId) -> None:
    """Resume a schedule from its next occurrence."""
    with open_client(allow_embedded=True) as client:
        schedule = client.schedules.resume(schedule_id)
    print_stderr(f"The next run is at {_format_next_run(schedule)}.")


@app.command(name="run")
def run_schedule(schedule_id: ScheduleId) -> None:
    """Run a schedule now, and print the job id."""
    with open_client() as client:
        print(client.schedules.run(schedule_id).id)


@app.command(name="remove")
def remove_schedule(schedule_id: ScheduleId) -> None:
    """Remove a schedule. Its jobs and captions are kept."""
    with open_client(allow_embedded=True) as client:
        client.schedules.remove(schedule_id)
    print_stderr("Removed.")


def _format_next_run(schedule: "Schedule") -> str:
    from captiond_core.cron import parse_timezone

    if schedule.next_run_at is None:
        return "paused"
    next_run_at = schedule.next_run_at.astimezone(parse_timezone(schedule.timezone))
    return f"{next_run_at:%Y-%m-%d %H:%M} {schedule.timezone}"


def _format_last_run(client: "Client", schedule: "Schedule") -> str:
    from captiond.client import ApiError

    if schedule.last_error or not (schedule.last_job_id and schedule.last_run_at):
        return schedule.last_error or ("skipped" if schedule.last_skipped_at else "never")
    try:
        job = client.job(schedule.last_job_id)
    except ApiError:  # the job was deleted
        return format_local_time(schedule.last_run_at)
    failure_suffix = f", {job.counts.failed} failed" if job.counts.failed else ""
    outcome = job.error.code if job.error else f"{job.status}{failure_suffix}"
    return f"{format_local_time(schedule.last_run_at)} ({outcome})"
