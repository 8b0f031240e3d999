"""Service-wide metrics in Prometheus's text format, identical on every API process."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, product

import sqlalchemy as sa
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from captiond_core.db import event_times
from captiond_core.db.connection import Transaction
from captiond_core.db.event_times import EventName
from captiond_core.db.tables import IS_ACTIVE, items, jobs
from captiond_core.errors import ErrorCode
from captiond_core.jobs.queries import PENDING_STATES
from captiond_core.settings import Settings
from captiond_core.telemetry import metrics
from captiond_core.webhooks.deliveries import count_pending_deliveries
from captiond_core.workers.registry import WorkerRegistry

Labels = tuple[str, ...]


@dataclass
class _Snapshot(Collector):
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def render_metrics(
    tx: Transaction, settings: Settings, *, is_up_by_dependency: Mapping[str, bool]
) -> bytes:
    registry = WorkerRegistry(tx)
    models = registry.get_model_names(settings.model)
    families = [
        _build_gauge(
            "dependency_up", "Reachable from this API process.", "dependency", is_up_by_dependency
        ),
        *_collect_backlog(tx, models),
        *_collect_workers(tx, registry, models),
        *_collect_webhooks(tx),
        *_collect_counters(tx, models),
    ]
    return generate_latest(_Snapshot(families))


def _collect_backlog(tx: Transaction, models: list[str]) -> Iterator[Metric]:
    pending_counts = Counter(dict.fromkeys(models, 0))
    oldest_queued_at: dict[str, datetime] = dict.fromkeys(models, tx.now)
    jobs_query = sa.select(jobs.c.id, jobs.c.models, jobs.c.pending, jobs.c.queued_at)
    counts_query = sa.select(items.c.model, sa.func.count()).group_by(items.c.model)
    for job in tx.fetch_all(jobs_query.where(IS_ACTIVE, jobs.c.pending > 0)):
        model_counts: Iterable[tuple[str, int]] = [(job.models[0], job.pending)]
        if len(job.models) > 1:
            query = counts_query.where(items.c.job_id == job.id, items.c.state.in_(PENDING_STATES))
            model_counts = [(model, item_count) for model, item_count in tx.fetch_all(query)]
        for model, item_count in model_counts:
            pending_counts[model] += item_count
            oldest_queued_at[model] = min(oldest_queued_at.get(model, tx.now), job.queued_at)
    ages_s = {
        model: (tx.now - queued_at).total_seconds() for model, queued_at in oldest_queued_at.items()
    }
    yield _build_gauge("backlog_items", "Items pending.", "model", pending_counts)
    yield _build_gauge("backlog_age_seconds", "Age of the oldest pending item.", "model", ages_s)


def _collect_workers(
    tx: Transaction, registry: WorkerRegistry, models: list[str]
) -> Iterator[Metric]:
    ready_counts = {model: len(registry.get_ready_workers(model)) for model in models}
    throughputs = {model: registry.get_images_per_second(model) for model in models}
    live_counts = {role: len(registry.get_live_workers(role)) for role in ("model", "io", "beat")}
    yield _build_gauge("workers", "Processes with an unexpired heartbeat.", "role", live_counts)
    yield _build_gauge("warm_workers", "Workers with status `ready`.", "model", ready_counts)
    yield _build_gauge(
        "capacity_images_per_second", "Throughput of the ready workers.", "model", throughputs
    )
    sweep_age = event_times.get_event_ages(tx).get(EventName.SWEEP_FINISHED)
    for name, age in (("beat", registry.beat_age), ("sweep", sweep_age)):
        age_s = float("inf") if age is None else max(0, age.total_seconds())
        yield GaugeMetricFamily(
            f"captiond_{name}_age_seconds", f"Time since the last {name}.", age_s
        )


def _collect_webhooks(tx: Transaction) -> Iterator[Metric]:
    pending_count = count_pending_deliveries(tx)
    yield GaugeMetricFamily(
        "captiond_webhooks_pending", "Webhooks not yet delivered.", pending_count
    )


def _collect_counters(tx: Transaction, models: list[str]) -> Iterator[Metric]:
    totals: dict[str, dict[Labels, float]] = defaultdict(dict)
    for (name, *labels), total in sorted(metrics.get_totals(tx).items()):
        totals[name][tuple(labels)] = total
    # A series that starts at 0 lets `increase()` detect its first increment.
    initial_labels: dict[metrics.Counter, list[Iterable[str]]] = {
        metrics.JOBS: [("completed", "cancelled")],
        metrics.ITEMS: [models, ("succeeded", "failed")],
        metrics.CACHE_HITS: [models],
        metrics.ITEM_ERRORS: [(ErrorCode.WORKER_CRASHED, ErrorCode.UNREADABLE_FILE)],
        metrics.LOST_LEASES: [],
        metrics.WEBHOOK_ATTEMPTS: [("delivered", "failed")],
        metrics.WEBHOOKS_EXHAUSTED: [],
        metrics.REQUESTS: [()],
        metrics.REQUEST_ERRORS: [(ErrorCode.INTERNAL_ERROR, ErrorCode.SERVICE_UNAVAILABLE)],
    }
    for counter, label_values in initial_labels.items():
        metric = CounterMetricFamily(
            f"captiond_{counter.name}", counter.description, labels=counter.labels
        )
        for series_labels, total in (
            dict.fromkeys(product(*label_values), 0) | totals[counter.name]
        ).items():
            metric.add_metric(series_labels, total)
        yield metric
    for histogram in (metrics.STAGE_SECONDS, metrics.REQUEST_SECONDS):
        yield _build_histogram(histogram, totals[histogram.name])


def _build_histogram(histogram: metrics.Histogram, totals: dict[Labels, float]) -> Metric:
    metric = HistogramMetricFamily(
        f"captiond_{histogram.name}", histogram.description, labels=histogram.labels
    )
    for series_labels in sorted({key[:-1] for key in totals}):
        cumulative_counts = accumulate(
            totals.get((*series_labels, name), 0) for name in histogram.buckets
        )
        buckets = list(zip(histogram.buckets, cumulative_counts, strict=True))
        metric.add_metric(series_labels, buckets, totals[*series_labels, "sum"])
    return metric


def _build_gauge(
    name: str, description: str, label_name: str, values: Mapping[str, float]
) -> Metric:
    metric = GaugeMetricFamily(f"captiond_{name}", description, labels=[label_name])
    for label_value, value in values.items():
        metric.add_metric([label_value], value)
    return metric
