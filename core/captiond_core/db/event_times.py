"""The time of the last occurrence of each service-wide event."""

from datetime import timedelta
from enum import StrEnum

import sqlalchemy as sa

from captiond_core.db.connection import Transaction
from captiond_core.db.tables import event_times

MAX_SWEEP_AGE = timedelta(seconds=30)
_ALL_EVENTS = sa.select(event_times)


class EventName(StrEnum):
    SWEEP_FINISHED = "swept"
    STORAGE_FAILED = "storage_failed"
    JOB_EXPIRY_STARTED = "expired_jobs"
    ORPHAN_SCAN_STARTED = "sought_orphans"
    ORPHAN_SCAN_FINISHED = "removed_orphans"


def get_event_ages(tx: Transaction) -> dict[str, timedelta]:
    """Return the time since each event. Events that never occurred are omitted."""
    return {name: tx.now - occurred_at for name, occurred_at in tx.fetch_all(_ALL_EVENTS)}


def is_event_recent(tx: Transaction, event_name: EventName, max_age: timedelta) -> bool:
    return get_event_ages(tx).get(event_name, timedelta.max) < max_age


def record_event_time(
    tx: Transaction, event_name: EventName, *, min_interval: timedelta = timedelta()
) -> bool:
    """Record the event unless it occurred within `min_interval`. Return whether it was recorded.

    With a nonzero `min_interval`, at most one concurrent call returns True.
    """
    row = tx.fetch_one(
        tx.build_insert(event_times)
        .values(name=event_name, occurred_at=tx.now)
        .on_conflict_do_update(
            index_elements=["name"],
            set_={"occurred_at": tx.now},
            where=event_times.c.occurred_at <= tx.now - min_interval,
        )
        .returning(event_times.c.name)
    )
    return row is not None
