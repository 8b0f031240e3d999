"""The sweep, which reclaims expired leases and notifies every queue that has due work."""

from datetime import timedelta

import structlog

from captiond_core import broker
from captiond_core.backends import Backends
from captiond_core.db import event_times
from captiond_core.db.connection import Transaction
from captiond_core.db.event_times import EventName
from captiond_core.jobs import caption_stage, fetch_stage, lifecycle, recovery, steps
from captiond_core.maintenance import cleanup, clock_recovery
from captiond_core.review import originals
from captiond_core.webhooks import attempts
from captiond_core.workers import registry

log = structlog.get_logger()

INTERVAL_S = 2
_RECORD_INTERVAL = timedelta(seconds=10)


def run_sweep(backends: Backends) -> None:
    clock_recovery.reset_future_timestamps(backends)
    with backends.begin_read() as tx:
        expired_tokens = recovery.list_expired_lease_tokens(tx)
        window_job_ids = lifecycle.list_window_transition_job_ids(tx)
    for job_id in window_job_ids:
        with backends.begin_write() as tx:
            lifecycle.apply_time_window(tx, job_id)
    for token in expired_tokens:
        with backends.begin_write() as tx:
            recovery.reclaim_lease(tx, token, only_if_expired=True)
    with backends.begin_read() as tx:
        due_queues = _list_due_queues(tx, backends.settings.model)
        is_recently_recorded = event_times.is_event_recent(
            tx, EventName.SWEEP_FINISHED, _RECORD_INTERVAL
        )
    for queue in due_queues:
        backends.notify_queue(queue)
    if not is_recently_recorded:
        with backends.begin_write() as tx:
            event_times.record_event_time(tx, EventName.SWEEP_FINISHED)


def _list_due_queues(tx: Transaction, default_model: str) -> list[str]:
    is_due_by_queue = {
        broker.get_caption_queue(model): caption_stage.has_ready_items(tx, model)
        for model in registry.WorkerRegistry(tx).get_model_names(default_model)
    } | {
        broker.FETCH: fetch_stage.has_due_items(tx),
        broker.DELIVER: attempts.has_due_deliveries(tx),
        broker.BULK: steps.has_due_step(tx),
        broker.ARCHIVE_ORIGINAL: originals.has_due_originals(tx),
        broker.CLEANUP: cleanup.is_cleanup_due(tx),
    }
    return [queue for queue, is_due in is_due_by_queue.items() if is_due]
