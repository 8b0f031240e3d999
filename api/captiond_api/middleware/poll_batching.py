"""Batching of `GET /v1/jobs/{job_id}` polls, which compete with inference for CPU time.

Concurrent polls share one transaction. It starts after the last poll of the batch arrives, so no
response is stale. Batching runs ahead of routing, because FastAPI's routing and dependencies cost
more CPU time than the queries. A dependency added to the route must therefore be added here too.
Any poll that does not succeed falls through to the route, which builds the error response.
"""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import State
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from captiond_api.auth_failures import is_guessable
from captiond_api.dependencies import admit_caller, verify_key_lookup
from captiond_api.long_polling import parse_wait_preference
from captiond_api.routes import jobs
from captiond_core.accounts.keys import get_callers_by_key
from captiond_core.backends import TRANSIENT_ERRORS
from captiond_core.errors import CaptiondError
from captiond_core.ids import is_id
from captiond_core.jobs import queries as job_queries

# Applies only while polls overlap, so a single sequential client is never delayed.
_BATCH_INTERVAL_S = 0.04
[_JOB_ROUTE] = [
    route
    for route in jobs.router.routes
    if isinstance(route, Route) and route.endpoint is jobs.get_job
]


class _Poll(NamedTuple):
    key: str
    job_id: str
    request: Request


class _Batch(NamedTuple):
    polls: list[_Poll]
    response_bodies: asyncio.Task[list[str | None]]


class PollBatchingMiddleware:
    def __init__(self, app: ASGIApp, state: State) -> None:
        self._app = app
        self._state = state
        self._open_batch: _Batch | None = None
        self._in_flight_count = 0
        self._has_overlapping_polls = False
        self._next_batch_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        poll = _parse_poll(scope)
        if poll and (body := await self._submit_poll(poll)):
            scope.update(route=_JOB_ROUTE, path_params={"job_id": poll.job_id})
            return await Response(body, media_type="application/json")(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _submit_poll(self, poll: _Poll) -> str | None:
        """Return the response body, or None if the route must handle `poll`."""
        if not await self._state.health_checks.database.is_healthy():
            return None
        if self._open_batch is None:
            polls: list[_Poll] = []
            self._open_batch = _Batch(polls, asyncio.create_task(self._run_batch(polls)))
        polls, response_bodies = self._open_batch
        index = len(polls)
        polls.append(poll)
        self._has_overlapping_polls |= self._in_flight_count > 0
        self._in_flight_count += 1
        try:
            return (await response_bodies)[index]
        finally:
            self._in_flight_count -= 1

    async def _run_batch(self, polls: list[_Poll]) -> list[str | None]:
        await asyncio.sleep(self._next_batch_at - time.monotonic())
        interval_s = _BATCH_INTERVAL_S if self._has_overlapping_polls else 0
        self._next_batch_at = time.monotonic() + interval_s
        self._open_batch = None
        self._has_overlapping_polls = False
        return await run_in_threadpool(self._build_response_bodies, polls)

    def _build_response_bodies(self, polls: list[_Poll]) -> list[str | None]:
        bodies: list[str | None] = [None] * len(polls)
        keys = {poll.key for poll in polls}
        try:
            with self._state.backends.begin_read() as tx:
                callers = get_callers_by_key(tx, keys)
                if len(callers) < len(keys):
                    # `auth_limiter` has not counted this batch's invalid keys yet, so leave
                    # guessable keys to the route, which enforces the failure limit.
                    callers = {key: callers[key] for key in callers if not is_guessable(key)}
                lookups = {(callers[key], job_id) for key, job_id, _ in polls if key in callers}
                jobs_by_lookup = job_queries.get_jobs(tx, lookups)
        except (*TRANSIENT_ERRORS, ValueError):
            # ValueError: a job row fails validation, which must not fail the polls of other jobs.
            return bodies
        for index, (key, job_id, request) in enumerate(polls):
            caller = callers.get(key)
            if caller and (job := jobs_by_lookup.get((caller, job_id))):
                with suppress(CaptiondError):
                    admit_caller(request, verify_key_lookup(request, key, caller))
                    bodies[index] = job.model_dump_json()
        return bodies


def _parse_poll(scope: Scope) -> _Poll | None:
    """Return None unless `scope` is a job poll with a bearer key and no `Prefer: wait`."""
    match = scope.get("method") == "GET" and _JOB_ROUTE.path_regex.fullmatch(scope["path"])
    if not match or not is_id(match[1], "job"):
        return None
    request = Request(scope)
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme != "Bearer" or parse_wait_preference(request.headers.get("prefer")):
        return None
    return _Poll(key, match[1], request)
