"""Backlog, throughput and latency for the dashboard, limited to the caller's jobs."""

import statistics
from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sa

from captiond_core.accounts.keys import Caller
from captiond_core.db.connection import Transaction
from captiond_core.db.tables import item_counts_by_minute, items, jobs, results
from captiond_core.schemas.items import Timings
from captiond_core.workers.registry import WorkerRegistry

PERIOD_COUNT = 60
LATENCY_SAMPLE_SIZE = 1000


@dataclass(frozen=True)
class Backlog:
    pending: int
    paused: int
    seconds_left: float | None


@dataclass
class Period:
    start: datetime
    succeeded: int = 0
    failed: int = 0


def get_backlog(tx: Transaction, caller: Caller, registry: WorkerRegistry) -> Backlog:
    conditions = (caller.build_owner_filter(jobs.c.owner_id), jobs.c.finished_at.is_(None))
    is_paused = jobs.c.paused_by.is_not(None)
    query = sa.select(is_paused, sa.func.sum(jobs.c.pending)).where(*conditions).group_by(is_paused)
    counts_by_pause_state = {
        bool(is_job_paused): int(item_count) for is_job_paused, item_count in tx.fetch_all(query)
    }
    pending_count = counts_by_pause_state.get(False, 0)
    images_per_second = sum(
        1 / worker.seconds_per_image
        for worker in registry.get_live_workers("model")
        if worker.seconds_per_image
    )
    return Backlog(
        pending_count,
        counts_by_pause_state.get(True, 0),
        pending_count / images_per_second if images_per_second else None,
    )


def get_throughput(
    tx: Transaction, caller: Caller, *, window_hours: int
) -> tuple[list[Period], dict[str, int]]:
    """Return `PERIOD_COUNT` periods that span `hours`, and failure counts by code, descending."""
    first_minute = (int(tx.now.timestamp() // 60) // window_hours - PERIOD_COUNT + 1) * window_hours
    periods = [
        Period(datetime.fromtimestamp((first_minute + index * window_hours) * 60, UTC))
        for index in range(PERIOD_COUNT)
    ]
    error_counts: dict[str, int] = {}
    columns = item_counts_by_minute.c
    query = (
        sa.select(columns.minute, columns.error_code, sa.func.sum(columns.count))
        .where(caller.build_owner_filter(columns.owner_id), columns.minute >= first_minute)
        .group_by(columns.minute, columns.error_code)
    )
    for minute, error_code, item_count in tx.fetch_all(query):
        period = periods[min((minute - first_minute) // window_hours, PERIOD_COUNT - 1)]
        if error_code:
            period.failed += item_count
            error_counts[error_code] = error_counts.get(error_code, 0) + item_count
        else:
            period.succeeded += item_count
    return periods, dict(sorted(error_counts.items(), key=lambda entry: -entry[1]))


def get_stage_latencies_ms(tx: Transaction, caller: Caller) -> dict[str, tuple[float, float]]:
    """Return each stage's median and 95th percentile over the newest results."""
    query = sa.select(results.c.item_id).where(caller.build_owner_filter(results.c.owner_id))
    recent_item_ids = query.order_by(results.c.id.desc()).limit(LATENCY_SAMPLE_SIZE)
    stages = list(Timings.model_fields)
    rows = tx.fetch_all(
        sa.select(*(items.c[f"{stage}_ms"] for stage in stages)).where(
            items.c.id.in_(recent_item_ids)
        )
    )
    latencies_ms = {}
    for index, stage in enumerate(stages):
        if durations_ms := sorted(row[index] for row in rows if row[index] is not None):
            latencies_ms[stage] = (
                statistics.median(durations_ms),
                durations_ms[int(0.95 * len(durations_ms))],
            )
    return latencies_ms
