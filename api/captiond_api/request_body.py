"""Size-limited request bodies.

Routes do not use FastAPI's body parameters. Those read the body before authentication and with no
size limit, require a JSON content type, which `curl -d` does not send, and accept NaN.
"""

from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from fastapi import Depends, Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from captiond_api.errors import build_validation_error
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.jobs.submit import (
    NewItem,
    Submission,
    build_too_many_items_error,
    generate_job_id,
)
from captiond_core.schemas.bulk import SourceRequest
from captiond_core.schemas.jobs import JobRequest
from captiond_core.settings import Settings

ModelT = TypeVar("ModelT", bound=BaseModel)

_MAX_SMALL_JSON_BYTES = 2**17
_MAX_VALUES_PER_ITEM = 24  # the fields of an image object, plus a margin for commas in its URL


async def stream_limited_body(
    request: Request, *, limit_bytes: int, limit_name: str = "this route's limit"
) -> AsyncIterator[bytes]:
    too_large_error = CaptiondError(
        ErrorCode.REQUEST_TOO_LARGE,
        f"The request body exceeds {limit_bytes:,} bytes ({limit_name}).",
        field="body",
    )
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise too_large_error
    received_bytes = 0
    async for chunk in request.stream():
        received_bytes += len(chunk)
        if received_bytes > limit_bytes:
            raise too_large_error
        yield chunk


def stream_upload_body(request: Request, settings: Settings) -> AsyncIterator[bytes]:
    return stream_limited_body(
        request, limit_bytes=settings.max_upload_bytes, limit_name="CAPTIOND_MAX_UPLOAD_BYTES"
    )


async def read_job_body(request: Request, settings: Settings) -> bytearray:
    # A parsed JSON value takes far more memory than its text, so limit the value count too.
    remaining_value_count = (
        settings.max_job_items * _MAX_VALUES_PER_ITEM + settings.max_metadata_bytes
    )
    chunks = stream_limited_body(
        request, limit_bytes=settings.max_json_bytes, limit_name="CAPTIOND_MAX_JSON_BYTES"
    )
    body = bytearray()
    try:
        async for chunk in chunks:
            remaining_value_count -= sum(map(chunk.count, b",[{"))
            if remaining_value_count < 0:
                raise build_too_many_items_error(settings)
            request.app.state.body_budget.reserve_bytes(request, len(body) + len(chunk))
            body += chunk
    except Exception:
        body.clear()  # the traceback would retain `body` after `body_budget` releases it
        raise
    return body


def parse_job_body(
    body: bytearray, settings: Settings, *, base_url: str
) -> Submission | SourceRequest:
    """Parse `body` and clear it, because the route still references it during a long poll."""
    try:
        payload = _parse_json(body)
    finally:
        body.clear()
    if isinstance(payload, dict) and "source" in payload:
        return validate_model(SourceRequest, payload)
    images = payload.get("images") if isinstance(payload, dict) else None
    if isinstance(images, list) and len(images) > settings.max_job_items:
        raise build_too_many_items_error(settings)
    job_request = validate_model(JobRequest, payload)
    items = [NewItem.from_url(image) for image in job_request.images]
    return Submission(job_id=generate_job_id(), fields=job_request, items=items, base_url=base_url)


class JsonBodyReader:
    """A dependency that reads a small JSON body as `model`. An empty body is read as `{}`."""

    def __init__(self, model: type[BaseModel]) -> None:
        self.model = model

    async def __call__(self, request: Request) -> BaseModel:
        body = bytearray()
        async for chunk in stream_limited_body(request, limit_bytes=_MAX_SMALL_JSON_BYTES):
            request.app.state.body_budget.reserve_bytes(request, len(body) + len(chunk))
            body += chunk
        return validate_model(self.model, _parse_json(body) if body.strip() else {})


def read_json_body(model: type[BaseModel]) -> Any:
    """Declare a route's body parameter: `body: Annotated[Model, read_json_body(Model)]`."""
    return Depends(JsonBodyReader(model))


def _parse_json(body: bytearray) -> Any:
    try:
        return from_json(bytes(body).removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        reason = f"Invalid JSON: {error}."
        raise CaptiondError(ErrorCode.MALFORMED_REQUEST, reason, field="body") from None


def validate_model(model: type[ModelT], payload: Any) -> ModelT:
    try:
        return model.model_validate(payload)
    except ValidationError as error:
        raise build_validation_error(error.errors(include_input=False, include_url=False)) from None
