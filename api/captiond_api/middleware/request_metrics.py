"""HTTP metrics, buffered in memory and flushed to the database periodically."""

import threading
from contextlib import suppress
from http import HTTPMethod

from starlette.types import Scope

from captiond_core import threads
from captiond_core.backends import TRANSIENT_ERRORS, Backends
from captiond_core.db.connection import create_metric_deltas
from captiond_core.telemetry import metrics

_FLUSH_INTERVAL_S = 5


class RequestMetrics:
    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._pending_deltas = create_metric_deltas()
        self._deltas_lock = threading.Lock()
        self._flush_lock = threading.Lock()
        threads.start_periodic_task(self.flush_deltas, interval_s=_FLUSH_INTERVAL_S)

    def record_request(self, scope: Scope, status_code: int | None, *, duration_s: float) -> None:
        # Label values come from fixed sets, so that a client cannot create time series.
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        route = getattr(scope.get("route"), "path", "other")
        duration_s -= scope["state"].get("long_poll_s", 0)
        with self._deltas_lock:
            metrics.REQUESTS.add(self._pending_deltas, method, route, str(status_code))
            metrics.REQUEST_SECONDS.observe(self._pending_deltas, method, route, seconds=duration_s)
            if error_code := scope["state"].get("error_code"):
                metrics.REQUEST_ERRORS.add(self._pending_deltas, error_code)

    def flush_deltas(self) -> None:
        """Write the pending deltas. After a transient error they remain for the next flush."""
        if not self._pending_deltas or not self._flush_lock.acquire(timeout=1):
            return
        try:
            with self._deltas_lock:
                deltas = self._pending_deltas.copy()
            with suppress(*TRANSIENT_ERRORS):
                with self._backends.begin_write() as tx:
                    tx.metric_deltas = deltas
                with self._deltas_lock:
                    for key, delta in deltas.items():
                        self._pending_deltas[key] -= delta
                        if not self._pending_deltas[key]:
                            del self._pending_deltas[key]
        finally:
            self._flush_lock.release()
