"""Cancelling, retrying, pausing, resuming and deleting jobs."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import sqlalchemy as sa

from captiond_core import broker, storage_gc
from captiond_core.accounts.keys import Caller
from captiond_core.backends import TRANSIENT_ERRORS, Backends
from captiond_core.cron import TimeWindow
from captiond_core.db.connection import Transaction
from captiond_core.db.records import BulkRecord, JobRecord
from captiond_core.db.tables import ItemState, items, jobs
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.jobs import queries as job_queries
from captiond_core.jobs import quota
from captiond_core.jobs import state as job_state
from captiond_core.results import cache, corrections, index
from captiond_core.schemas.items import Timings
from captiond_core.schemas.jobs import Job, JobStatus, Phase
from captiond_core.settings import Settings
from captiond_core.webhooks import deliveries

_HAS_HOST = items.c.host.is_not(None)
_IS_PENDING = items.c.state.in_(job_queries.PENDING_STATES)


def cancel_job(tx: Transaction, caller: Caller, job_id: str) -> Job:
    """Cancel the job's pending items and keep its results. A finished job is not changed."""
    job = job_queries.get_job_record(tx, caller, job_id, lock=True)
    if job.finished_at is None:
        abort_job(tx, job, JobStatus.CANCELLED)
    return job_queries.get_job(tx, caller, job_id)


def abort_job(tx: Transaction, job: JobRecord, status: JobStatus) -> None:
    """Cancel a locked job's pending items and finish it with `status`."""
    _discard_objects(tx, job.id, _IS_PENDING, _HAS_HOST)
    cancelled_count = tx.execute(
        sa.update(items)
        .where(items.c.job_id == job.id, _IS_PENDING)
        .values(
            state=ItemState.CANCELLED,
            lease=None,
            object_key=sa.case((_HAS_HOST, None), else_=items.c.object_key),
        )
    ).rowcount
    job_state.update_job(
        tx, job.id, pending=job.pending - cancelled_count, cancelled=job.cancelled + cancelled_count
    )
    job_state.finish_job(tx, job, status)


def retry_job(tx: Transaction, caller: Caller, job_id: str, settings: Settings) -> Job:
    """Requeue the failed items, except those rejected at submission, whose input was not stored."""
    job = job_queries.get_job_record(tx, caller, job_id)
    if job.bulk:
        _check_bulk_retry(tx, caller, job, job.bulk)
    job = job_queries.get_job_record(tx, caller, job_id, lock=True)
    requeued_rows = tx.fetch_all(
        sa.update(items)
        .where(
            items.c.job_id == job_id,
            items.c.state == ItemState.FAILED,
            _HAS_HOST | items.c.object_key.is_not(None),
        )
        .values(
            state=sa.case((_HAS_HOST, ItemState.WAITING.value), else_=ItemState.READY.value),
            queued_at=tx.now,
            fetch_attempts=0,
            read_failure_count=0,
            crash_count=0,
            crash_reset_count=0,
            retry_at=None,
            final_url=None,
            error_code=None,
            error_message=None,
            **{f"{stage}_ms": None for stage in Timings.model_fields},
        )
        .returning(items.c.host, items.c.model)
    )
    if requeued_rows:
        _reopen_job(tx, job, requeued_count=len(requeued_rows))
        if not job.quota_exempt:
            quota.lock_and_check_quota(tx, settings, job.owner_id, added_count=len(requeued_rows))
    for host, model in set(requeued_rows):
        job_state.notify_item_queue(tx, host=host, model=model)
    return job_queries.get_job(tx, caller, job_id)


def _check_bulk_retry(tx: Transaction, caller: Caller, job: JobRecord, bulk: BulkRecord) -> None:
    """Lock the job's source. Raise if `caller` may not read it, or if it has had a later job."""
    if not (caller.admin or bulk.client_hostname):
        raise CaptiondError(
            ErrorCode.FORBIDDEN, "Only an admin key may retry a job that reads the server's files."
        )
    lock_source(tx, bulk.source_id)
    query = sa.select(jobs).where(jobs.c.source_id == bulk.source_id, jobs.c.id > job.id)
    if job.finished_at and _find_non_dry_run_job(tx, query):
        raise CaptiondError(
            ErrorCode.SOURCE_BUSY,
            "This job's source has a later job. Start a new run to retry its failures.",
        )


def _reopen_job(tx: Transaction, job: JobRecord, *, requeued_count: int) -> None:
    index.delete_pending_item_results(tx, job.id)
    job_state.update_job(
        tx,
        job.id,
        status=JobStatus.PAUSED if job.paused_by else JobStatus.RUNNING,
        pending=job.pending + requeued_count,
        failed=job.failed - requeued_count,
        finished_at=None,
        progressed_at=None,
        queued_at=job.queued_at if job.pending else tx.now,
    )
    if job.bulk is None:
        return
    if job.bulk.phase == Phase.WRITING:
        job_state.enter_phase(tx, job.id, Phase.CAPTIONING)
    elif job.bulk.phase == Phase.DONE:
        # Clear the destructive flags, so that the retry keeps edits made since the first run.
        spec_json = job.bulk.spec_json | {"overwrite": False, "delete_corrections": False}
        job_state.enter_phase(tx, job.id, Phase.CAPTIONING, spec=spec_json, error_code=None)


def pause_job(tx: Transaction, caller: Caller, job_id: str) -> Job:
    """Stop new claims for the job. Batches in progress complete."""
    _set_pause_state(tx, job_queries.get_job_record(tx, caller, job_id, lock=True), "user")
    return job_queries.get_job(tx, caller, job_id)


def resume_job(tx: Transaction, caller: Caller, job_id: str) -> Job:
    """Undo a pause. A job paused only by its time window runs until the window next closes."""
    job = job_queries.get_job_record(tx, caller, job_id, lock=True)
    is_paused_by_window = job.paused_by == "user" and _is_outside_window(tx, job)
    _set_pause_state(tx, job, "window" if is_paused_by_window else None)
    return job_queries.get_job(tx, caller, job_id)


def list_window_transition_job_ids(tx: Transaction) -> Sequence[str]:
    """Return the ids of the jobs whose time window has opened or closed since it was applied."""
    query = sa.select(jobs.c.id).where(
        jobs.c.finished_at.is_(None), jobs.c.window_transition_at <= tx.now
    )
    return tx.execute(query).scalars().all()


def apply_time_window(tx: Transaction, job_id: str) -> None:
    """Pause or resume the job according to its time window, and store the next transition."""
    job = job_state.lock_job(tx, job_id)
    if job is None:
        return
    window = _get_window(job)
    transition_at = window.get_next_transition(tx.now) if window else None
    job_state.update_job(tx, job.id, window_transition_at=transition_at)
    if job.paused_by != "user":
        _set_pause_state(tx, job, "window" if _is_outside_window(tx, job) else None)


def _get_window(job: JobRecord) -> TimeWindow | None:
    if job.bulk is None or job.bulk.is_dry_run or job.finished_at:
        return None
    spec = job.bulk.spec
    return TimeWindow.parse(spec.window, spec.timezone) if spec.window else None


def _is_outside_window(tx: Transaction, job: JobRecord) -> bool:
    window = _get_window(job)
    return window is not None and not window.is_open(tx.now)


def _set_pause_state(tx: Transaction, job: JobRecord, paused_by: str | None) -> None:
    if job.finished_at is not None or job.paused_by == paused_by:
        return
    active_status = JobStatus.RUNNING if job.started_at else JobStatus.QUEUED
    status = JobStatus.PAUSED if paused_by else active_status
    job_state.update_job(tx, job.id, status=status, paused_by=paused_by, progressed_at=None)
    if not paused_by:
        job_state.update_job(tx, job.id, queued_at=tx.now)  # exclude the pause from the queue age
        tx.pending_notifications |= {broker.FETCH, *map(broker.get_caption_queue, job.models)}


def delete_job(
    tx: Transaction, caller: Caller, job_id: str, *, delete_corrections: bool = False
) -> None:
    """Delete the job, its uploads, and the results that no other job or file refers to."""
    job = job_queries.get_job_record(tx, caller, job_id, lock=True)
    deliveries.lock_job_deliveries(tx, job.id)
    cache.lock_owners(tx, {job.owner_id}, shared=False)
    correction_ids = corrections.find_job_corrections(tx, job.id)
    if not delete_corrections:
        corrections.check_no_corrections(correction_ids, resource_name="job")
    _delete_locked_job(tx, job)
    corrections.delete_unreferenced_corrections(tx, correction_ids)


def delete_job_and_objects(
    backends: Backends, caller: Caller, job_id: str, *, delete_corrections: bool = False
) -> None:
    """Call `delete_job`, then delete one batch of objects. A worker deletes any remainder."""
    with backends.begin_write() as tx:
        delete_job(tx, caller, job_id, delete_corrections=delete_corrections)
    with suppress(*TRANSIENT_ERRORS):
        storage_gc.delete_pending_batch(backends)


def delete_expired_job(tx: Transaction, *, retention: timedelta) -> str | None:
    """Delete the oldest job that finished more than `retention` ago, and return its id.

    A job is kept while it has a pending webhook delivery, or a reviewed result that has no file.
    """
    row = tx.fetch_one(
        sa.select(jobs)
        .where(
            jobs.c.finished_at < tx.now - retention,
            ~deliveries.JOB_HAS_PENDING_DELIVERY,
            jobs.c.id.not_in(index.REVIEWED_JOB_IDS),
        )
        .order_by(jobs.c.finished_at)
        .limit(1)
        .with_for_update(skip_locked=True)
    )
    if row is None:
        return None
    job = JobRecord.from_row(row)
    _delete_locked_job(tx, job)
    return job.id


def delete_latest_source_job(tx: Transaction, source_id: str) -> bool:
    """Delete the newest job of a locked source. Return False if it has none."""
    query = sa.select(jobs).filter_by(source_id=source_id).order_by(jobs.c.id.desc())
    row = tx.fetch_one(query.limit(1).with_for_update())
    if row is not None:
        _delete_locked_job(tx, JobRecord.from_row(row))
    return row is not None


def _delete_locked_job(tx: Transaction, job: JobRecord) -> None:
    """Delete `job` and its unreferenced captions, but not its corrections."""
    _discard_objects(tx, job.id)
    job_state.discard_listing(tx, job)
    query = sa.select(items.c.caption_id, items.c.previous_caption_id).filter_by(job_id=job.id)
    caption_ids = {caption_id for row in tx.execute(query) for caption_id in row} - {None}
    deliveries.lock_job_deliveries(tx, job.id)
    cache.lock_owners(tx, {job.owner_id}, shared=False)
    index.delete_job_results(tx, job.id)
    tx.execute(sa.delete(jobs).where(jobs.c.id == job.id))
    cache.delete_unreferenced_captions(tx, job.owner_id, caption_ids)


def _discard_objects(tx: Transaction, job_id: str, *item_filters: sa.ColumnElement[bool]) -> None:
    query = sa.select(items.c.object_key).where(
        items.c.job_id == job_id, *item_filters, items.c.object_key.is_not(None)
    )
    storage_gc.schedule_deletion(tx, tx.execute(query.distinct()).scalars())


def lock_source(tx: Transaction, source_id: str) -> JobRecord | None:
    """Lock the source and its unfinished jobs. Return the one that is not a dry run, if any."""
    tx.acquire_advisory_lock(f"source {source_id}")
    query = sa.select(jobs).where(jobs.c.source_id == source_id, jobs.c.finished_at.is_(None))
    return _find_non_dry_run_job(tx, query.order_by(jobs.c.id).with_for_update())


def _find_non_dry_run_job(tx: Transaction, query: sa.Executable) -> JobRecord | None:
    bulk_jobs = map(JobRecord.from_row, tx.fetch_all(query))
    return next((job for job in bulk_jobs if not job.require_bulk().is_dry_run), None)
