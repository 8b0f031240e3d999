"""A progress bar on stderr, shown only if stderr is a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

_STATUS_LOG_DELAY_S = 10


class _RateColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.speed:.1f}/s" if task.speed else "", style="progress.data.speed")


@contextmanager
def open_progress_bar() -> Iterator[Callable[[int, int, str], None]]:
    """Yield a function that takes the completed count, the total and a status message.

    Without a terminal, a status is printed once it has persisted for `_STATUS_LOG_DELAY_S`, so
    that the log shows why a run is stalled.
    """
    previous_status = ""
    status_changed_at = time.monotonic()

    def update_progress(completed_count: int, total_count: int, status_message: str) -> None:
        nonlocal previous_status, status_changed_at
        if (total_count or None) != progress.tasks[0].total:  # restart the rate estimate
            progress.reset(task_id, total=total_count, completed=completed_count)
        progress.update(task_id, completed=completed_count, description=status_message)
        now = time.monotonic()
        if status_message != previous_status:
            previous_status = status_message
            status_changed_at = now
        elif status_message and progress.disable and now - status_changed_at > _STATUS_LOG_DELAY_S:
            status_changed_at = float("inf")  # print each status once
            print(status_message, file=sys.stderr, flush=True)

    with Progress(
        BarColumn(),
        MofNCompleteColumn(),
        _RateColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        disable=not sys.stderr.isatty(),
        redirect_stdout=sys.stdout.isatty(),  # piped data must stay on stdout
        refresh_per_second=2,
        speed_estimate_period=120,  # results arrive in batches
        transient=True,
    ) as progress:
        task_id = progress.add_task("", total=None)
        yield update_progress
