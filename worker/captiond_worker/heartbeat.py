"""Liveness reporting to the worker registry."""

import threading
from concurrent.futures import wait

from captiond_core.backends import Backends
from captiond_core.threads import run_in_thread, start_periodic_task, suppress_transient_errors
from captiond_core.workers import registry

_SHUTDOWN_TIMEOUT_S = 10


class Heartbeat:
    """Periodically writes the current fields of `worker` to the registry."""

    def __init__(self, backends: Backends, worker: registry.Worker) -> None:
        self._backends = backends
        self._worker = worker
        worker.storage_url = backends.settings.storage_url
        self._lock = threading.Lock()  # serializes commits, so that the latest status persists
        self.send_heartbeat()
        self._stop_periodic_task = start_periodic_task(
            self.send_heartbeat, interval_s=registry.HEARTBEAT_INTERVAL_S
        )

    def send_heartbeat(self) -> None:
        with self._lock, suppress_transient_errors(), self._backends.begin_write() as tx:
            registry.update_heartbeat(tx, self._worker)

    def mark_worker_offline(self) -> None:
        self._stop_periodic_task()
        self._worker.status = "offline"
        # Use a thread, so that an unresponsive database cannot block the exit.
        wait([run_in_thread(self.send_heartbeat)], _SHUTDOWN_TIMEOUT_S)
