"""Counters and histograms, kept in the database so that every process adds to the same ones.

Each transaction inserts its deltas as one row, so counts stay exact across crashes and workers
never contend for a row. `compact_rows` bounds the number of rows.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

import sqlalchemy as sa

from captiond_core.db.connection import MetricDeltas, Transaction, create_metric_deltas
from captiond_core.db.tables import metric_deltas


@dataclass(frozen=True)
class Counter:
    name: str
    description: str
    labels: tuple[str, ...] = ()

    def add(self, deltas: MetricDeltas, *labels: str, amount: float = 1) -> None:
        deltas[self.name, *labels] += amount


@dataclass(frozen=True)
class Histogram:
    name: str
    description: str
    labels: tuple[str, ...]
    bounds: tuple[float, ...]

    @cached_property
    def buckets(self) -> list[str]:
        return [*(str(float(bound)) for bound in self.bounds), "+Inf"]

    def observe(self, deltas: MetricDeltas, *labels: str, seconds: float) -> None:
        deltas[self.name, *labels, self.buckets[bisect_left(self.bounds, seconds)]] += 1
        deltas[self.name, *labels, "sum"] += seconds


_MAX_ROWS = 50
_LATENCY_BUCKETS_S = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

JOBS = Counter("jobs", "Jobs that finished.", ("status",))
ITEMS = Counter("items", "Items that succeeded or failed.", ("model", "status"))
CACHE_HITS = Counter("cache_hits", "Items that succeeded with no inference.", ("model",))
ITEM_ERRORS = Counter("item_errors", "Items that failed.", ("code",))
LOST_LEASES = Counter("lost_leases", "Leases reclaimed from a crashed or stalled worker.")
WEBHOOK_ATTEMPTS = Counter("webhook_attempts", "Attempts to deliver a webhook.", ("outcome",))
WEBHOOKS_EXHAUSTED = Counter("webhooks_given_up", "Webhooks that failed their last attempt.")
REQUESTS = Counter("requests", "HTTP requests, excluding probes.", ("method", "route", "status"))
REQUEST_ERRORS = Counter("request_errors", "HTTP requests that failed.", ("code",))
STAGE_SECONDS = Histogram(
    "stage_seconds",
    "An item's time in each stage.",
    ("stage",),
    (*_LATENCY_BUCKETS_S, 300, 3600, 86400),
)
REQUEST_SECONDS = Histogram(
    "request_seconds",
    "Response time, excluding `Prefer: wait`.",
    ("method", "route"),
    _LATENCY_BUCKETS_S,
)


def save_deltas(tx: Transaction) -> None:
    if tx.metric_deltas:
        counts = [[*key, delta] for key, delta in tx.metric_deltas.items()]
        tx.execute(sa.insert(metric_deltas), [{"counts": counts}])


def get_totals(tx: Transaction) -> MetricDeltas:
    return _accumulate_counts(tx, sa.select(metric_deltas.c.counts), create_metric_deltas())


def needs_compaction(tx: Transaction) -> bool:
    return tx.fetch_one(sa.select(metric_deltas.c.id).offset(_MAX_ROWS).limit(1)) is not None


def compact_rows(tx: Transaction) -> None:
    """Replace the rows of `metric_deltas` with one row of totals."""
    tx.acquire_advisory_lock("fold")
    _accumulate_counts(
        tx, sa.delete(metric_deltas).returning(metric_deltas.c.counts), tx.metric_deltas
    )


def _accumulate_counts(
    tx: Transaction, statement: sa.Executable, totals: MetricDeltas
) -> MetricDeltas:
    for counts in tx.execute(statement).scalars():
        for *key, delta in counts:
            totals[tuple(key)] += delta
    return totals
