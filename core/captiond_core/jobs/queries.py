"""Reads of jobs and items for API responses. Only an admin can access another owner's jobs."""

from collections.abc import Collection, Iterator, Sequence
from datetime import timedelta

import sqlalchemy as sa

from captiond_core.accounts.keys import Caller
from captiond_core.db import event_times
from captiond_core.db.connection import Row, Transaction
from captiond_core.db.event_times import EventName
from captiond_core.db.lookup import get_row_or_raise
from captiond_core.db.pagination import TransactionFactory, iter_pages
from captiond_core.db.records import BulkRecord, JobRecord
from captiond_core.db.tables import (
    ItemState,
    build_item_exists_filter,
    captions,
    corrections,
    items,
    jobs,
    owners,
)
from captiond_core.jobs import host_backoff
from captiond_core.results.serializers import build_item, get_item_columns
from captiond_core.schemas.base import ErrorInfo
from captiond_core.schemas.items import Item, ItemPage, ItemStatus
from captiond_core.schemas.jobs import BulkProgress, ItemCounts, Job, JobPage, JobStatus, Phase
from captiond_core.workers.registry import WorkerRegistry, format_model_version

PENDING_STATES = (ItemState.WAITING, ItemState.READY)
_EXPORT_PAGE_SIZE = 1000
_STORAGE_FAILURE_WINDOW = timedelta(seconds=6)  # exceeds the storage failure event's interval

_JOBS = sa.select(jobs, owners.c.name).join(owners)
_JOBS_BY_ID = _JOBS.where(jobs.c.id.in_(sa.bindparam("job_ids")))
_ITEMS = sa.select(*items.c["job_id", "position", "state"], *get_item_columns()).select_from(
    items.outerjoin(captions).outerjoin(corrections, corrections.c.id == items.c.correction_id)
)


def get_job_record(
    tx: Transaction, caller: Caller, job_id: str, *, lock: bool = False
) -> JobRecord:
    """Return the job, or raise `not_found` if it does not exist or `caller` cannot access it."""
    return JobRecord.from_row(_get_job_row(tx, caller, job_id, lock=lock))


def has_job(tx: Transaction, job_id: str) -> bool:
    return tx.fetch_one(sa.select(jobs.c.id).where(jobs.c.id == job_id)) is not None


def get_job(tx: Transaction, caller: Caller, job_id: str) -> Job:
    return _build_jobs(tx, [_get_job_row(tx, caller, job_id)])[0]


def get_jobs(
    tx: Transaction, requests: Collection[tuple[Caller, str]]
) -> dict[tuple[Caller, str], Job]:
    """Return the job for each (caller, job id). Missing and inaccessible jobs are omitted."""
    rows = tx.fetch_all(_JOBS_BY_ID, job_ids=list({job_id for _, job_id in requests}))
    owner_ids = {row.id: row.owner_id for row in rows}
    jobs_by_id = {job.id: job for job in _build_jobs(tx, rows)}
    return {
        (caller, job_id): jobs_by_id[job_id]
        for caller, job_id in requests
        if job_id in jobs_by_id and caller.can_access(owner_ids[job_id])
    }


def list_jobs(
    tx: Transaction, caller: Caller, *, limit: int, before_id: str | None, status: JobStatus | None
) -> JobPage:
    """Return up to `limit` jobs, newest first, whose ids are less than the cursor `before_id`."""
    query = _JOBS.where(caller.build_owner_filter(jobs.c.owner_id))
    if before_id is not None:
        query = query.where(jobs.c.id < before_id)
    if status is not None:
        query = query.where(jobs.c.status == status)
    rows = tx.fetch_all(query.order_by(jobs.c.id.desc()).limit(limit + 1))
    next_cursor = rows[limit - 1].id if len(rows) > limit else None
    return JobPage(jobs=_build_jobs(tx, rows[:limit]), next_cursor=next_cursor)


def list_items(
    tx: Transaction,
    caller: Caller,
    job_id: str,
    *,
    limit: int,
    start_position: int = 0,
    status: ItemStatus | ItemState | None = None,
) -> ItemPage:
    _get_job_row(tx, caller, job_id)
    query = _ITEMS.where(items.c.job_id == job_id, items.c.position >= start_position)
    if status is not None:
        states = PENDING_STATES if status is ItemStatus.PENDING else (status,)
        query = query.where(items.c.state.in_(states))
    rows = tx.fetch_all(query.order_by(items.c.position).limit(limit + 1))
    next_cursor = str(rows[limit].position) if len(rows) > limit else None
    return ItemPage(items=[_to_item(row) for row in rows[:limit]], next_cursor=next_cursor)


def iter_item_pages(
    begin_transaction: TransactionFactory, caller: Caller, job_id: str
) -> Iterator[list[Item]]:
    """Yield all items of the job. Raise `not_found` if it is deleted in the meantime."""
    query = _ITEMS.where(items.c.job_id == job_id)
    for rows in iter_pages(
        begin_transaction, query, order_by=[items.c.position], page_size=_EXPORT_PAGE_SIZE
    ):
        yield [_to_item(row) for row in rows]
    with begin_transaction() as tx:  # raise if a job deletion truncated the export
        _get_job_row(tx, caller, job_id)


def get_items_by_position(
    tx: Transaction, job_id: str, positions: Sequence[int] | None
) -> list[Item]:
    """Return the job's items at `positions`, or all of them if `positions` is None."""
    query = _ITEMS.where(items.c.job_id == job_id)
    if positions is not None:
        query = query.where(items.c.position.in_(positions))
    return [_to_item(row) for row in tx.fetch_all(query.order_by(items.c.position))]


def get_model_version(tx: Transaction, job_id: str) -> str:
    """Return the model version that captioned the item of a one-item job."""
    query = sa.select(items.c.model, captions.c.revision).join(captions)
    return format_model_version(*tx.execute(query.where(items.c.job_id == job_id).limit(1)).one())


def _get_job_row(tx: Transaction, caller: Caller, job_id: str, *, lock: bool = False) -> Row:
    query = _JOBS.where(jobs.c.id == job_id, caller.build_owner_filter(jobs.c.owner_id))
    if lock:
        query = query.with_for_update(of=jobs)
    return get_row_or_raise(tx, query, job_id, id_prefix="job", resource_name="job")


def _to_item(row: Row) -> Item:
    job_id, position, state = row[:3]
    status = ItemStatus.PENDING if state in PENDING_STATES else state
    return build_item(row, item_id=f"{job_id}.{position}", index=position, status=status)


def _build_jobs(tx: Transaction, rows: Sequence[Row]) -> list[Job]:
    """Convert rows of `_JOBS`. Workers, outages and backoffs are queried at most once."""
    job_records = [JobRecord.from_row(row) for row in rows]
    workers = None
    if any(job.pending or job.bulk for job in job_records):
        workers = WorkerRegistry(tx)
        outage_message = _get_outage_message(tx)
        pending_job_ids = [job.id for job in job_records if job.pending]
        backoffs = host_backoff.get_blocking_backoffs(tx, pending_job_ids)

    responses = []
    for job, row in zip(job_records, rows, strict=True):
        waiting_reason = eta_seconds = progress = error = None
        if workers and job.finished_at is None:
            backoff = backoffs.get(job.id)
            waiting_reason = _get_waiting_reason(tx, job, workers, outage_message, backoff)
            if job.pending and not waiting_reason:
                eta_seconds = _estimate_remaining_s(job, workers)
        if workers and job.bulk:
            progress = _build_bulk_progress(job, job.bulk, workers)
        if job.error_code:
            error = ErrorInfo(code=job.error_code, message=job.error_message)
        responses.append(
            Job(
                id=job.id,
                status=job.status,
                counts=ItemCounts.model_validate(job, from_attributes=True),
                eta_seconds=eta_seconds,
                waiting_reason=waiting_reason,
                error=error,
                bulk=progress,
                owner=row[-1],
                options=job.options,
                metadata=job.metadata,
                created_at=job.created_at,
                started_at=job.started_at,
                finished_at=job.finished_at,
            )
        )
    return responses


def _build_bulk_progress(job: JobRecord, bulk: BulkRecord, workers: WorkerRegistry) -> BulkProgress:
    progress = BulkProgress(
        source=bulk.source,
        source_id=bulk.source_id,
        schedule_id=bulk.schedule_id,
        phase=bulk.phase,
        dry_run=bulk.is_dry_run,
        estimated_seconds=None,
        **bulk.report,
    )
    if bulk.is_dry_run and job.finished_at:
        image_count = min(progress.scan.due_count, bulk.spec.limit or progress.scan.due_count)
        seconds_per_image = workers.get_last_seconds_per_image(job.models[0]) if image_count else 0
        if seconds_per_image is not None:
            progress.estimated_seconds = round(image_count * seconds_per_image, 1)
    return progress


def _get_outage_message(tx: Transaction) -> str | None:
    event_ages = event_times.get_event_ages(tx)
    if event_ages.get(EventName.STORAGE_FAILED, timedelta.max) < _STORAGE_FAILURE_WINDOW:
        return "Storage is unavailable or full."
    if event_ages.get(EventName.SWEEP_FINISHED, timedelta.min) > event_times.MAX_SWEEP_AGE:
        return "The broker, beat or every I/O worker is down, so work may be delayed."
    return None


def _get_waiting_reason(
    tx: Transaction,
    job: JobRecord,
    workers: WorkerRegistry,
    outage_message: str | None,
    backoff: host_backoff.Backoff | None,
) -> str | None:
    bulk = job.bulk
    if bulk and job.paused_by == "window":
        opens_at = bulk.window_transition_at
        return f"The job is outside its window, which opens at {opens_at:%H:%M} UTC."
    if job.paused_by:
        return "The job is paused until it is resumed."
    if bulk and bulk.phase == Phase.LISTING:
        return _format_upload_waiting_reason(bulk)
    if not job.pending:
        has_running_step = bulk is not None and bulk.step_token is not None
        if has_running_step or workers.get_live_workers("io"):
            return outage_message
        return "No I/O worker is running."
    for model in job.models:
        if reason := workers.get_unavailable_reason(model):
            return reason
    if backoff:
        return f"{backoff.host} is busy. Fetching resumes at {backoff.expires_at:%H:%M:%S} UTC."
    if bulk and bulk.uploaded and not _has_item_in_state(tx, job.id, ItemState.READY):
        return _format_upload_waiting_reason(bulk)
    if not workers.get_live_workers("io") and _has_item_in_state(tx, job.id, ItemState.WAITING):
        return "No I/O worker is running, so nothing is being fetched."
    if outage_message:
        return outage_message
    if job.retry_at is not None and job.retry_at > tx.now:
        return f"An image could not be read, and will be retried at {job.retry_at:%H:%M:%S} UTC."
    return None


def _has_item_in_state(tx: Transaction, job_id: str, state: ItemState) -> bool:
    has_item = build_item_exists_filter(state, items.c.job_id == job_id)
    return bool(tx.fetch_scalar(sa.select(has_item)))


def _format_upload_waiting_reason(bulk: BulkRecord) -> str:
    return f"The job is waiting for `captiond bulk` on {bulk.client_hostname} to upload more data."


def _estimate_remaining_s(job: JobRecord, workers: WorkerRegistry) -> float | None:
    """Estimate from `job.seconds_per_item`, or from worker throughput if that is None."""
    if job.seconds_per_item is not None:
        return round(job.pending * job.seconds_per_item, 1)
    images_per_second = min(map(workers.get_images_per_second, job.models))
    return round(job.pending / images_per_second, 1) if images_per_second else None
