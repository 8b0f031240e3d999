"""The FastAPI application and its uvicorn server."""

import socket
from collections.abc import Callable
from ipaddress import ip_address

import uvicorn
from fastapi import Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from captiond_api.auth_failures import AuthFailureLimiter, check_key_lengths
from captiond_api.body_budget import BodyBudget
from captiond_api.connections import LISTEN_BACKLOG, LimitedServer
from captiond_api.dashboard import pages, sign_in
from captiond_api.dependencies import require_caller
from captiond_api.errors import add_exception_handlers, describe_errors
from captiond_api.health_checks import HealthChecks
from captiond_api.middleware.poll_batching import PollBatchingMiddleware
from captiond_api.middleware.request_context import RequestContextMiddleware
from captiond_api.middleware.request_metrics import RequestMetrics
from captiond_api.openapi import add_request_schemas
from captiond_api.rate_limit import RateLimiter
from captiond_api.routes import (
    captions,
    client_uploads,
    health,
    items,
    jobs,
    keys,
    metrics,
    models,
    schedules,
    sources,
    webhooks,
)
from captiond_core import __version__, broker
from captiond_core.backends import Backends
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.settings import Settings

_SHUTDOWN_TIMEOUT_S = 10
# A request sent while the server closes an idle connection is lost, so this must exceed the idle
# timeouts of clients and proxies: 5 s in httpx, 60 s in nginx and 120 s in Caddy.
_KEEP_ALIVE_TIMEOUT_S = 130
_AUTHENTICATED_ROUTERS = (
    jobs.router,
    captions.router,
    items.router,
    schedules.router,
    sources.router,
    client_uploads.router,
    models.router,
    webhooks.router,
    keys.router,
)


def create_app(
    backends: Backends, *, is_stopping: Callable[[], bool], is_loopback: bool = False
) -> FastAPI:
    # Users enter their API key at /docs, so FastAPIOffline serves its assets without a CDN.
    app: FastAPI = FastAPIOffline(
        title="captiond",
        summary="Self-hosted image captioning.",
        version=__version__,
        redoc_url=None,
    )
    app.state.backends = backends
    app.state.is_stopping = is_stopping
    app.state.health_checks = HealthChecks(backends)
    app.state.rate_limiter = RateLimiter(backends.settings)
    app.state.auth_limiter = AuthFailureLimiter(is_loopback=is_loopback)
    app.state.body_budget = BodyBudget(backends.settings)
    app.state.request_metrics = RequestMetrics(backends)
    app.add_middleware(PollBatchingMiddleware, state=app.state)
    app.add_middleware(
        RequestContextMiddleware,
        metrics=app.state.request_metrics,
        body_budget=app.state.body_budget,
    )
    if origins := backends.settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Content-Disposition", "Location", "Retry-After", "X-Request-Id"],
        )
    add_exception_handlers(app)
    add_request_schemas(app, _AUTHENTICATED_ROUTERS)
    app.mount("/static", StaticFiles(packages=[("captiond_api.dashboard", "static")]))
    app.include_router(sign_in.router)
    app.include_router(pages.router)
    app.include_router(health.router)
    app.include_router(metrics.router)
    for router in _AUTHENTICATED_ROUTERS:
        app.include_router(
            router,
            dependencies=[Depends(require_caller)],
            responses=describe_errors(
                ErrorCode.UNAUTHORIZED,
                ErrorCode.INVALID_REQUEST,
                ErrorCode.RATE_LIMITED,
                ErrorCode.SERVICE_UNAVAILABLE,
            ),
        )
    return app


def create_listener(settings: Settings) -> socket.socket:
    """Bind the API's socket. Connections queue in its backlog until `serve_forever` runs."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server(
            (settings.host, settings.port), family=family, backlog=LISTEN_BACKLOG
        )
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise CaptiondError(
            ErrorCode.BAD_CONFIGURATION,
            f"Cannot listen on {settings.host} port {settings.port}: {reason}. "
            "Choose another address with --host or --port.",
        ) from None
    if not _is_loopback(listener):
        try:
            check_key_lengths(settings)
        except CaptiondError:
            listener.close()
            raise
    # asyncio sets TCP_NODELAY only on sockets that it creates. Nagle buffering would add 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def serve_forever(backends: Backends, listener: socket.socket) -> None:
    """Serve requests. On the main thread, stop at SIGINT or SIGTERM and re-raise the signal."""
    app = create_app(
        backends, is_stopping=lambda: server.should_exit, is_loopback=_is_loopback(listener)
    )
    # Connect to the broker now, so that the first job submission does not wait for it.
    backends.notify_queue(broker.SWEEP)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_S,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
    )
    server: uvicorn.Server = LimitedServer(config)
    try:
        server.run([listener])
    finally:
        app.state.request_metrics.flush_deltas()
