"""The caption stage: claiming batches of ready items and recording their results."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from enum import Enum
from typing import NamedTuple

import sqlalchemy as sa

from captiond_core import broker, storage_gc
from captiond_core.db import tables
from captiond_core.db.connection import Transaction
from captiond_core.db.records import CaptionKey, ItemRecord
from captiond_core.db.tables import (
    IS_ACTIVE,
    ItemState,
    build_item_exists_filter,
    build_state_filter,
    items,
    jobs,
)
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.jobs import leases
from captiond_core.jobs import state as job_state
from captiond_core.jobs.finalize import ItemOutcome, finalize_items, update_and_release_items
from captiond_core.jobs.leases import Lease
from captiond_core.results import cache
from captiond_core.results.cache import NewResult
from captiond_core.retry_policy import RetryPolicy
from captiond_core.settings import Settings

# A longer batch costs slightly less per image, but delays the next job until it ends.
_BATCH_DURATION_S = 8.0
_INTERACTIVE_BATCH_DURATION_S = 0.5
_INTERACTIVE_WINDOW = timedelta(seconds=60)  # short-batch period after an interactive job
_TIME_SLICE_S = 0.25
_READ_RETRY_POLICY = RetryPolicy(max_delay_s=600)


class ReadFailure(Enum):
    """Why a reachable storage backend did not return an object. Values are retry limits."""

    MISSING = 7  # the object is missing or corrupt; the retries span two minutes
    UNREADABLE = 45  # the retries span six hours, because a part of the storage may be down


class _CandidateJob(NamedTuple):
    id: str
    interactive: bool
    pending: int


def has_ready_items(tx: Transaction, model: str) -> bool:
    return tx.fetch_one(_select_candidate_jobs(tx, model).limit(1)) is not None


def get_active_models(tx: Transaction) -> set[str]:
    """Return the models of all unfinished jobs that are not paused."""
    query = sa.select(sa.cast(jobs.c.models, sa.Text)).where(IS_ACTIVE).distinct()
    return {model for (models_json,) in tx.fetch_all(query) for model in json.loads(models_json)}


def has_queued_interactive_job(tx: Transaction) -> bool:
    query = sa.select(jobs.c.id).where(_build_interactive_filter(tx), jobs.c.started_at.is_(None))
    return tx.fetch_one(query.limit(1)) is not None


def claim_batch(
    tx: Transaction,
    settings: Settings,
    *,
    seconds_per_image: float,
    max_batch_size: int,
    only_interactive: bool = False,
) -> Lease | None:
    """Lease a batch from interactive jobs if there are any, otherwise from all jobs round-robin."""
    query = _select_candidate_jobs(tx, settings.model).order_by(
        jobs.c.interactive.desc(), jobs.c.last_caption_claim_at, jobs.c.id
    )
    candidates = [_CandidateJob(*row) for row in tx.fetch_all(query.limit(max_batch_size))]
    if not candidates or (only_interactive and not candidates[0].interactive):
        return None
    batch_size = max(1, min(max_batch_size, int(_get_batch_duration_s(tx) / seconds_per_image)))
    job_ids = _choose_batch_jobs(
        tx, candidates, batch_size=batch_size, duration_s=batch_size * seconds_per_image
    )
    locked_jobs = job_state.lock_jobs(tx, job_ids)
    batch_jobs = [job for job in map(locked_jobs.get, job_ids) if job and not job.paused_by]

    item_filters = [build_state_filter(ItemState.READY), *_build_due_filters(tx, settings.model)]
    head_query = sa.select(items.c.run_isolated).where(items.c.job_id == job_ids[0], *item_filters)
    run_isolated = bool(tx.fetch_scalar(head_query.order_by(items.c.position).limit(1)))
    item_filters.append(items.c.run_isolated == run_isolated)
    if run_isolated:
        batch_jobs = batch_jobs[:1]
        batch_size = 1

    lease = Lease(tx.now)
    # Claim in ascending order of `pending`, so that larger jobs get the unused `item_limit`.
    for index, job in enumerate(sorted(batch_jobs, key=lambda job: job.pending)):
        item_limit = math.ceil((batch_size - len(lease.items)) / (len(batch_jobs) - index))
        if leases.claim_items(tx, lease, job, *item_filters, limit=item_limit):
            job_state.update_job(tx, job.id, last_caption_claim_at=tx.now)
    tx.pending_notifications.add(broker.get_caption_queue(settings.model))  # wake another worker
    if any(item.staged_object_key for item in lease.items):
        tx.pending_notifications.add(broker.FETCH)  # the prefetch buffer has free capacity now
    return leases.create_lease(tx, lease, settings)


def record_results(
    tx: Transaction,
    lease: Lease,
    keys: Mapping[ItemRecord, CaptionKey],
    *,
    results: Mapping[CaptionKey, NewResult],
    errors: Mapping[CaptionKey, CaptiondError],
    read_failures: Mapping[ItemRecord, ReadFailure],
) -> None:
    """Finalize the items that `lease` still holds, or schedule their retry, and release it."""
    locked_jobs, held_item_ids = leases.lock_held_items(tx, lease)
    keys = {item: key for item, key in keys.items() if item.id in held_item_ids}
    caption_ids = cache.upsert_and_lock_captions(tx, set(keys.values()), new_results=results)
    unattributed_results = dict(results)  # only the first item per key gets the timings
    outcomes = []
    for item, key in keys.items():
        if key in caption_ids:
            result = unattributed_results.pop(key, None)
            outcomes.append(
                ItemOutcome(
                    item,
                    caption_ids[key],
                    decode_ms=result.decode_ms if result else None,
                    inference_ms=result.inference_ms if result else None,
                )
            )
        elif key in errors:
            outcomes.append(ItemOutcome(item, error=errors[key]))
        elif item in read_failures and item.read_failure_count < read_failures[item].value:
            _schedule_read_retry(tx, item)
        elif item in read_failures:
            error = CaptiondError(
                ErrorCode.UNREADABLE_FILE,
                "The image cannot be read back from storage. "
                "Every process needs the same CAPTIOND_STORAGE_URL.",
            )
            outcomes.append(ItemOutcome(item, error=error))
    finalize_items(tx, lease, locked_jobs, outcomes)
    leases.release_lease(tx, lease)


def _choose_batch_jobs(
    tx: Transaction, candidates: Sequence[_CandidateJob], *, batch_size: int, duration_s: float
) -> list[str]:
    """Return the ids of the fewest candidates that fill the batch and keep time slices short.

    Each additional job in a batch requires a row lock and several queries.
    """
    min_job_count = 1.0
    if len(candidates) > 1:
        query = sa.select(sa.func.count()).select_from(tables.leases)
        caption_lease_count = tx.fetch_scalar(query.where(tables.leases.c.host.is_(None)))
        min_job_count = duration_s / (1 + caption_lease_count) / _TIME_SLICE_S
    eligible_jobs = [job for job in candidates if job.interactive == candidates[0].interactive]
    job_ids = []
    pending_count = 0
    for job in eligible_jobs[:batch_size]:
        job_ids.append(job.id)
        pending_count += job.pending
        if len(job_ids) >= min_job_count and pending_count >= batch_size:
            break
    return job_ids


def _schedule_read_retry(tx: Transaction, item: ItemRecord) -> None:
    """Schedule another read of an upload, or another fetch of a URL."""
    retry_at = tx.now + _READ_RETRY_POLICY.get_delay(item.read_failure_count)
    values = {"read_failure_count": item.read_failure_count + 1, "retry_at": retry_at}
    if item.staged_object_key:
        storage_gc.schedule_deletion(tx, [item.staged_object_key])
        values |= {"state": ItemState.WAITING, "object_key": None, "fetch_ms": None}
    update_and_release_items(tx, {item.id: values})
    job_state.update_job(tx, item.job_id, retry_at=retry_at)


def _build_due_filters(tx: Transaction, model: str) -> list[sa.ColumnElement[bool]]:
    return [items.c.model == model, leases.build_due_filter(tx)]


def _select_candidate_jobs(tx: Transaction, model: str) -> sa.Select[str, bool, int]:
    has_ready_item = build_item_exists_filter(
        ItemState.READY, items.c.job_id == jobs.c.id, *_build_due_filters(tx, model)
    )
    return sa.select(jobs.c.id, jobs.c.interactive, jobs.c.pending).where(IS_ACTIVE, has_ready_item)


def _build_interactive_filter(tx: Transaction) -> sa.ColumnElement[bool]:
    return (jobs.c.interactive == sa.true()) & (jobs.c.created_at > tx.now - _INTERACTIVE_WINDOW)


def _get_batch_duration_s(tx: Transaction) -> float:
    has_interactive_job = tx.fetch_scalar(
        sa.select(sa.exists().where(_build_interactive_filter(tx)))
    )
    return _INTERACTIVE_BATCH_DURATION_S if has_interactive_job else _BATCH_DURATION_S
