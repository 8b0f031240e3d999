"""Callbacks through which long-running operations report messages and progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

ProgressCallback = Callable[[int, int, str], None]  # completed count, total count, description


@dataclass(frozen=True)
class Reporter:
    log_message: Callable[[str], None]
    open_progress: Callable[[], AbstractContextManager[ProgressCallback]]


def ignore_progress(completed_count: int, total_count: int, description: str) -> None:
    pass


NULL_REPORTER = Reporter(lambda _: None, lambda: nullcontext(ignore_progress))
