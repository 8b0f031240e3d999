"""Retrying an operation while the database or storage is unavailable."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

import tenacity

from captiond_core.backends import TRANSIENT_ERRORS, Backends, log_transient_error
from captiond_core.db.connection import Transaction
from captiond_core.db.event_times import EventName, record_event_time
from captiond_core.storage import StorageError

T = TypeVar("T")

_DEFAULT_TIMEOUT_S = 60  # well below the time limit of a task
_RETRY_DELAY = timedelta(seconds=1)


def retry_on_transient_error(
    backends: Backends, operation: Callable[[], T], *, timeout_s: float = _DEFAULT_TIMEOUT_S
) -> T:
    """Retry the idempotent `operation` for `timeout_s`, while it raises `TRANSIENT_ERRORS`."""

    def report_failure(retry_state: tenacity.RetryCallState) -> None:
        error = retry_state.outcome.exception() if retry_state.outcome else None
        if error and retry_state.attempt_number == 1:
            log_transient_error(error)
        if isinstance(error, StorageError):  # sets the `waiting_reason` of pending jobs
            with suppress(*TRANSIENT_ERRORS), backends.begin_write() as tx:
                record_event_time(tx, EventName.STORAGE_FAILED, min_interval=_RETRY_DELAY)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TRANSIENT_ERRORS),
        stop=tenacity.stop_after_delay(timeout_s),
        wait=tenacity.wait_fixed(_RETRY_DELAY),
        before_sleep=report_failure,
        reraise=True,
    )(operation)


def run_transaction_with_retry(
    backends: Backends,
    operation: Callable[[Transaction], T],
    *,
    timeout_s: float = _DEFAULT_TIMEOUT_S,
) -> T:
    """Run `operation` in a transaction. It must be idempotent: a successful commit can raise."""

    def run_transaction() -> T:
        with backends.begin_write() as tx:
            return operation(tx)

    return retry_on_transient_error(backends, run_transaction, timeout_s=timeout_s)
