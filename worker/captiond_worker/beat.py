"""The periodic trigger of the sweep and the schedules."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from captiond_core import broker
from captiond_core.backends import Backends
from captiond_core.bulk import schedules
from captiond_core.maintenance import sweep
from captiond_core.threads import start_periodic_task
from captiond_core.workers import registry
from captiond_worker.heartbeat import Heartbeat

_INTERVALS_S = {broker.SWEEP: sweep.INTERVAL_S, broker.SCHEDULE: schedules.INTERVAL_S}


@contextmanager
def run_beat(backends: Backends, name: str) -> Iterator[None]:
    """Replaces Celery beat, whose messages would accumulate while no worker runs."""
    with ExitStack() as stack:
        worker = registry.Worker(name=f"beat@{name}", role="beat", status="ready")
        stack.callback(Heartbeat(backends, worker).mark_worker_offline)
        for queue, interval_s in _INTERVALS_S.items():
            stack.callback(
                start_periodic_task(partial(backends.notify_queue, queue), interval_s=interval_s)
            )
        yield
