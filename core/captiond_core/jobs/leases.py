"""Leases on items. Once a lease is reclaimed, its worker's writes have no effect."""

import os
import secrets
import socket
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import sqlalchemy as sa

from captiond_core import storage_gc
from captiond_core.backends import STAGING_PREFIX
from captiond_core.db.connection import Transaction
from captiond_core.db.records import ITEM_RECORD_COLUMNS, ItemRecord, JobRecord
from captiond_core.db.tables import items, leases
from captiond_core.jobs import state as job_state
from captiond_core.schemas.jobs import JobStatus
from captiond_core.settings import Settings

MAX_CRASH_RESETS = 10  # an image that always stalls its worker must eventually fail


@dataclass(frozen=True)
class Lease:
    claimed_at: datetime
    token: str = field(default_factory=lambda: secrets.token_hex(12))
    items: list[ItemRecord] = field(default_factory=list)
    # For fetch leases only.
    roots: list[str] = field(default_factory=list)  # the locations that the worker may read
    max_connections: int = 1
    in_slow_start: bool = False  # `max_connections` is reduced until the host is healthy

    @property
    def job_ids(self) -> list[str]:
        return sorted({item.job_id for item in self.items})


def build_staging_key(token: str, index: int) -> str:
    """Return the key of a lease's staged object. `index` must be below the lease's item count."""
    return f"{STAGING_PREFIX}/{token}-{index}"


def discard_staged_objects(tx: Transaction, token: str, *, object_count: int) -> None:
    """Schedule deletion of the objects that an interrupted fetch may have left unrecorded."""
    storage_gc.schedule_deletion(
        tx, (build_staging_key(token, index) for index in range(object_count))
    )


def claim_items(
    tx: Transaction, lease: Lease, job: JobRecord, *item_filters: sa.ColumnElement[bool], limit: int
) -> int:
    """Add the locked job's first matching unleased items to `lease`. Return their count."""
    claimable_items = (
        sa.select(items.c.id)
        .where(items.c.job_id == job.id, items.c.lease.is_(None), *item_filters)
        .order_by(items.c.position)
        .limit(limit)
        .with_for_update(skip_locked=True)
        .cte("claimable_items")
        .prefix_with("MATERIALIZED")  # otherwise PostgreSQL may rerun the CTE and exceed `limit`
    )
    rows = tx.fetch_all(
        sa.update(items)
        .where(items.c.id.in_(sa.select(claimable_items.c.id)))
        .values(lease=lease.token)
        .returning(*ITEM_RECORD_COLUMNS)
    )
    claimed_items = [ItemRecord(job.owner_id, *row) for row in rows]
    lease.items.extend(sorted(claimed_items, key=lambda item: item.position))
    if rows and job.status == JobStatus.QUEUED:
        job_state.update_job(tx, job.id, status=JobStatus.RUNNING, started_at=tx.now)
    return len(rows)


def create_lease(tx: Transaction, lease: Lease, settings: Settings, **values: str) -> Lease | None:
    """Insert the row of `lease` with `values`. Return None if it has no items."""
    if not lease.items:
        return None
    tx.execute(
        sa.insert(leases).values(
            token=lease.token,
            holder=f"{socket.gethostname()}:{os.getpid()}",
            size=len(lease.items),
            expires_at=_get_expiry_time(tx, settings),
            **values,
        )
    )
    return lease


def renew_lease(tx: Transaction, lease: Lease, settings: Settings) -> None:
    update = sa.update(leases).where(leases.c.token == lease.token)
    tx.execute(update.values(expires_at=_get_expiry_time(tx, settings)))


def lock_held_items(tx: Transaction, lease: Lease) -> tuple[dict[str, JobRecord], set[int]]:
    """Lock the lease's jobs. Return them, and the ids of the items that `lease` still holds."""
    return job_state.lock_jobs(tx, lease.job_ids), get_held_item_ids(tx, lease)


def get_held_item_ids(tx: Transaction, lease: Lease) -> set[int]:
    return set(tx.execute(sa.select(items.c.id).where(items.c.lease == lease.token)).scalars())


def release_lease(tx: Transaction, lease: Lease) -> None:
    """Delete a lease whose jobs are locked. Requeue its items without counting an attempt."""
    if tx.execute(sa.delete(leases).where(leases.c.token == lease.token)).rowcount:
        tx.execute(sa.update(items).where(items.c.lease == lease.token).values(lease=None))
    elif len(lease.items) == 1 and lease.items[0].object_key:
        # The lease expired but the worker is alive, so the image caused no crash.
        tx.execute(
            sa.update(items)
            .where(items.c.id == lease.items[0].id, items.c.crash_reset_count < MAX_CRASH_RESETS)
            .values(crash_count=0, crash_reset_count=items.c.crash_reset_count + 1)
        )


def requeue_lease(tx: Transaction, lease: Lease) -> None:
    """Release a lease whose work was interrupted for a reason unrelated to its items."""
    job_state.lock_jobs(tx, lease.job_ids)
    release_lease(tx, lease)
    discard_staged_objects(
        tx, lease.token, object_count=sum(not item.object_key for item in lease.items)
    )


def build_due_filter(tx: Transaction) -> sa.ColumnElement[bool]:
    return items.c.lease.is_(None) & (items.c.retry_at.is_(None) | (items.c.retry_at <= tx.now))


def _get_expiry_time(tx: Transaction, settings: Settings) -> datetime:
    return tx.now + timedelta(seconds=settings.lease_seconds)
