"""A job's row lock, counters and transitions.

A transaction that changes items first locks their jobs in id order, then adjusts the counters by
the rows that actually changed. This keeps the counters equal to the rows and prevents deadlocks.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
import structlog

from captiond_core import broker, storage_gc
from captiond_core.db import batch as db_batch
from captiond_core.db.connection import Transaction
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import items, jobs
from captiond_core.jobs import host_backoff
from captiond_core.jobs.events import emit_job_events
from captiond_core.results import cache, corrections, index, source_files
from captiond_core.schemas.jobs import CorrectionReport, JobStatus, Phase
from captiond_core.telemetry import metrics

log = structlog.get_logger()

_MOVING_AVERAGE_ITEMS = 48


class FinalizedItem(NamedTuple):
    position: int
    model: str
    error_code: str | None


def lock_jobs(tx: Transaction, job_ids: Iterable[str]) -> dict[str, JobRecord]:
    """Lock the jobs and return them by id. Deleted jobs are omitted."""
    query = sa.select(jobs).where(jobs.c.id.in_(set(job_ids))).order_by(jobs.c.id)
    return {job.id: job for job in map(JobRecord.from_row, tx.fetch_all(query.with_for_update()))}


def lock_job(tx: Transaction, job_id: str) -> JobRecord | None:
    return lock_jobs(tx, [job_id]).get(job_id)


def update_job(tx: Transaction, job_id: str, **values: Any) -> None:
    tx.execute(sa.update(jobs).where(jobs.c.id == job_id).values(values))


def record_finalized_items(
    tx: Transaction, job: JobRecord, finalized_items: Sequence[FinalizedItem]
) -> None:
    """Update the locked job's counters and results, and emit its events.

    If no item remains pending, complete the job, or move a bulk job to its writing phase.
    """
    item_count = len(finalized_items)
    failed_count = sum(item.error_code is not None for item in finalized_items)
    update_job(
        tx,
        job.id,
        pending=job.pending - item_count,
        succeeded=job.succeeded + item_count - failed_count,
        failed=job.failed + failed_count,
        # Pauses, and items rejected at submission, must not affect `seconds_per_item`.
        progressed_at=tx.now if job.started_at and not job.paused_by else None,
        seconds_per_item=_estimate_seconds_per_item(tx, job, item_count),
    )
    for item in finalized_items:
        metrics.ITEMS.add(
            tx.metric_deltas, item.model, "failed" if item.error_code else "succeeded"
        )
        if item.error_code:
            metrics.ITEM_ERRORS.add(tx.metric_deltas, item.error_code)

    positions = [item.position for item in finalized_items]
    if job.bulk:
        cache.lock_owners(tx, {job.owner_id}, shared=True)  # lock order: owner, then files
    if failed_count < item_count:
        _attach_corrections(tx, job, positions)
    if job.bulk:
        source_files.copy_item_results(tx, job, positions)
    index.add_results(tx, job, positions)
    index.increment_item_counts(tx, job, (item.error_code for item in finalized_items))

    if job.pending == item_count:
        if job.bulk is None:
            finish_job(tx, job, JobStatus.COMPLETED, finalized_positions=positions)
            return
        if job.bulk.phase == Phase.CAPTIONING:
            enter_phase(tx, job.id, Phase.WRITING)
    emit_job_events(tx, job, finalized_positions=positions, final_status=None)


def _estimate_seconds_per_item(tx: Transaction, job: JobRecord, item_count: int) -> float | None:
    """Return the moving average, updated with `item_count` items that finished now."""
    if job.progressed_at is None:
        return job.seconds_per_item
    sample_s = (tx.now - job.progressed_at).total_seconds() / item_count
    if job.seconds_per_item is None:
        return sample_s
    weight = item_count / (item_count + min(job.total - job.pending, _MOVING_AVERAGE_ITEMS))
    return job.seconds_per_item + weight * (sample_s - job.seconds_per_item)


def _attach_corrections(tx: Transaction, job: JobRecord, positions: Sequence[int]) -> None:
    """Set `correction_id` on newly captioned items, and report the outdated corrections."""
    correction_ids, outdated_corrections = corrections.match_corrections(tx, job, positions)
    changes = {
        item_id: {"correction_id": correction_id}
        for item_id, correction_id in correction_ids.items()
    }
    db_batch.update_rows(tx, items, changes)
    if not outdated_corrections:
        return
    job_report = tx.fetch_scalar(sa.select(jobs.c.report).where(jobs.c.id == job.id))
    report = CorrectionReport.model_validate(job_report.get("corrections", {}))
    report.outdated += len(outdated_corrections)
    for source, text in outdated_corrections:
        report.add_warning(
            source, f'The image changed, so its correction is kept but not used: "{text}"'
        )
    update_job(tx, job.id, report=job_report | {"corrections": report.model_dump()})


def enter_phase(tx: Transaction, job_id: str, phase: Phase, **values: Any) -> None:
    """Move a locked bulk job to `phase`, schedule its next step and revoke any step lease."""
    update_job(
        tx,
        job_id,
        phase=phase,
        step_token=None,
        step_crash_count=0,
        step_due_at=None if phase is Phase.LISTING else tx.now,
        **values,
    )
    tx.pending_notifications.add(broker.BULK)


def finish_job(
    tx: Transaction, job: JobRecord, status: JobStatus, *, finalized_positions: Sequence[int] = ()
) -> None:
    """Set a locked job's final status and emit its events."""
    update_job(
        tx,
        job.id,
        status=status,
        finished_at=tx.now,
        phase=Phase.DONE if job.bulk else None,
        paused_by=None,
        window_transition_at=None,
        step_due_at=None,
        step_token=None,
    )
    discard_listing(tx, job)
    host_backoff.delete_job_backoffs(tx, job.id)
    tx.finished_job_ids.add(job.id)
    metrics.JOBS.add(tx.metric_deltas, status)
    log.info("Job finished", job_id=job.id, status=str(status))
    emit_job_events(tx, job, finalized_positions=finalized_positions, final_status=status)


def discard_listing(tx: Transaction, job: JobRecord) -> None:
    if job.bulk and job.bulk.listing_key:
        storage_gc.schedule_deletion(tx, [job.bulk.listing_key])


def notify_item_queue(tx: Transaction, *, host: str | None, model: str) -> None:
    """Notify the fetch queue if `host` is set, otherwise the caption queue of `model`."""
    tx.pending_notifications.add(broker.get_caption_queue(model) if host is None else broker.FETCH)
