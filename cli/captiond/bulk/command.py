"""Runs `captiond bulk` against a running server or an embedded service, and reports the result."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from captiond.bulk.run import BulkRun, get_allowed_roots
from captiond.bulk.summary import summarize_dry_run, summarize_run
from captiond.client import Client
from captiond.console import print_stderr
from captiond.context import configure_process, exit_on_api_error, find_server_client, open_backends
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.schemas.bulk import SourceRequest
from captiond_core.schemas.items import ExportFormat
from captiond_core.schemas.jobs import Job
from captiond_core.settings import Settings

if TYPE_CHECKING:
    from captiond.bulk.embedded_workers import EmbeddedWorkers

_RETRY_TIMEOUT_S = 600  # covers a server restart during a run


def run_bulk_job(
    request: SourceRequest,
    *,
    stdout_format: ExportFormat | None,
    upload: bool,
    detach: bool,
    device: str | None,
    thread_count: int | None,
) -> bool:
    """Return whether the run had no failure. Print the export in `stdout_format`, if set."""
    started_at = time.perf_counter()
    signal.signal(signal.SIGHUP, _handle_sighup)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        exit_on_api_error(),
        _open_service(request, device, thread_count, detach=detach) as (client, workers, settings),
    ):
        is_detached = detach and not request.dry_run
        bulk_run = BulkRun(client, workers, settings, request, upload=upload, detach=is_detached)
        has_output = stdout_format or request.manifest or request.sidecars
        job = _submit_and_follow_job(bulk_run, client, workers, print_captions=not has_output)
        if is_detached and job.error is None:
            print(job.id)
            return True
        if request.dry_run:
            _report_dry_run(client, workers, job, request)
            return True
        if job.error is None and job.status == "completed":
            bulk_run.write_outputs(job)
            if stdout_format:
                sys.stdout.buffer.writelines(client.export(job.id, stdout_format))
        if workers is not None:
            workers.deliver_webhooks()
    return _report_run(bulk_run, job, elapsed_s=time.perf_counter() - started_at)


@contextmanager
def _open_service(
    request: SourceRequest, device: str | None, thread_count: int | None, *, detach: bool
) -> Iterator[tuple[Client, "EmbeddedWorkers | None", Settings]]:
    """Connect to the running server, or start an embedded service if there is none."""
    settings = configure_process()
    if client := find_server_client(settings, retry_for_s=_RETRY_TIMEOUT_S):
        if device is not None:
            message = "A server is running, and its workers select the device. Set it there."
            raise CaptiondError(ErrorCode.INVALID_REQUEST, message, field="--device")
        if thread_count is not None:
            print_stderr("--threads has no effect, because the server's workers run the model.")
        with client:
            yield client, None, settings
        return
    if detach:
        raise CaptiondError(ErrorCode.INVALID_REQUEST, "No server is running.", field="--detach")
    from captiond.bulk.embedded_workers import EmbeddedWorkers
    from captiond.embedded_api import open_embedded_client
    from captiond_core import model_registry
    from captiond_core.inference.devices import selection

    log_level = None if "log_level" in settings.model_fields_set else "critical"
    settings = configure_process(
        model=request.options.model, device=device, threads=thread_count, log_level=log_level
    )
    if settings.device != "auto":
        selection.list_devices(settings.device)  # reject an unavailable device before the scan
    allowed_roots = get_allowed_roots(request, settings)
    service_settings = settings.model_copy(update={"folder_roots": allowed_roots})
    with (
        open_backends(service_settings, upgrade=True) as backends,
        open_embedded_client(backends) as client,
        EmbeddedWorkers(backends) as workers,
    ):
        # Only a worker can detect that a local or registered model's weights have changed.
        registered_source = model_registry.open_registered_models(settings).get(settings.model)
        if registered_source or model_registry.find_model_directory(settings.model):
            workers.warm_up_model()
        yield client, workers, settings


def _submit_and_follow_job(
    bulk_run: BulkRun, client: Client, workers: "EmbeddedWorkers | None", *, print_captions: bool
) -> Job:
    job = bulk_run.submit_job()
    if job.counts.total:
        print_stderr(f"Resuming {job.id}.")
    if job.status == "paused":
        print_stderr(f"{job.waiting_reason} `captiond jobs resume {job.id}` runs it now.")
    try:
        return bulk_run.follow_job(job, print_captions=print_captions)
    except KeyboardInterrupt:
        state_text = (
            "is saved" if workers else f"continues; `captiond jobs cancel {job.id}` stops it"
        )
        print_stderr(f"The job {state_text}. Run the same command to rejoin it.")
        raise
    except CaptiondError as error:
        if error.code in {ErrorCode.MODEL_UNAVAILABLE, ErrorCode.UNSUPPORTED_OPTION}:
            client.cancel(job.id)  # otherwise a misspelled model name would block the next run
        raise


def _report_dry_run(
    client: Client, workers: "EmbeddedWorkers | None", job: Job, request: SourceRequest
) -> None:
    if workers is not None and job.bulk is not None and job.bulk.estimated_seconds is None:
        print_stderr("Loading the model to measure its throughput.")
        workers.warm_up_model()
        job = client.job(job.id)
    client.delete(job.id)
    if job.error is not None:
        raise CaptiondError(ErrorCode(job.error.code), job.error.message)
    if job.bulk is not None:
        print(*summarize_dry_run(job, job.bulk, request), sep="\n")


def _report_run(bulk_run: BulkRun, job: Job, *, elapsed_s: float) -> bool:
    """Print the summary. Return whether every item, directory and sidecar succeeded."""
    if job.error is not None or job.bulk is None:
        sys.exit(f"Error: {job.error and job.error.message}")
    sidecar_report = bulk_run.sidecar_report or job.bulk.sidecars
    for line in summarize_run(
        job, job.bulk, sidecar_report, cached_count=bulk_run.cached_count, elapsed_s=elapsed_s
    ):
        print_stderr(line)
    if job.bulk.scan.unlisted_folders or (sidecar_report and sidecar_report.failed):
        return False
    return job.status == "completed" and job.counts.succeeded == job.counts.total


def _handle_sighup(*_: object) -> None:
    """Keep running after the terminal closes: redirect stdout and stderr unless they are files."""
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        if not Path(f"/dev/fd/{descriptor}").is_file():
            os.dup2(null_descriptor, descriptor)
