"""The per-owner limit on pending items."""

import sqlalchemy as sa

from captiond_core.db.connection import Transaction
from captiond_core.db.tables import jobs
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.settings import Settings
from captiond_core.workers.registry import WorkerRegistry

_MIN_RETRY_AFTER_S = 5
_DEFAULT_RETRY_AFTER_S = 60
_MAX_RETRY_AFTER_S = 3600


def lock_and_check_quota(
    tx: Transaction, settings: Settings, owner_id: int, *, added_count: int
) -> None:
    """Call `check_quota` under the quota lock. Call last: the lock is held until commit."""
    _lock_quota(tx, owner_id)
    check_quota(tx, settings, owner_id, added_count=added_count)


def check_quota(tx: Transaction, settings: Settings, owner_id: int, *, added_count: int) -> None:
    """Raise if the owner exceeds the quota. `jobs.pending` must already include `added_count`."""
    max_pending_items = settings.max_pending_items
    limit_text = f"CAPTIOND_MAX_PENDING_ITEMS={max_pending_items:,}"
    if added_count > max_pending_items:  # a retry could never succeed
        raise CaptiondError(
            ErrorCode.REQUEST_TOO_LARGE,
            f"{added_count:,} items exceed the pending-item quota, {limit_text}.",
            field="images",
        )
    pending_count = _count_pending_items(tx, owner_id)
    if pending_count > max_pending_items:
        images_per_second = WorkerRegistry(tx).get_images_per_second(settings.model)
        excess_count = pending_count - max_pending_items
        delay_s = excess_count / images_per_second if images_per_second else _DEFAULT_RETRY_AFTER_S
        raise CaptiondError(
            ErrorCode.QUOTA_EXCEEDED,
            f"Pending-item quota exceeded: {pending_count - added_count:,} pending + "
            f"{added_count:,} submitted > {limit_text}. Retry later or cancel a job.",
            retry_after_s=min(max(delay_s, _MIN_RETRY_AFTER_S), _MAX_RETRY_AFTER_S),
        )


def lock_and_get_capacity(tx: Transaction, settings: Settings, owner_id: int) -> int:
    """Take the owner's quota lock and return the remaining capacity in items."""
    _lock_quota(tx, owner_id)
    return max(0, settings.max_pending_items - _count_pending_items(tx, owner_id))


def _lock_quota(tx: Transaction, owner_id: int) -> None:
    tx.acquire_advisory_lock(f"quota {owner_id}")


def _count_pending_items(tx: Transaction, owner_id: int) -> int:
    query = sa.select(sa.func.sum(jobs.c.pending)).where(
        jobs.c.owner_id == owner_id, jobs.c.finished_at.is_(None), ~jobs.c.quota_exempt
    )
    return int(tx.fetch_scalar(query) or 0)
