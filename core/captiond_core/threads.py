"""Background work on daemon threads, so that a blocked call cannot prevent the process's exit."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

import structlog

from captiond_core.backends import TRANSIENT_ERRORS, log_transient_error

log = structlog.get_logger()

T = TypeVar("T")


def run_in_thread(function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # a thread cannot be cancelled

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


def start_periodic_task(function: Callable[[], None], *, interval_s: float) -> Callable[[], None]:
    """Call `function` every `interval_s`, logging its errors. Return a function that stops it."""
    stop_event = threading.Event()

    def run_loop() -> None:
        while not stop_event.wait(interval_s):
            try:
                with suppress_transient_errors():
                    function()
            except Exception:
                log.exception("A background task crashed")

    run_in_thread(run_loop)
    return stop_event.set


@contextmanager
def renew_lease_in_background(renew_lease: Callable[[], None], *, lease_s: float) -> Iterator[None]:
    """Call `renew_lease` four times every `lease_s` seconds while the block runs."""
    stop_renewal = start_periodic_task(renew_lease, interval_s=lease_s / 4)
    try:
        yield
    finally:
        stop_renewal()


@contextmanager
def suppress_transient_errors() -> Iterator[None]:
    try:
        yield
    except TRANSIENT_ERRORS as error:
        log_transient_error(error)
