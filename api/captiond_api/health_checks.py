"""Cached health checks of the database, storage and broker."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

import structlog

from captiond_core import threads
from captiond_core.backends import Backends, format_error
from captiond_core.broker.celery_app import check_broker
from captiond_core.monitoring.probes import check_database

log = structlog.get_logger()

_CACHE_TTL_S = 0.25  # applies only to successful probes
_TIMEOUT_S = 3  # long enough for a healthy backend under load
_UNHEALTHY_TIMEOUT_S = 0.25


class HealthCheck:
    """Runs `probe` on demand, so an idle service sends no traffic. Use on the event loop only.

    Concurrent requests share one probe, so an unresponsive backend blocks a single thread.
    """

    def __init__(self, name: str, probe: Callable[[], object]) -> None:
        self._name = name
        self._probe = probe
        self._probe_future: asyncio.Future[bool] | None = None
        self._probed_at = 0.0
        self._deadline = 0.0
        self._last_probe_succeeded = True

    async def is_healthy(self) -> bool:
        now = time.monotonic()
        is_cached = self._last_probe_succeeded and now - self._probed_at < _CACHE_TTL_S
        if self._probe_future is None or (self._probe_future.done() and not is_cached):
            timeout_s = _TIMEOUT_S if self._last_probe_succeeded else _UNHEALTHY_TIMEOUT_S
            self._probed_at = now
            self._deadline = now + timeout_s
            self._probe_future = asyncio.wrap_future(threads.run_in_thread(self._run_probe))
        future = self._probe_future
        if not future.done():
            await asyncio.wait([future], timeout=max(0, self._deadline - now))
        if not future.done():
            self._record_result("The health check timed out")
            return False
        return future.result()

    def _run_probe(self) -> bool:
        error_message = None
        try:
            self._probe()
        except Exception as error:  # each broker transport has its own exception types
            error_message = format_error(error) or type(error).__name__
        self._record_result(error_message)
        return error_message is None

    def _record_result(self, error_message: str | None) -> None:
        if error_message and self._last_probe_succeeded:
            log.warning(f"The {self._name} is unavailable", error=error_message)
        elif not error_message and not self._last_probe_succeeded:
            log.info(f"The {self._name} is available again")
        self._last_probe_succeeded = error_message is None


class HealthChecks:
    def __init__(self, backends: Backends) -> None:
        self.database = HealthCheck("database", partial(check_database, backends))
        self.storage = HealthCheck("storage", backends.storage.check_availability)
        self.broker = HealthCheck("broker", partial(check_broker, backends.celery))
