"""Liveness and readiness probes, which require no API key."""

from contextlib import suppress

from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool

from captiond_api.dependencies import (
    REQUIRE_DATABASE,
    REQUIRE_STORAGE,
    UseBackends,
    UseHealthChecks,
)
from captiond_api.errors import describe_errors
from captiond_core import __version__
from captiond_core.backends import TRANSIENT_ERRORS, Backends
from captiond_core.errors import ErrorCode
from captiond_core.schemas.health import Health, Readiness
from captiond_core.workers.registry import WorkerRegistry

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def get_health(backends: UseBackends, health_checks: UseHealthChecks) -> Health:
    """Return 200 while the process runs, and report whether the default model is loaded."""
    model_version = None
    if await health_checks.database.is_healthy():
        model_version = await run_in_threadpool(_get_loaded_model_version, backends)
    return Health(
        model_loaded=model_version is not None, model_version=model_version, api_version=__version__
    )


@router.get(
    "/readyz",
    dependencies=[REQUIRE_DATABASE, REQUIRE_STORAGE],
    responses=describe_errors(ErrorCode.SERVICE_UNAVAILABLE),
)
async def get_readiness() -> Readiness:
    """Return 200 if the database and storage, which job submission requires, are available."""
    return Readiness()


def _get_loaded_model_version(backends: Backends) -> str | None:
    default_model = backends.settings.model
    with suppress(*TRANSIENT_ERRORS), backends.begin_read() as tx:
        model = WorkerRegistry(tx).describe_model(default_model, default_model=default_model)
        return model.version if model.status == "ready" else None
    return None
