"""The Prometheus metrics endpoint."""

import asyncio
import secrets

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from captiond_api.dependencies import (
    BearerKey,
    UseBackends,
    UseHealthChecks,
    admit_caller,
    authenticate_key,
)
from captiond_api.errors import describe_errors
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.monitoring import prometheus

router = APIRouter(tags=["health"])


def _require_metrics_access(request: Request, backends: UseBackends, key: BearerKey) -> None:
    token = backends.settings.metrics_token
    if token and secrets.compare_digest(key.encode(), token.get_secret_value().encode()):
        request.app.state.auth_limiter.check_attempt(request.scope, key, is_valid=True)
        return
    if not admit_caller(request, authenticate_key(request, key)).admin:
        raise CaptiondError(ErrorCode.FORBIDDEN, "Send an admin key or CAPTIOND_METRICS_TOKEN.")


@router.get(
    "/metrics",
    response_class=Response,
    dependencies=[Depends(_require_metrics_access)],
    responses={200: {"content": {"text/plain": {}}}}
    | describe_errors(
        ErrorCode.UNAUTHORIZED,
        ErrorCode.FORBIDDEN,
        ErrorCode.RATE_LIMITED,
        ErrorCode.SERVICE_UNAVAILABLE,
    ),
)
async def get_metrics(
    request: Request, backends: UseBackends, health_checks: UseHealthChecks
) -> Response:
    """Return the metrics of the whole service. Every API process returns the same values."""
    is_storage_up, is_broker_up = await asyncio.gather(
        health_checks.storage.is_healthy(), health_checks.broker.is_healthy()
    )

    def render_metrics() -> bytes:
        request.app.state.request_metrics.flush_deltas()
        with backends.begin_read() as tx:
            return prometheus.render_metrics(
                tx,
                backends.settings,
                is_up_by_dependency={"storage": is_storage_up, "broker": is_broker_up},
            )

    return Response(await run_in_threadpool(render_metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)
