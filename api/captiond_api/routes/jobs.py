"""Job submission, queries and lifecycle."""

import time
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field

from captiond_api.dependencies import REJECT_QUERY_OPTIONS, REQUIRE_STORAGE, UseBackends, UseCaller
from captiond_api.errors import describe_errors
from captiond_api.long_polling import MAX_WAIT_S, parse_wait_preference, wait_for_job
from captiond_api.multipart import is_multipart, receive_uploads
from captiond_api.openapi import JOB_BODY
from captiond_api.pagination import (
    EXPORT_RESPONSES,
    ExportQuery,
    ItemPageQuery,
    PageQuery,
    build_export_response,
)
from captiond_api.request_body import parse_job_body, read_job_body, stream_upload_body
from captiond_core.accounts.keys import Caller
from captiond_core.backends import Backends
from captiond_core.bulk import queries as bulk_queries
from captiond_core.bulk.submit import accept_bulk_job
from captiond_core.errors import ErrorCode
from captiond_core.jobs import lifecycle
from captiond_core.jobs import queries as job_queries
from captiond_core.jobs.submit import Submission, accept_job
from captiond_core.schemas.items import ItemPage, ItemStatus
from captiond_core.schemas.jobs import JOB_ID_PATTERN, Job, JobPage, JobStatus

router = APIRouter(prefix="/v1/jobs", tags=["jobs"], responses=describe_errors(ErrorCode.NOT_FOUND))

Prefer = Annotated[
    str | None,
    Header(description=f"`wait=N` responds when the job ends, or after N ≤ {MAX_WAIT_S} seconds."),
]


class JobListQuery(PageQuery):
    cursor: str | None = Field(default=None, pattern=JOB_ID_PATTERN)
    status: JobStatus | None = None


class ItemListQuery(ItemPageQuery):
    status: ItemStatus | None = None


@router.post(
    "",
    status_code=202,
    openapi_extra=JOB_BODY,
    dependencies=[REQUIRE_STORAGE, REJECT_QUERY_OPTIONS],
    responses=describe_errors(
        ErrorCode.MALFORMED_REQUEST,
        ErrorCode.FORBIDDEN,
        ErrorCode.IDEMPOTENCY_CONFLICT,
        ErrorCode.SOURCE_BUSY,
        ErrorCode.INVALID_REQUEST,
        ErrorCode.UNSUPPORTED_OPTION,
        ErrorCode.SOURCE_UNAVAILABLE,
        ErrorCode.REQUEST_TOO_LARGE,
        ErrorCode.RATE_LIMITED,
        ErrorCode.QUOTA_EXCEEDED,
    ),
)
async def submit_job(
    request: Request,
    response: Response,
    backends: UseBackends,
    caller: UseCaller,
    prefer: Prefer = None,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
) -> Job:
    """Submit URLs or a source (JSON), or files (multipart). An invalid image fails its item."""
    settings = backends.settings
    if is_multipart(request):
        chunks = stream_upload_body(request, settings)
        async with receive_uploads(request, chunks, backends, file_field="files") as submission:
            job_id = await run_in_threadpool(
                accept_job, backends, caller, submission, idempotency_key
            )
    else:  # any other content type, because `curl -d` sends JSON as form-urlencoded
        body = await read_job_body(request, settings)
        job_id = await run_in_threadpool(
            _submit_json_job, backends, caller, body, str(request.base_url), idempotency_key
        )
    response.headers["Location"] = f"/v1/jobs/{job_id}"
    return await get_job(request, backends, caller, job_id, prefer)


@router.get("")
def list_jobs(
    backends: UseBackends, caller: UseCaller, query: Annotated[JobListQuery, Query()]
) -> JobPage:
    """List jobs, newest first."""
    with backends.begin_read() as tx:
        return job_queries.list_jobs(
            tx, caller, limit=query.limit, before_id=query.cursor, status=query.status
        )


@router.get("/{job_id}")
async def get_job(
    request: Request, backends: UseBackends, caller: UseCaller, job_id: str, prefer: Prefer = None
) -> Job:
    started_at = time.perf_counter()
    wait_s = parse_wait_preference(prefer)
    job = await wait_for_job(request, backends, caller, job_id, timeout_s=wait_s)
    if wait_s:  # RequestMetrics subtracts `long_poll_s` from the request duration
        request.state.long_poll_s = time.perf_counter() - started_at
    return job


@router.get("/{job_id}/items")
def list_items(
    backends: UseBackends, caller: UseCaller, job_id: str, query: Annotated[ItemListQuery, Query()]
) -> ItemPage:
    """List the job's items in submission order."""
    with backends.begin_read() as tx:
        return job_queries.list_items(
            tx,
            caller,
            job_id,
            limit=query.limit,
            start_position=int(query.cursor),
            status=query.status,
        )


@router.get("/{job_id}/export", response_class=StreamingResponse, responses=EXPORT_RESPONSES)
def export_items(
    backends: UseBackends, caller: UseCaller, job_id: str, query: Annotated[ExportQuery, Query()]
) -> StreamingResponse:
    """Stream all items. For a bulk job, stream every image currently in its source."""
    with backends.begin_read() as tx:
        job = job_queries.get_job_record(tx, caller, job_id)
    if job.bulk:
        pages = bulk_queries.iter_item_pages(backends.begin_read, job)
    else:
        pages = job_queries.iter_item_pages(backends.begin_read, caller, job_id)
    return build_export_response(pages, query.format, file_stem=job_id)


@router.post("/{job_id}/cancel")
def cancel_job(backends: UseBackends, caller: UseCaller, job_id: str) -> Job:
    """Cancel the pending items, and keep the finished items."""
    with backends.begin_write() as tx:
        return lifecycle.cancel_job(tx, caller, job_id)


@router.post("/{job_id}/pause")
def pause_job(backends: UseBackends, caller: UseCaller, job_id: str) -> Job:
    """Pause the job after its current batch."""
    with backends.begin_write() as tx:
        return lifecycle.pause_job(tx, caller, job_id)


@router.post("/{job_id}/resume")
def resume_job(backends: UseBackends, caller: UseCaller, job_id: str) -> Job:
    with backends.begin_write() as tx:
        return lifecycle.resume_job(tx, caller, job_id)


@router.post(
    "/{job_id}/retry",
    responses=describe_errors(
        ErrorCode.FORBIDDEN,
        ErrorCode.SOURCE_BUSY,
        ErrorCode.REQUEST_TOO_LARGE,
        ErrorCode.RATE_LIMITED,
        ErrorCode.QUOTA_EXCEEDED,
    ),
)
def retry_job(backends: UseBackends, caller: UseCaller, job_id: str) -> Job:
    """Retry the job's failed items."""
    with backends.begin_write() as tx:
        return lifecycle.retry_job(tx, caller, job_id, backends.settings)


@router.delete(
    "/{job_id}",
    status_code=204,
    dependencies=[REQUIRE_STORAGE],
    responses=describe_errors(ErrorCode.HAS_CORRECTIONS),
)
def delete_job(
    backends: UseBackends, caller: UseCaller, job_id: str, delete_corrections: bool = False
) -> None:
    """Delete the job, its uploads, and the captions that no other job uses."""
    lifecycle.delete_job_and_objects(
        backends, caller, job_id, delete_corrections=delete_corrections
    )


def _submit_json_job(
    backends: Backends, caller: Caller, body: bytearray, base_url: str, idempotency_key: str | None
) -> str:
    job_request = parse_job_body(body, backends.settings, base_url=base_url)
    if isinstance(job_request, Submission):
        return accept_job(backends, caller, job_request, idempotency_key)
    return accept_bulk_job(
        backends, caller, job_request, base_url=base_url, idempotency_key=idempotency_key
    )
