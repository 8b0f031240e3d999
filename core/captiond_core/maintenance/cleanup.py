"""Periodic deletion of freed objects, expired jobs and orphaned objects."""

from collections.abc import Callable, Iterator
from datetime import timedelta

import structlog
from more_itertools import chunked

from captiond_core import storage_gc
from captiond_core.backends import ALL_PREFIXES, Backends
from captiond_core.db import event_times
from captiond_core.db.connection import Transaction
from captiond_core.db.event_times import EventName
from captiond_core.db.object_references import find_unreferenced_keys
from captiond_core.jobs import lifecycle
from captiond_core.results import index
from captiond_core.telemetry import metrics
from captiond_core.webhooks import deliveries
from captiond_core.workers import registry

log = structlog.get_logger()

ORPHAN_AGE = timedelta(days=1)  # far longer than any upload request takes
_ITEM_COUNT_RETENTION = timedelta(days=2)
_TASK_INTERVALS = {
    EventName.JOB_EXPIRY_STARTED: timedelta(minutes=1),
    EventName.ORPHAN_SCAN_STARTED: timedelta(hours=1),
}


def is_cleanup_due(tx: Transaction) -> bool:
    return (
        storage_gc.has_pending_deletions(tx)
        or metrics.needs_compaction(tx)
        or bool(_list_due_tasks(tx))
    )


def run_cleanup(backends: Backends, is_stopping: Callable[[], bool]) -> None:
    for _ in _run_steps(backends):
        if is_stopping():
            return


def _run_steps(backends: Backends) -> Iterator[None]:
    """Run the due cleanup tasks, yielding at each cancellation point."""
    with backends.begin_read() as tx:
        needs_compaction = metrics.needs_compaction(tx)
        due_tasks = _list_due_tasks(tx)
    if needs_compaction:
        with backends.begin_write() as tx:
            metrics.compact_rows(tx)
    for task in due_tasks:
        with backends.begin_write() as tx:
            is_claimed = event_times.record_event_time(tx, task, min_interval=_TASK_INTERVALS[task])
        if is_claimed and task is EventName.JOB_EXPIRY_STARTED:
            yield from _delete_expired_rows(backends)
        elif is_claimed:
            yield from _schedule_orphan_deletion(backends)
    while storage_gc.delete_pending_batch(backends):
        yield


def _list_due_tasks(tx: Transaction) -> list[EventName]:
    event_ages = event_times.get_event_ages(tx)
    # The orphan scan runs daily. `_TASK_INTERVALS` applies only after an interrupted scan.
    if event_ages.get(EventName.ORPHAN_SCAN_FINISHED, timedelta.max) < timedelta(days=1):
        event_ages[EventName.ORPHAN_SCAN_STARTED] = timedelta()
    return [
        task
        for task, interval in _TASK_INTERVALS.items()
        if event_ages.get(task, timedelta.max) >= interval
    ]


def _delete_expired_rows(backends: Backends) -> Iterator[None]:
    with backends.begin_write() as tx:
        deliveries.prune_test_deliveries(tx)
        registry.prune_stale_workers(tx)
        index.prune_item_counts(tx, retention=_ITEM_COUNT_RETENTION)
    retention_days = backends.settings.retention_days
    while retention_days is not None:
        with backends.begin_write() as tx:
            job_id = lifecycle.delete_expired_job(tx, retention=timedelta(days=retention_days))
        if job_id is None:
            return
        log.info("Job expired", job_id=job_id)
        yield


def _schedule_orphan_deletion(backends: Backends) -> Iterator[None]:
    """Queue objects that no row references, such as those of an interrupted upload."""
    with backends.begin_read() as tx:
        cutoff = tx.now - ORPHAN_AGE
    for prefix in ALL_PREFIXES:
        yield from storage_gc.purge_deleted_versions(backends, prefix)
        for page in chunked(backends.storage.list_objects(prefix), storage_gc.BATCH_SIZE):
            with backends.begin_read() as tx:
                orphan_keys = find_unreferenced_keys(
                    tx, [key for key, modified_at in page if modified_at < cutoff]
                )
            if orphan_keys:
                with backends.begin_write() as tx:
                    storage_gc.schedule_deletion(tx, orphan_keys)
                log.info("Removing orphaned objects", count=len(orphan_keys))
            yield
    with backends.begin_write() as tx:
        event_times.record_event_time(tx, EventName.ORPHAN_SCAN_FINISHED)
