"""The I/O worker, which runs every task except captioning."""

import threading
from collections.abc import Callable
from functools import partial

from captiond_core import broker
from captiond_core.backends import Backends
from captiond_core.bulk import schedules
from captiond_core.bulk.runner import run_next_step
from captiond_core.http.client import OutboundClient
from captiond_core.maintenance import cleanup, sweep
from captiond_core.threads import suppress_transient_errors
from captiond_core.workers import registry
from captiond_worker.celery_worker import run_worker
from captiond_worker.heartbeat import Heartbeat
from captiond_worker.tasks.archive_original import archive_original
from captiond_worker.tasks.deliver_webhooks import WebhookDispatcher
from captiond_worker.tasks.fetch import Fetcher

# Each task has its own thread limit, so that slow hosts cannot starve the other tasks.
_THREAD_LIMITS = {
    broker.FETCH: 16,
    broker.DELIVER: 2,
    broker.SWEEP: 1,
    broker.CLEANUP: 2,
    broker.BULK: 4,
    broker.SCHEDULE: 1,
    broker.ARCHIVE_ORIGINAL: 2,
}


def run_io_worker(backends: Backends, name: str) -> int:
    client = OutboundClient(backends.settings.allow_networks)
    dispatcher = WebhookDispatcher(backends, client)
    stop_event = threading.Event()
    tasks: dict[str, Callable[[], None]] = {
        broker.FETCH: Fetcher(backends, client, stop_event).fetch_batch,
        broker.DELIVER: dispatcher.dispatch_due_deliveries,
        broker.SWEEP: partial(sweep.run_sweep, backends),
        broker.CLEANUP: partial(cleanup.run_cleanup, backends, stop_event.is_set),
        broker.BULK: partial(run_next_step, backends, stop_event.is_set),
        broker.ARCHIVE_ORIGINAL: partial(archive_original, backends, client),
        broker.SCHEDULE: partial(schedules.run_due_schedules, backends),
    }
    for task_name, function in tasks.items():
        backends.celery.task(name=task_name)(
            _limit_concurrency(function, _THREAD_LIMITS[task_name])
        )
    heartbeat = Heartbeat(backends, registry.Worker(name=name, role="io", status="ready"))
    try:
        concurrency = sum(_THREAD_LIMITS.values()) + 1
        return run_worker(
            backends.celery,
            name,
            stop_event,
            queues=list(tasks),
            pool="threads",
            concurrency=concurrency,
        )
    finally:
        dispatcher.close()
        heartbeat.mark_worker_offline()
        client.close()


def _limit_concurrency(function: Callable[[], None], max_threads: int) -> Callable[[], None]:
    """Skip `function` while `max_threads` calls run. A task or the sweep resends the message."""
    semaphore = threading.Semaphore(max_threads)

    def run_task() -> None:
        if semaphore.acquire(blocking=False):
            try:
                with suppress_transient_errors():
                    function()
            finally:
                semaphore.release()

    return run_task
