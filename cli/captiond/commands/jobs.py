"""`captiond jobs`, through the API at `CAPTIOND_URL` or the server on this machine."""

import sys
from functools import partial
from itertools import islice
from typing import Annotated, Literal

import typer

from captiond.commands.deletion import DeleteCorrectionsOption, run_deletion
from captiond.console import format_local_time, print_stderr, print_table
from captiond.context import open_client

app = typer.Typer(help="List, follow, export, pause, cancel, retry and delete jobs.")

JobId = Annotated[str, typer.Argument(metavar="JOB_ID")]


@app.callback(invoke_without_command=True)
def _run_default_command(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_jobs()


@app.command(name="list")
def list_jobs(
    status: Annotated[
        str | None, typer.Option(help="queued, running, paused, completed or cancelled.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1)] = 20,
) -> None:
    """List jobs, newest first."""
    with open_client(allow_embedded=True) as client:
        jobs = list(islice(client.jobs(status=status), limit))
    print_table(
        ["ID", "STATUS", "TOTAL", "PENDING", "SUCCEEDED", "FAILED", "CREATED", "OWNER"],
        (
            [
                job.id,
                job.error.code if job.error else job.status,
                job.counts.total,
                job.counts.pending,
                job.counts.succeeded,
                job.counts.failed,
                format_local_time(job.created_at),
                job.owner,
            ]
            for job in jobs
        ),
    )


@app.command(name="show")
def show_job(job_id: JobId) -> None:
    """Print a job as JSON."""
    with open_client(allow_embedded=True) as client:
        print(client.job(job_id).model_dump_json(indent=2))


@app.command(name="wait")
def wait_for_job(job_id: JobId) -> None:
    """Wait for a job to finish. Exits with 1 unless every item succeeded."""
    from captiond.progress import open_progress_bar

    with open_client(allow_embedded=True, retry_for_s=60) as client:
        job = client.job(job_id)
        with open_progress_bar() as update_progress:
            while not job.is_finished:
                update_progress(
                    job.counts.total - job.counts.pending,
                    job.counts.total,
                    job.waiting_reason or "",
                )
                job = client.job(job_id, wait_s=1)
    if job.error is not None:
        sys.exit(f"Error: {job.error.message}")
    counts = job.counts
    print_stderr(
        f"{counts.succeeded} succeeded, {counts.failed} failed, {counts.cancelled} cancelled."
    )
    raise typer.Exit(0 if counts.succeeded == counts.total else 1)


@app.command(name="export")
def export_job(
    job_id: JobId,
    export_format: Annotated[Literal["jsonl", "csv"], typer.Option("--format")] = "jsonl",
) -> None:
    """Print every item of a job; for a bulk job, every image in its source."""
    with open_client(allow_embedded=True) as client:
        sys.stdout.buffer.writelines(client.export(job_id, export_format))


@app.command(name="pause")
def pause_job(job_id: JobId) -> None:
    """Pause a job after its current batch."""
    with open_client(allow_embedded=True) as client:
        print_stderr(f"The job is {client.pause(job_id).status}.")


@app.command(name="resume")
def resume_job(job_id: JobId) -> None:
    """Resume a paused job."""
    with open_client(allow_embedded=True) as client:
        job = client.resume(job_id)
    print_stderr(f"The job is {job.status}. {job.waiting_reason or ''}".strip())


@app.command(name="cancel")
def cancel_job(job_id: JobId) -> None:
    """Cancel a job's pending items, and keep its finished ones."""
    with open_client(allow_embedded=True) as client:
        job = client.cancel(job_id)
    print_stderr(
        f"The job is {job.status}: {job.counts.cancelled} of {job.counts.total} items cancelled."
    )


@app.command(name="retry")
def retry_job(job_id: JobId) -> None:
    """Run a job's failed items again."""
    with open_client(allow_embedded=True) as client:
        job = client.retry(job_id)
    print_stderr(
        f"The job is {job.status}: {job.counts.pending} of {job.counts.total} items pending."
    )


@app.command(name="delete")
def delete_job(job_id: JobId, delete_corrections: DeleteCorrectionsOption = False) -> None:
    """Delete a job, its uploads, and the captions that no other job uses."""
    with open_client(allow_embedded=True) as client:
        run_deletion(partial(client.delete, job_id), delete_corrections=delete_corrections)
    print_stderr("Deleted.")
