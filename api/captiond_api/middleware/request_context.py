"""Request ids, access logs, request metrics and responses to unhandled exceptions."""

import asyncio
import re
import secrets
import time

import structlog
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from captiond_api.body_budget import BodyBudget
from captiond_api.errors import build_error_response
from captiond_api.middleware.request_metrics import RequestMetrics
from captiond_core.errors import CaptiondError, ErrorCode

log = structlog.get_logger()

_REQUEST_ID_PATTERN = re.compile(r"[A-Za-z0-9._:-]{1,128}")
_PROBE_PATHS = {"/healthz", "/readyz", "/metrics"}


class RequestContextMiddleware:
    def __init__(self, app: ASGIApp, metrics: RequestMetrics, body_budget: BodyBudget) -> None:
        self._app = app
        self._metrics = metrics
        self._body_budget = body_budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = Headers(scope=scope).get("x-request-id", "")
        if not _REQUEST_ID_PATTERN.fullmatch(request_id):
            request_id = f"req_{secrets.token_hex(8)}"
        scope.setdefault("state", {})["request_id"] = request_id
        started_at = time.perf_counter()
        status_code = None

        async def send_message(message: Message) -> None:
            nonlocal status_code
            if message["type"] == "http.response.start":
                status_code = message["status"]
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        with structlog.contextvars.bound_contextvars(request_id=request_id):
            try:
                await self._app(scope, receive, send_message)
            except asyncio.CancelledError:  # the graceful shutdown timeout has expired
                if status_code is None:
                    error = CaptiondError(
                        ErrorCode.SERVICE_UNAVAILABLE, "The service is stopping.", retry_after_s=5
                    )
                    await build_error_response(error, scope)(scope, receive, send_message)
            except Exception:
                if status_code is not None:
                    raise  # uvicorn aborts the connection, so the client detects the truncation
                log.exception("A request crashed")
                error = CaptiondError(
                    ErrorCode.INTERNAL_ERROR, "Internal error. See the service's log for details."
                )
                await build_error_response(error, scope)(scope, receive, send_message)
            finally:
                self._body_budget.release_bytes(scope)
            self._record_request(scope, status_code, duration_s=time.perf_counter() - started_at)
        return None

    def _record_request(self, scope: Scope, status_code: int | None, *, duration_s: float) -> None:
        log_fields = {
            "method": scope["method"],
            "path": scope["path"],
            "status": status_code,
            "ms": round(duration_s * 1000, 1),
        }
        if job_id := scope.get("path_params", {}).get("job_id"):
            log_fields["job_id"] = job_id
        if scope["path"] in _PROBE_PATHS:
            log.debug("Request", **log_fields)
        else:
            log.info("Request", **log_fields)
            self._metrics.record_request(scope, status_code, duration_s=duration_s)
