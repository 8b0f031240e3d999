"""Conversion of exceptions to error responses."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from captiond_core.backends import TRANSIENT_ERRORS, log_transient_error
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.schemas.health import ErrorResponse
from captiond_core.storage import StorageError
from captiond_core.validation import FieldError, format_validation_error

_MAX_VALIDATION_ERRORS = 5
_MAX_FIELD_CHARS = 200
_VALIDATION_MESSAGES = {"extra_forbidden": "Unknown field", "model_type": "Expected a JSON object"}
_CODES_BY_STATUS = {404: ErrorCode.NOT_FOUND, 405: ErrorCode.METHOD_NOT_ALLOWED}
_HANDLED_ERRORS = (
    CaptiondError,
    RequestValidationError,
    HTTPException,
    ClientDisconnect,
    *TRANSIENT_ERRORS,
)


def describe_errors(*codes: ErrorCode) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` of a route that can fail with `codes`."""
    names_by_status = defaultdict(list)
    for code in codes:
        names_by_status[code.http_status].append(f"`{code}`")
    return {
        status: {"model": ErrorResponse, "description": ", ".join(names)}
        for status, names in names_by_status.items()
    }


def build_misplaced_option_error(option_name: str) -> CaptiondError:
    reason = f'Send this option in the request body, as `options`: {{"{option_name}": …}}.'
    return CaptiondError(ErrorCode.INVALID_REQUEST, reason, field=option_name)


def build_validation_error(pydantic_errors: Sequence[Mapping[str, Any]]) -> CaptiondError:
    """Join `pydantic_errors` into one error, whose `field` is the first invalid field."""
    field_errors = []
    for pydantic_error in pydantic_errors[:_MAX_VALIDATION_ERRORS]:
        field, message = format_validation_error(pydantic_error, messages=_VALIDATION_MESSAGES)
        field_errors.append(FieldError(field[:_MAX_FIELD_CHARS] or "body", message))
    first_error, *remaining_errors = field_errors
    reason = " ".join([first_error.message, *map(str, remaining_errors)])
    return CaptiondError(ErrorCode.INVALID_REQUEST, reason, field=first_error.field)


def build_unavailable_error(backend_name: str) -> CaptiondError:
    return CaptiondError(
        ErrorCode.SERVICE_UNAVAILABLE, f"{backend_name} is unavailable or full.", retry_after_s=5
    )


def build_error_response(error: CaptiondError, scope: Scope) -> JSONResponse:
    scope["state"]["error_code"] = error.code  # read by RequestMetrics
    body = ErrorResponse(
        detail=error.message,
        code=error.code,
        field=error.field,
        request_id=scope["state"]["request_id"],
    )
    response = JSONResponse(body.model_dump(), error.code.http_status)
    if error.retry_after_s is not None:
        response.headers["Retry-After"] = str(math.ceil(error.retry_after_s))
    if error.code is ErrorCode.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def add_exception_handlers(app: FastAPI) -> None:
    async def handle_error(request: Request, error: Exception) -> JSONResponse:
        response = build_error_response(translate_error(error), request.scope)
        response.headers.update(getattr(error, "headers", None) or {})
        return response

    for error_class in _HANDLED_ERRORS:
        app.add_exception_handler(error_class, handle_error)


def translate_error(error: Exception) -> CaptiondError:
    """Convert an instance of `_HANDLED_ERRORS` to a `CaptiondError`."""
    match error:
        case CaptiondError():
            return error
        case RequestValidationError():
            # FastAPI starts `loc` with "query", "header" or "path".
            return build_validation_error(
                [
                    {**pydantic_error, "loc": pydantic_error["loc"][1:]}
                    for pydantic_error in error.errors()
                ]
            )
        case HTTPException():
            code = _CODES_BY_STATUS.get(error.status_code, ErrorCode.MALFORMED_REQUEST)
            return CaptiondError(code, f"{error.detail}. The routes are listed at /docs.")
        case ClientDisconnect():
            reason = "The client disconnected before the end of the request body."
            return CaptiondError(ErrorCode.MALFORMED_REQUEST, reason, field="body")
    log_transient_error(error)
    return build_unavailable_error("Storage" if isinstance(error, StorageError) else "The database")
