"""The steps of a bulk job: scan, write sidecars during captioning, and write the final outputs."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile

import structlog

from captiond_core.accounts.keys import Caller
from captiond_core.backends import TRANSIENT_ERRORS, Backends
from captiond_core.bulk import client_uploads, sources
from captiond_core.bulk import queries as bulk_queries
from captiond_core.bulk.enqueue import enqueue_files
from captiond_core.bulk.output_digests import DatabaseDigestStore
from captiond_core.bulk.pixel_digests import backfill_pixel_digests
from captiond_core.bulk.renames import merge_renamed_source
from captiond_core.bulk.scan import SourceScanner
from captiond_core.bulk.step_lease import InterruptedStepError, Step
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.entries import Entry
from captiond_core.jobs import lifecycle
from captiond_core.jobs import queries as job_queries
from captiond_core.jobs import state as job_state
from captiond_core.outputs.factory import OutputWriters
from captiond_core.schemas.items import ItemStatus
from captiond_core.schemas.jobs import JobStatus, Phase, SidecarReport
from captiond_core.sources.base import open_source
from captiond_core.threads import renew_lease_in_background

log = structlog.get_logger()

MAX_STEP_CRASHES = 5
_PAGE_SIZE = 500
_MIN_SIDECAR_INTERVAL_S = 2
# Each sidecar pass lists directories again; this ratio limits the CPU time taken from inference.
_IDLE_TO_BUSY_RATIO = 30


def run_next_step(backends: Backends, is_stopping: Callable[[], bool]) -> None:
    step = Step.claim_next_step(backends, is_stopping)
    if step is None:
        return
    lease_s = backends.settings.lease_seconds
    due_in_s: float | None = 0
    try:
        with (
            renew_lease_in_background(step.renew_lease, lease_s=lease_s),
            suppress(InterruptedStepError),
        ):
            due_in_s = _run_step(step)
    except TRANSIENT_ERRORS:
        due_in_s = lease_s
        raise
    finally:
        step.release_lease(due_in_s=due_in_s)  # an expired lease increments `crash_count`


def _run_step(step: Step) -> float | None:
    """Return the seconds until the job's next step, or None to schedule none."""
    try:
        if step.lease.crash_count >= MAX_STEP_CRASHES:
            raise CaptiondError(
                ErrorCode.WORKER_CRASHED,
                f"An I/O worker died {MAX_STEP_CRASHES} times while {step.bulk.phase} "
                f"{step.spec.source}. It may have run out of memory.",
            )
        digest_store = DatabaseDigestStore(step.backends, step.job.owner_id)
        former_sources = step.bulk.report.get("former_sources", ())
        outputs = OutputWriters(step.spec, step.allowlist, digest_store, former_sources)
        if step.bulk.phase == Phase.CAPTIONING:
            return _write_new_sidecars(step, outputs)
        if step.bulk.phase == Phase.SCANNING:
            _scan_source(step, outputs)
        else:
            _write_outputs(step, outputs)
    except (InterruptedStepError, *TRANSIENT_ERRORS):
        raise
    except CaptiondError as error:
        _fail_job(step, error)
    except Exception:  # fail the job, or the step would be retried indefinitely
        log.exception("A bulk job's step crashed", job_id=step.job.id)
        _fail_job(step, CaptiondError(ErrorCode.INTERNAL_ERROR, "Internal error. See the log."))
    return None


def _scan_source(step: Step, outputs: OutputWriters) -> None:
    scanner = SourceScanner(step)
    scanner.compare_entries(outputs.check_entries(_open_entries(step)))
    if merge_renamed_source(step):
        return  # the job scans again, against the renamed source's files
    scanner.mark_missing_files()
    if step.spec.dry_run:
        _complete_job(step)
    else:
        backfill_pixel_digests(step)
        enqueue_files(step)


def _open_entries(step: Step) -> Iterator[Entry]:
    """Return the entries. Not a generator, so a missing source raises before output checks."""
    if step.bulk.listing_key:
        return client_uploads.read_listing(step.backends, step.bulk.listing_key)
    return open_source(step.spec, step.spec.source_type, step.allowlist).scan()


def _write_new_sidecars(step: Step, outputs: OutputWriters) -> float | None:
    """Write sidecars up to the first pending item. Return the seconds until the next pass."""
    writer = outputs.create_sidecar_writer()
    if writer is None:
        return None
    start_time = time.monotonic()
    cursor = step.bulk.sidecar_cursor
    caller = Caller(step.job.owner_id, admin=False)
    while True:
        with step.begin_read() as tx:
            page = job_queries.list_items(
                tx, caller, step.job.id, limit=_PAGE_SIZE, start_position=cursor
            )
        finalized_items = list(
            takewhile(lambda item: item.status != ItemStatus.PENDING, page.items)
        )
        if finalized_items:
            report = writer.write_items(finalized_items)
            cursor = finalized_items[-1].index + 1
            _save_sidecar_report(step, report.copy_write_counts(), sidecar_cursor=cursor)
        if len(finalized_items) < _PAGE_SIZE:
            elapsed_s = time.monotonic() - start_time
            return max(_MIN_SIDECAR_INTERVAL_S, _IDLE_TO_BUSY_RATIO * elapsed_s)


def _write_outputs(step: Step, outputs: OutputWriters) -> None:
    if step.job.total and not step.spec.sender:
        outputs.check_source_available(step.spec.source_type)
    if writer := outputs.create_sidecar_writer():
        report = writer.write_items(bulk_queries.iter_captions(step.begin_read, step.bulk))
        _save_sidecar_report(step, report)
    if outputs.manifest_writer is not None:
        outputs.manifest_writer.write(bulk_queries.iter_item_pages(step.begin_read, step.job))
    # Pruning is unsafe if `limit` may have skipped a renamed file, or after a source rename,
    # whose detection can be a false positive.
    if step.spec.prune and not (step.spec.limit or step.bulk.report.get("renamed_from")):
        sources.prune_missing_files(step)
    _complete_job(step)


def _save_sidecar_report(step: Step, report: SidecarReport, **job_values: int) -> None:
    # Bypass the lease check of `step.begin_write`: written sidecars must be reported in any case.
    with step.backends.begin_write() as tx:
        job = job_state.lock_job(tx, step.job.id)
        if job is None:
            return
        job_report = job.require_bulk().report
        previous_report = SidecarReport.model_validate(job_report.get("sidecars", {}))
        report.written += previous_report.written
        report.replaced += previous_report.replaced
        job_report = job_report | {"sidecars": report.model_dump()}
        job_state.update_job(tx, job.id, report=job_report, **job_values)


def _complete_job(step: Step) -> None:
    with step.begin_write() as (tx, job):
        job_state.finish_job(tx, job, JobStatus.COMPLETED)


def _fail_job(step: Step, error: CaptiondError) -> None:
    log.warning("A bulk job failed", job_id=step.job.id, code=str(error.code))
    with step.begin_write() as (tx, job):
        job_state.update_job(tx, job.id, error_code=error.code, error_message=error.message)
        lifecycle.abort_job(tx, job, JobStatus.COMPLETED)
