"""Recovery after the clock moves back, which leaves stored timestamps in the future.

Without it, leases, retries, webhook deliveries and cleanup wait until the clock catches up, and
crashed workers count as live.
"""

from datetime import timedelta

import structlog

from captiond_core import cron
from captiond_core.backends import Backends
from captiond_core.db import batch as db_batch
from captiond_core.db import event_times, tables
from captiond_core.jobs import recovery

log = structlog.get_logger()

# Capped at the current time. `event_times` is last, so that an interrupted recovery runs again.
_TIMESTAMP_COLUMNS = (
    tables.originals.c.due_at,
    tables.webhook_deliveries.c.due_at,
    tables.workers.c.seen_at,
    tables.event_times.c.occurred_at,
)


def reset_future_timestamps(backends: Backends) -> None:
    """Cap timestamps at the current time if a row of `event_times` is in the future."""
    with backends.begin_read() as tx:
        clock_step = -min(event_times.get_event_ages(tx).values(), default=timedelta())
    if clock_step <= cron.MAX_IGNORED_CLOCK_STEP:
        return
    log.warning("The clock moved back; resetting future timestamps", step=str(clock_step))
    recovery.reset_future_timestamps(backends)
    for column in _TIMESTAMP_COLUMNS:
        with backends.begin_write() as tx:
            db_batch.cap_timestamps(tx, column, timedelta())
