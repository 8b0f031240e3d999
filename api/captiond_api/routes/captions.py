"""Synchronous captioning of one image."""

import time
from dataclasses import replace

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool

from captiond_api.dependencies import (
    REJECT_QUERY_OPTIONS,
    REQUIRE_STORAGE,
    UseBackends,
    UseCaller,
    UseHealthChecks,
)
from captiond_api.errors import describe_errors
from captiond_api.long_polling import wait_for_job
from captiond_api.multipart import is_multipart, receive_uploads
from captiond_api.openapi import CAPTION_BODY
from captiond_api.request_body import stream_limited_body
from captiond_core.accounts.keys import Caller
from captiond_core.backends import Backends
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.jobs import lifecycle
from captiond_core.jobs import queries as job_queries
from captiond_core.jobs.submit import Submission, accept_job
from captiond_core.schemas.items import CaptionResponse
from captiond_core.schemas.jobs import Job
from captiond_core.workers.registry import WorkerRegistry

router = APIRouter(prefix="/v1", tags=["captions"])

_FORM_OVERHEAD_BYTES = 2**20
_RETRY_AFTER_S = 5
_BROKER_CHECK_DELAY_S = 3


@router.post(
    "/captions",
    openapi_extra=CAPTION_BODY,
    dependencies=[REQUIRE_STORAGE, REJECT_QUERY_OPTIONS],
    responses=describe_errors(
        ErrorCode.EMPTY_FILE,
        ErrorCode.MALFORMED_REQUEST,
        ErrorCode.FILE_TOO_LARGE,
        ErrorCode.TOO_MANY_PIXELS,
        ErrorCode.REQUEST_TOO_LARGE,
        ErrorCode.UNSUPPORTED_FORMAT,
        ErrorCode.UNSUPPORTED_MEDIA_TYPE,
        ErrorCode.UNDECODABLE_IMAGE,
        ErrorCode.INVALID_REQUEST,
        ErrorCode.UNSUPPORTED_OPTION,
        ErrorCode.MODEL_UNAVAILABLE,
        ErrorCode.SERVICE_UNAVAILABLE,
    ),
)
async def caption_image(
    request: Request, backends: UseBackends, caller: UseCaller, health_checks: UseHealthChecks
) -> CaptionResponse:
    """Caption one uploaded image, with priority over queued jobs."""
    started_at = time.perf_counter()
    if not is_multipart(request):
        reason = "Send multipart/form-data, with the file in the field `image`."
        raise CaptiondError(ErrorCode.UNSUPPORTED_MEDIA_TYPE, reason, field="Content-Type")
    limit_bytes = backends.settings.max_image_bytes + _FORM_OVERHEAD_BYTES
    body = stream_limited_body(
        request, limit_bytes=limit_bytes, limit_name="CAPTIOND_MAX_IMAGE_BYTES"
    )
    async with receive_uploads(request, body, backends, file_field="image") as submission:
        job_id = await run_in_threadpool(_submit_interactive_job, backends, caller, submission)
    timeout_s = backends.settings.caption_timeout_seconds
    initial_wait_s = min(_BROKER_CHECK_DELAY_S, timeout_s)
    job = await wait_for_job(request, backends, caller, job_id, timeout_s=initial_wait_s)
    # Skip the remaining timeout if the broker is down, because no worker is notified of the job.
    if not job.is_finished and await health_checks.broker.is_healthy():
        remaining_wait_s = timeout_s - initial_wait_s
        job = await wait_for_job(request, backends, caller, job_id, timeout_s=remaining_wait_s)
    request_id = request.state.request_id
    return await run_in_threadpool(_build_response, backends, caller, job, started_at, request_id)


def _submit_interactive_job(backends: Backends, caller: Caller, submission: Submission) -> str:
    if len(submission.items) > 1:
        message = "Send one file. Use /v1/jobs for multiple files."
        raise CaptiondError(ErrorCode.INVALID_REQUEST, message, field="image")
    if error := submission.items[0].error:
        raise error
    options = submission.fields.options
    default_model = backends.settings.model
    with backends.begin_read() as tx:
        registry = WorkerRegistry(tx)
    registry.validate_options(options, default_model=default_model)
    if reason := registry.get_unavailable_reason(options.model or default_model):
        raise CaptiondError(ErrorCode.MODEL_UNAVAILABLE, reason, retry_after_s=_RETRY_AFTER_S)
    return accept_job(backends, caller, replace(submission, interactive=True))


def _build_response(
    backends: Backends, caller: Caller, job: Job, started_at: float, request_id: str
) -> CaptionResponse:
    """Return the caption of `job`. If it has none, delete `job` and raise."""
    with backends.begin_read() as tx:
        [item] = job_queries.list_items(tx, caller, job.id, limit=1).items
        if item.caption is not None and item.confidence is not None:
            capabilities = WorkerRegistry(tx).get_capabilities(item.model)
            return CaptionResponse(
                caption=item.caption,
                confidence=item.confidence,
                truncated=item.truncated,
                candidates=item.candidates,
                trace=item.trace,
                cached=item.cached,
                decode_strategy=capabilities.get_decode_strategy(job.options),
                model_version=job_queries.get_model_version(tx, job.id),
                latency_ms=round((time.perf_counter() - started_at) * 1000, 1),
                job_id=job.id,
                request_id=request_id,
            )
    # An error response has no job id, so the caller could not delete the job later.
    lifecycle.delete_job_and_objects(backends, caller, job.id)
    if item.error is not None:
        raise CaptiondError(ErrorCode(item.error.code), item.error.message)
    raise CaptiondError(
        ErrorCode.MODEL_UNAVAILABLE,
        "Timed out waiting for a worker to caption the image. Retry, or submit it to /v1/jobs.",
        retry_after_s=_RETRY_AFTER_S,
    )
