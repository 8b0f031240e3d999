"""Recovery after a worker crash or a backward step of the clock."""

from collections.abc import Sequence
from datetime import timedelta

import sqlalchemy as sa
import structlog

from captiond_core.backends import Backends
from captiond_core.db import batch as db_batch
from captiond_core.db.connection import Transaction
from captiond_core.db.records import ITEM_RECORD_COLUMNS, ItemRecord
from captiond_core.db.tables import host_backoffs, items, jobs, leases
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.jobs import state as job_state
from captiond_core.jobs.finalize import ItemOutcome, finalize_items, update_and_release_items
from captiond_core.jobs.leases import Lease, discard_staged_objects
from captiond_core.telemetry import metrics

log = structlog.get_logger()

MAX_CRASHES = 3

_LEASE_EXPIRY_COLUMNS = (leases.c.expires_at, jobs.c.step_due_at)
_TIMESTAMP_COLUMNS = (
    items.c.retry_at,
    *jobs.c["retry_at", "window_transition_at", "queued_at", "progressed_at"],
    *jobs.c["last_fetch_claim_at", "last_caption_claim_at"],
    *host_backoffs.c["failing_since", "backoff_until"],
)


def list_expired_lease_tokens(tx: Transaction) -> Sequence[str]:
    query = sa.select(leases.c.token).where(leases.c.expires_at <= tx.now)
    return tx.execute(query).scalars().all()


def reclaim_lease(tx: Transaction, token: str, *, only_if_expired: bool = False) -> None:
    """Delete a crashed worker's lease and requeue its items.

    Only a one-item caption lease increments `crash_count`. The item fails at `MAX_CRASHES`.
    """
    is_held = items.c.lease == token
    job_ids = tx.execute(sa.select(items.c.job_id).where(is_held)).scalars()
    locked_jobs = job_state.lock_jobs(tx, job_ids)
    deletion = sa.delete(leases).where(leases.c.token == token)
    if only_if_expired:
        deletion = deletion.where(leases.c.expires_at <= tx.now)
    lease = tx.fetch_one(deletion.returning(leases))
    if lease is None:
        return
    rows = tx.fetch_all(sa.select(*ITEM_RECORD_COLUMNS).where(is_held))
    held_items = [ItemRecord(locked_jobs[row.job_id].owner_id, *row) for row in rows]
    is_fetch_lease = lease.host is not None
    if is_fetch_lease:
        discard_staged_objects(tx, token, object_count=lease.size)
    if not held_items:
        return
    metrics.LOST_LEASES.add(tx.metric_deltas)
    log.warning(
        "A worker died or stalled; its items will be run again",
        worker=lease.holder,
        job_ids=list(locked_jobs),
        items=len(held_items),
    )
    if is_fetch_lease:  # fetching decodes nothing, so no image caused the crash
        update_and_release_items(tx, {item.id: {"retry_at": None} for item in held_items})
    elif lease.size > 1 or held_items[0].crash_count + 1 < MAX_CRASHES:
        crash_increment = int(lease.size == 1)
        changes = {
            item.id: {"run_isolated": True, "crash_count": item.crash_count + crash_increment}
            for item in held_items
        }
        update_and_release_items(tx, changes)
    else:
        error = CaptiondError(
            ErrorCode.WORKER_CRASHED, f"A worker crashed on this image {MAX_CRASHES} times."
        )
        outcome = ItemOutcome(held_items[0], error=error)
        finalize_items(tx, Lease(tx.now, token), locked_jobs, [outcome])


def reset_future_timestamps(backends: Backends) -> None:
    """Cap timestamps at `now`, and lease expiries at `now + lease_seconds` to allow renewal."""
    lease_duration = timedelta(seconds=backends.settings.lease_seconds)
    max_delays = dict.fromkeys(_LEASE_EXPIRY_COLUMNS, lease_duration)
    max_delays |= dict.fromkeys(_TIMESTAMP_COLUMNS, timedelta())
    for column, max_delay in max_delays.items():
        with backends.begin_write() as tx:
            db_batch.cap_timestamps(tx, column, max_delay)
