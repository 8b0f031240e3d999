"""The fetch stage: claiming batches of waiting items and recording the result of each fetch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from captiond_core import broker, storage_gc
from captiond_core.db import batch as db_batch
from captiond_core.db import tables
from captiond_core.db.connection import Transaction
from captiond_core.db.records import ItemRecord, JobRecord
from captiond_core.db.tables import (
    IS_ACTIVE,
    ItemState,
    build_item_exists_filter,
    build_state_filter,
    items,
    jobs,
)
from captiond_core.errors import MAX_FETCH_ATTEMPTS, CaptiondError, ErrorCode
from captiond_core.jobs import host_backoff, leases
from captiond_core.jobs import state as job_state
from captiond_core.jobs.finalize import ItemOutcome, finalize_items, update_and_release_items
from captiond_core.jobs.leases import Lease
from captiond_core.results import cache, source_files
from captiond_core.retry_policy import RetryPolicy
from captiond_core.settings import Settings
from captiond_core.storage import ByteRange
from captiond_core.workers import registry

BATCH_SIZE = 16  # items per lease; a fast model gets larger leases
_PREFETCH_S = 2
_MIN_PREFETCH_ITEMS = 128
_MAX_PREFETCH_ITEMS = 2048
_PREFETCH_LEASES = 8
_DEFAULT_LEASES_PER_HOST = 3
_SLOW_START_DIVISOR = 4  # divides a lease's connection count
_RETRY_POLICY = RetryPolicy(max_retry_after_s=900, jitter=0.25)

_IS_WAITING = build_state_filter(ItemState.WAITING)


@dataclass(frozen=True)
class FetchResult:
    """One fetch attempt: either `error`, or `sha256` and the location of the staged bytes."""

    item: ItemRecord
    fetch_ms: float
    sha256: str | None = None
    error: CaptiondError | None = None
    object_key: str | None = None
    span: ByteRange | None = None
    final_url: str | None = None  # set only after a redirect

    @property
    def is_host_busy(self) -> bool:
        return self.error is not None and self.error.code is ErrorCode.HOST_BUSY


class _CandidateJob(NamedTuple):
    id: str
    owner_id: int
    models: list[str]
    last_host: str


def get_max_leases_per_host(settings: Settings) -> int:
    """Return the lease limit across all workers. A lease covers one job's URLs on one host."""
    connection_count = settings.fetch_connections_per_host
    lease_count = max(_DEFAULT_LEASES_PER_HOST, math.ceil(connection_count / BATCH_SIZE))
    return min(connection_count, lease_count)


def get_connections_per_lease(settings: Settings, *, in_slow_start: bool = False) -> int:
    max_connections = settings.fetch_connections_per_host // get_max_leases_per_host(settings)
    return max(1, max_connections // _SLOW_START_DIVISOR) if in_slow_start else max_connections


def has_due_items(tx: Transaction) -> bool:
    return tx.fetch_one(_select_jobs_with_due_items(tx).limit(1)) is not None


def claim_batch(tx: Transaction, settings: Settings) -> Lease | None:
    """Lease items on one host from the least recently served job that has fetchable items."""
    tx.acquire_advisory_lock("fetch")  # concurrent claims could exceed the per-host lease limit
    saturated_hosts = _get_saturated_hosts(tx, get_max_leases_per_host(settings))
    candidates = _list_candidate_jobs(tx, saturated_hosts)
    if not candidates:
        return None
    workers = registry.WorkerRegistry(tx)
    for candidate in candidates:
        prefetch_limit = settings.fetch_ahead_items or _get_prefetch_limit(candidate, workers)
        batch_size = min(prefetch_limit, max(BATCH_SIZE, prefetch_limit // _PREFETCH_LEASES))
        models = _list_models_with_capacity(tx, candidate, prefetch_limit - batch_size)
        if not models:
            continue
        item_filters = [_IS_WAITING, leases.build_due_filter(tx), items.c.model.in_(models)]
        host = _find_next_host(tx, candidate, item_filters, saturated_hosts)
        if host is None:
            continue
        tx.pending_notifications.add(broker.FETCH)  # another thread may claim the next batch
        job = job_state.lock_job(tx, candidate.id)
        if job is None:
            return None
        in_slow_start = not _is_past_slow_start(tx, job.id, host, succeeded_count=job.succeeded)
        lease = Lease(
            tx.now,
            roots=job.bulk.allowed_roots if job.bulk else [],
            max_connections=get_connections_per_lease(settings, in_slow_start=in_slow_start),
            in_slow_start=in_slow_start,
        )
        item_limit = min(batch_size, BATCH_SIZE) if in_slow_start else batch_size
        leases.claim_items(tx, lease, job, items.c.host == host, *item_filters, limit=item_limit)
        job_state.update_job(tx, job.id, last_fetch_claim_at=tx.now, last_host=host)
        return leases.create_lease(tx, lease, settings, job_id=job.id, host=host)
    return None


def can_leave_slow_start(tx: Transaction, lease: Lease) -> bool:
    """Return whether a new lease for the same job and host would have the full connection limit."""
    item = lease.items[0]
    succeeded_count = tx.fetch_scalar(sa.select(jobs.c.succeeded).where(jobs.c.id == item.job_id))
    return _is_past_slow_start(
        tx, item.job_id, item.host or "", succeeded_count=succeeded_count or 0
    )


def record_results(tx: Transaction, lease: Lease, results: Sequence[FetchResult]) -> bool:
    """Mark each item ready, finalize it or schedule its retry.

    Return whether `lease` still holds items without a result.
    """
    locked_jobs, held_item_ids = leases.lock_held_items(tx, lease)
    held_results = [result for result in results if result.item.id in held_item_ids]
    caption_ids = _find_cached_captions(tx, held_results, locked_jobs)
    ready_changes = {}
    final_url_changes = {}
    outcomes = []
    for result in held_results:
        item = result.item
        error = result.error
        if error and item.fetch_attempts + 1 < MAX_FETCH_ATTEMPTS.get(error.code, 1):
            _schedule_fetch_retry(tx, item, error)
            continue
        if result.final_url:
            final_url_changes[item.id] = {"final_url": result.final_url}
        if error or item.id in caption_ids:
            outcomes.append(ItemOutcome(item, caption_ids.get(item.id), error, result.fetch_ms))
        else:
            object_start, object_stop = result.span or (None, None)
            ready_changes[item.id] = {
                "state": ItemState.READY,
                "object_key": result.object_key,
                "object_start": object_start,
                "object_stop": object_stop,
                "sha256": result.sha256,
                "fetch_ms": result.fetch_ms,
            }
            tx.pending_notifications.add(broker.get_caption_queue(item.model))
    unused_keys = (result.object_key for result in results if result.item.id not in ready_changes)
    storage_gc.schedule_deletion(tx, filter(None, unused_keys))
    db_batch.update_rows(tx, items, final_url_changes)
    update_and_release_items(tx, ready_changes)
    finalize_items(tx, lease, locked_jobs, outcomes)
    if held_results and (host := held_results[0].item.host):
        _update_host_backoff(tx, held_results[0].item.job_id, host, held_results)
    return len(held_item_ids) > len(held_results)


def finish_batch(tx: Transaction, lease: Lease, results: Sequence[FetchResult]) -> None:
    """Record the last results and release `lease`, so that its host can be claimed again."""
    record_results(tx, lease, results)
    leases.release_lease(tx, lease)
    tx.pending_notifications.add(broker.FETCH)


def _is_past_slow_start(tx: Transaction, job_id: str, host: str, *, succeeded_count: int) -> bool:
    return succeeded_count > 0 and host_backoff.is_host_healthy(tx, job_id, host)


def _select_jobs_with_due_items(tx: Transaction) -> sa.Select[*tuple[Any, ...]]:
    has_due_item = build_item_exists_filter(
        ItemState.WAITING, items.c.job_id == jobs.c.id, leases.build_due_filter(tx)
    )
    query = sa.select(*jobs.c[_CandidateJob._fields])
    return query.where(IS_ACTIVE, ~jobs.c.uploaded, has_due_item)


def _get_saturated_hosts(tx: Transaction, max_lease_count: int) -> set[str]:
    host_column = tables.leases.c.host
    query = (
        sa.select(host_column)
        .where(host_column.is_not(None), tables.leases.c.expires_at > tx.now)
        .group_by(host_column)
        .having(sa.func.count() >= max_lease_count)
    )
    return set(tx.execute(query).scalars())


def _list_candidate_jobs(tx: Transaction, saturated_hosts: set[str]) -> list[_CandidateJob]:
    """Return jobs in round-robin order, except those whose only host is unavailable.

    The query costs a few index seeks per job.
    """
    host_query = sa.select(items.c.host).where(items.c.job_id == jobs.c.id, _IS_WAITING).limit(1)
    first_host = host_query.order_by(items.c.host).scalar_subquery()
    last_host = host_query.order_by(items.c.host.desc()).scalar_subquery()
    backed_off_hosts = host_backoff.select_backed_off_hosts(tx, jobs.c.owner_id)
    is_available = first_host.not_in(saturated_hosts) & first_host.not_in(backed_off_hosts)
    query = _select_jobs_with_due_items(tx).where(is_available | (first_host != last_host))
    rows = tx.fetch_all(query.order_by(jobs.c.last_fetch_claim_at, jobs.c.id))
    return [_CandidateJob(*row) for row in rows]


def _get_prefetch_limit(job: _CandidateJob, workers: registry.WorkerRegistry) -> int:
    """Return the number of images that the workers caption in `_PREFETCH_S`, clamped.

    The job's `seconds_per_item` is not used, because it includes cache hits.
    """
    images_per_second = min(map(workers.get_images_per_second, job.models))
    return min(max(int(_PREFETCH_S * images_per_second), _MIN_PREFETCH_ITEMS), _MAX_PREFETCH_ITEMS)


def _list_models_with_capacity(
    tx: Transaction, job: _CandidateJob, max_prefetch_count: int
) -> list[str]:
    """Return the job's models that have at most `max_prefetch_count` items prefetched.

    The count is per model, so that a model without workers does not block the others.
    """
    in_flight_query = sa.select(sa.func.sum(tables.leases.c.size)).filter_by(job_id=job.id)
    capacity = max_prefetch_count - (tx.fetch_scalar(in_flight_query) or 0)
    # Exclude leased items, or `max_prefetch_count` would cap the number of workers per job.
    ready_query = sa.select(sa.func.count()).where(
        items.c.job_id == job.id, build_state_filter(ItemState.READY), items.c.lease.is_(None)
    )
    return [
        model
        for model in job.models
        if tx.fetch_scalar(ready_query.where(items.c.model == model)) <= capacity
    ]


def _find_next_host(
    tx: Transaction,
    job: _CandidateJob,
    item_filters: Sequence[sa.ColumnElement[bool]],
    saturated_hosts: set[str],
) -> str | None:
    """Return the first available host after `job.last_host` by name, wrapping around.

    Each unavailable host costs one index seek, regardless of its number of items.
    """
    backed_off_hosts = tx.execute(host_backoff.select_backed_off_hosts(tx, job.owner_id)).scalars()
    unavailable_hosts = saturated_hosts.union(backed_off_hosts)
    query = sa.select(items.c.host).where(items.c.job_id == job.id, *item_filters)
    query = query.order_by(items.c.host).limit(1)
    for host in (job.last_host, ""):
        while (host := tx.fetch_scalar(query.where(items.c.host > host))) is not None:
            if host not in unavailable_hosts:
                return str(host)
    return None


def _find_cached_captions(
    tx: Transaction, results: Sequence[FetchResult], locked_jobs: Mapping[str, JobRecord]
) -> dict[int, int]:
    """Return caption ids by item id, for bytes that a running model or a bulk job has captioned."""
    hashed_items = [
        (result.item, result.sha256)
        for result in results
        if result.sha256 and not result.item.forced
    ]
    if not hashed_items:
        return {}
    versions = registry.get_ready_versions(tx)
    item_keys = [
        (item.id, item.build_caption_key(revision=revision, engine_build=build, sha256=sha256))
        for model, revision, build in versions
        for item, sha256 in hashed_items
        if item.model == model
    ]
    ids_by_key = cache.upsert_and_lock_captions(tx, {key for _, key in item_keys}, new_results={})
    caption_ids = {item_id: ids_by_key[key] for item_id, key in item_keys if key in ids_by_key}

    job = locked_jobs[results[0].item.job_id]
    if job.bulk:
        policy = source_files.CacheReusePolicy.from_job(job, versions)
        digests = {item.id: (sha256, item.options_digest) for item, sha256 in hashed_items}
        reusable_captions = source_files.find_reusable_captions(tx, job.owner_id, digests, policy)
        for item_id, (caption_id, model) in reusable_captions.items():
            caption_ids[item_id] = caption_id
            if model != policy.model:  # the caption is from an earlier default model
                tx.execute(sa.update(items).where(items.c.id == item_id).values(model=model))
    return caption_ids


def _schedule_fetch_retry(tx: Transaction, item: ItemRecord, error: CaptiondError) -> None:
    attempt_count = item.fetch_attempts + 1
    retry_at = _get_retry_time(tx, error, attempt_count)
    update_and_release_items(tx, {item.id: {"fetch_attempts": attempt_count, "retry_at": retry_at}})
    job_state.update_job(tx, item.job_id, retry_at=retry_at)


def _get_retry_time(tx: Transaction, error: CaptiondError, retry_index: int) -> datetime:
    return tx.now + _RETRY_POLICY.get_delay(retry_index, retry_after_s=error.retry_after_s)


def _update_host_backoff(
    tx: Transaction, job_id: str, host: str, results: Sequence[FetchResult]
) -> None:
    job = job_state.lock_jobs(tx, [job_id])[job_id]  # reread, as finalization changed the row
    if job.finished_at is not None:
        return
    retryable_errors = [
        result.error
        for result in results
        if result.error and result.error.code in MAX_FETCH_ATTEMPTS
    ]
    if len(retryable_errors) < len(results):
        host_backoff.record_success(tx, job.id, host)
    if not retryable_errors:
        return
    busy_errors = [error for error in retryable_errors if error.code is ErrorCode.HOST_BUSY]
    backoff_until = max((_get_retry_time(tx, error, 0) for error in busy_errors), default=None)
    is_host_down = host_backoff.record_failures(
        tx, job, host, failure_count=len(retryable_errors), backoff_until=backoff_until
    )
    if is_host_down:
        _fail_host_items(tx, job, host, last_error=retryable_errors[-1])


def _fail_host_items(
    tx: Transaction, job: JobRecord, host: str, *, last_error: CaptiondError
) -> None:
    duration_minutes = host_backoff.MAX_FAILURE_DURATION // timedelta(minutes=1)
    message = f"Every request to {host} failed for {duration_minutes} minutes. {last_error.message}"
    rows = tx.fetch_all(
        sa.update(items)
        .where(items.c.job_id == job.id, items.c.host == host, _IS_WAITING)
        .values(
            state=ItemState.FAILED, lease=None, error_code=last_error.code, error_message=message
        )
        .returning(items.c.position, items.c.model, items.c.error_code)
    )
    if rows:
        job_state.record_finalized_items(tx, job, [job_state.FinalizedItem(*row) for row in rows])
