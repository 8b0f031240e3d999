"""The webhook task. Attempts run on the client's event loop, so a slow receiver holds no thread."""

import threading
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue

import structlog

from captiond_core.backends import Backends
from captiond_core.http.client import OutboundClient
from captiond_core.threads import suppress_transient_errors
from captiond_core.webhooks import attempts
from captiond_core.webhooks.attempts import AttemptOutcome
from captiond_core.webhooks.send import send_webhook
from captiond_worker.retry import run_transaction_with_retry

log = structlog.get_logger()

_MAX_IN_FLIGHT = 512  # each attempt has a socket, and 1,024 open files is a common limit
_CLAIM_BATCH_SIZE = 64
_SHUTDOWN_TIMEOUT_S = 3


class WebhookDispatcher:
    def __init__(self, backends: Backends, client: OutboundClient) -> None:
        self._backends = backends
        self._client = client
        self._claim_lock = threading.Lock()
        self._is_closing = False
        self._active_futures: set[Future[AttemptOutcome]] = set()
        # None is the sentinel that stops the recorder thread.
        self._done_futures: SimpleQueue[Future[AttemptOutcome] | None] = SimpleQueue()
        self._recorder_thread = threading.Thread(target=self._run_recorder, daemon=True)
        self._recorder_thread.start()

    def dispatch_due_deliveries(self) -> None:
        with self._claim_lock:
            limit = min(_CLAIM_BATCH_SIZE, _MAX_IN_FLIGHT - len(self._active_futures))
            with self._backends.begin_read() as tx:
                delivery_ids = attempts.select_due_delivery_ids(tx, limit=limit)
            if not delivery_ids or self._is_closing:
                return
            with self._backends.begin_write() as tx:
                requests = attempts.claim_deliveries(tx, delivery_ids)
            for request in requests:
                future = self._client.submit_coroutine(send_webhook(self._client, request))
                self._active_futures.add(future)
                future.add_done_callback(self._done_futures.put)

    def close(self) -> None:
        """Cancel attempts that exceed `_SHUTDOWN_TIMEOUT_S`. They are retried on claim expiry."""
        with self._claim_lock:
            self._is_closing = True
        for future in wait(self._active_futures.copy(), _SHUTDOWN_TIMEOUT_S).not_done:
            future.cancel()
        self._done_futures.put(None)
        self._recorder_thread.join(_SHUTDOWN_TIMEOUT_S)

    def _run_recorder(self) -> None:
        futures: list[Future[AttemptOutcome] | None] = []
        while None not in futures:
            futures = [self._done_futures.get()]
            futures += [self._done_futures.get() for _ in range(self._done_futures.qsize())]
            self._active_futures.difference_update(futures)
            outcomes = [future.result() for future in futures if future and not future.cancelled()]
            if outcomes:
                self._record_outcomes(outcomes)

    def _record_outcomes(self, outcomes: list[AttemptOutcome]) -> None:
        try:
            run_transaction_with_retry(
                self._backends, partial(attempts.record_outcomes, outcomes=outcomes)
            )
            with suppress_transient_errors():
                self.dispatch_due_deliveries()  # the completed attempts freed concurrency slots
        except Exception:
            log.exception("Webhook attempts were not recorded, and will be retried")
        for outcome in outcomes:
            error = outcome.error
            log.info(
                f"Webhook failed: {error.message}" if error else "Webhook delivered",
                job_id=outcome.request.job_id,
                delivery_id=outcome.request.delivery_id,
                attempt=outcome.request.failure_count + 1,
            )
