"""Long polling, as requested by the `Prefer: wait=N` header."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from captiond_core.accounts.keys import Caller
from captiond_core.backends import Backends
from captiond_core.ids import get_id_age_s
from captiond_core.jobs import queries as job_queries
from captiond_core.schemas.jobs import Job

MAX_WAIT_S = 60
_MIN_POLL_INTERVAL_S = 0.01
_MAX_POLL_INTERVAL_S = 0.5
_WAIT_PREFERENCE = re.compile(r'(?:^|,)\s*wait\s*=\s*"?(\d{1,9})', re.IGNORECASE | re.ASCII)


def parse_wait_preference(prefer_header: str | None) -> int:
    """Return the requested wait in seconds. RFC 7240 requires ignoring unknown preferences."""
    match = _WAIT_PREFERENCE.search(prefer_header or "")
    return min(int(match[1]), MAX_WAIT_S) if match else 0


async def wait_for_job(
    request: Request, backends: Backends, caller: Caller, job_id: str, *, timeout_s: float
) -> Job:
    """Wait up to `timeout_s` for job `job_id` to finish, and return its current state."""

    def is_finished() -> bool:
        with backends.begin_read() as tx:
            return job_queries.get_job_record(tx, caller, job_id).finished_at is not None

    def read_job() -> Job:
        with backends.begin_read() as tx:
            return job_queries.get_job(tx, caller, job_id)

    if timeout_s > 0:
        # The request body is no longer in memory, so release its reservation before waiting.
        request.app.state.body_budget.release_bytes(request.scope)
        with backends.job_notifier.subscribe(job_id) as wakeup:
            await wait_until(
                request, is_finished, timeout_s=timeout_s, age_s=get_id_age_s(job_id), wakeup=wakeup
            )
    return await run_in_threadpool(read_job)


async def wait_until(
    request: Request,
    condition: Callable[[], bool],
    *,
    timeout_s: float,
    age_s: float = 0,
    wakeup: asyncio.Event | None = None,
) -> None:
    """Poll until `condition` is true, `timeout_s` elapses, or a disconnect or shutdown occurs.

    `wakeup` signals that `condition` may have changed. Without it, the poll interval grows with
    the operation's age, starting from `age_s`: low latency for short jobs, low CPU for long ones.
    """
    started_at = time.monotonic()
    while (elapsed_s := time.monotonic() - started_at) < timeout_s:
        if await run_in_threadpool(condition):
            break
        if request.app.state.is_stopping() or await request.is_disconnected():
            break
        max_interval_s = min(_MAX_POLL_INTERVAL_S, timeout_s - elapsed_s)
        if wakeup is None:
            interval_s = max((age_s + elapsed_s) / 20, _MIN_POLL_INTERVAL_S)
            await asyncio.sleep(min(interval_s, max_interval_s))
        else:
            with suppress(TimeoutError):
                await asyncio.wait_for(wakeup.wait(), max_interval_s)
            wakeup.clear()
