"""Transitions of leased items to `succeeded` or `failed`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import structlog

from captiond_core import storage_gc
from captiond_core.db import batch as db_batch
from captiond_core.db.connection import Transaction, Values
from captiond_core.db.records import ItemRecord, JobRecord
from captiond_core.db.tables import ItemState, items
from captiond_core.errors import CaptiondError
from captiond_core.jobs import state as job_state
from captiond_core.jobs.leases import Lease
from captiond_core.telemetry import metrics

log = structlog.get_logger()


@dataclass(frozen=True)
class ItemOutcome:
    """An item's result: either `caption_id` or `error`."""

    item: ItemRecord
    caption_id: int | None = None
    error: CaptiondError | None = None
    fetch_ms: float | None = None
    decode_ms: float | None = None
    inference_ms: float | None = None  # None for a cache hit


def finalize_items(
    tx: Transaction,
    lease: Lease,
    locked_jobs: Mapping[str, JobRecord],
    outcomes: Sequence[ItemOutcome],
) -> None:
    """Store the outcomes of items that `lease` holds, and update their jobs."""
    changes = {}
    finalized_items_by_job = defaultdict(list)
    for outcome in outcomes:
        item = outcome.item
        changes[item.id] = _record_outcome(tx, lease, outcome)
        error_code = str(outcome.error.code) if outcome.error else None
        finalized_item = job_state.FinalizedItem(item.position, item.model, error_code)
        finalized_items_by_job[item.job_id].append(finalized_item)
        if error_code:
            log.info("Item failed", job_id=item.job_id, index=item.position, code=error_code)
    update_and_release_items(tx, changes)
    staged_keys = (outcome.item.staged_object_key for outcome in outcomes)
    storage_gc.schedule_deletion(tx, filter(None, staged_keys))
    for job_id, finalized_items in finalized_items_by_job.items():
        job_state.record_finalized_items(tx, locked_jobs[job_id], finalized_items)


def update_and_release_items(tx: Transaction, changes: Mapping[int, Values]) -> None:
    """Apply `changes` by item id and clear each item's lease. All values have the same keys."""
    db_batch.update_rows(
        tx, items, {item_id: {**values, "lease": None} for item_id, values in changes.items()}
    )


def _record_outcome(tx: Transaction, lease: Lease, outcome: ItemOutcome) -> dict[str, Any]:
    """Add `outcome` to the metrics, and return its item's final column values."""
    item = outcome.item
    error = outcome.error
    claim_delay_ms = (lease.claimed_at - item.queued_at).total_seconds() * 1000
    timings_ms = {
        "queue_ms": max(0.0, claim_delay_ms - (item.fetch_ms or 0)),
        "fetch_ms": outcome.fetch_ms or item.fetch_ms,
        "decode_ms": outcome.decode_ms,
        "inference_ms": outcome.inference_ms,
        "total_ms": (tx.now - item.queued_at).total_seconds() * 1000,
    }
    is_cache_hit = not error and outcome.inference_ms is None
    metrics.CACHE_HITS.add(tx.metric_deltas, item.model, amount=is_cache_hit)
    for column_name, duration_ms in timings_ms.items():
        if duration_ms is not None:
            stage = column_name.removesuffix("_ms")
            metrics.STAGE_SECONDS.observe(tx.metric_deltas, stage, seconds=duration_ms / 1000)
            timings_ms[column_name] = round(duration_ms, 1)
    return {
        "state": ItemState.FAILED if error else ItemState.SUCCEEDED,
        "caption_id": outcome.caption_id,
        "cached": is_cache_hit,
        "error_code": error.code if error else None,
        "error_message": error.message if error else None,
        "object_key": None if item.staged_object_key else item.object_key,
        **timings_ms,
    }
