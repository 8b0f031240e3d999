"""FastAPI dependencies: backends, health checks and authentication."""

from hmac import compare_digest
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from captiond_api.errors import build_misplaced_option_error, build_unavailable_error
from captiond_api.health_checks import HealthChecks
from captiond_core.accounts import sessions
from captiond_core.accounts.keys import Caller, get_key_caller
from captiond_core.backends import Backends
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.schemas.options import Options

SESSION_COOKIE = "captiond_session"


async def _get_backends(request: Request) -> Backends:
    backends: Backends = request.app.state.backends
    return backends


async def _get_health_checks(request: Request) -> HealthChecks:
    health_checks: HealthChecks = request.app.state.health_checks
    return health_checks


UseBackends = Annotated[Backends, Depends(_get_backends)]
UseHealthChecks = Annotated[HealthChecks, Depends(_get_health_checks)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


async def _require_database(request: Request) -> None:
    if not await request.app.state.health_checks.database.is_healthy():
        raise build_unavailable_error("The database")


async def _require_storage(request: Request) -> None:
    if not await request.app.state.health_checks.storage.is_healthy():
        raise build_unavailable_error("Storage")


async def _reject_query_options(request: Request) -> None:
    """Reject caption options in the query string, which would otherwise be silently ignored."""
    for option_name in request.query_params.keys() & Options.model_fields:
        raise build_misplaced_option_error(option_name)


REQUIRE_DATABASE = Depends(_require_database)
REQUIRE_STORAGE = Depends(_require_storage)
REJECT_QUERY_OPTIONS = Depends(_reject_query_options)


async def _get_bearer_key(request: Request, bearer: _Bearer) -> str:
    if bearer is None:
        raise CaptiondError(
            ErrorCode.UNAUTHORIZED, "Send an API key as `Authorization: Bearer KEY`."
        )
    await _require_database(request)  # the key lookup would block during an outage
    return bearer.credentials.strip()


BearerKey = Annotated[str, Depends(_get_bearer_key)]


async def _get_optional_bearer_key(request: Request, bearer: _Bearer) -> str | None:
    """Return the bearer key, or None if the request has only a session cookie."""
    if bearer is not None or SESSION_COOKIE not in request.cookies:
        return await _get_bearer_key(request, bearer)
    await _require_database(request)
    return None


def require_caller(
    request: Request, key: Annotated[str | None, Depends(_get_optional_bearer_key)]
) -> Caller:
    caller = _authenticate_session(request) if key is None else authenticate_key(request, key)
    return admit_caller(request, caller)


UseCaller = Annotated[Caller, Depends(require_caller)]


def authenticate_key(request: Request, key: str) -> Caller:
    with request.app.state.backends.begin_read() as tx:
        caller = get_key_caller(tx, key)
    return verify_key_lookup(request, key, caller)


def verify_key_lookup(request: Request, key: str, caller: Caller | None) -> Caller:
    """Return `caller`, the result of looking up `key`.

    Raise if it is None or the client has exceeded the limit on authentication failures.
    """
    request.app.state.auth_limiter.check_attempt(request.scope, key, is_valid=caller is not None)
    if caller is None:
        raise CaptiondError(ErrorCode.UNAUTHORIZED, "The API key is unknown or has been revoked.")
    return caller


def admit_caller(request: Request, caller: Caller) -> Caller:
    """Apply the per-key rate limit, and record `caller` in the request state."""
    request.app.state.rate_limiter.enforce_limit(caller.key_id)
    request.scope["state"].update(caller=caller, key_id=caller.key_id)
    return caller


def _authenticate_session(request: Request) -> Caller:
    session_token = request.cookies[SESSION_COOKIE]
    with request.app.state.backends.begin_read() as tx:
        caller = sessions.authenticate_session(tx, session_token)
    if caller is None:
        raise CaptiondError(ErrorCode.UNAUTHORIZED, "The session has expired. Sign in again.")
    if request.method != "GET":
        csrf_token = request.headers.get("x-csrf-token", "")
        expected_csrf_token = sessions.derive_csrf_token(session_token)
        if not compare_digest(csrf_token.encode(), expected_csrf_token.encode()):
            raise CaptiondError(
                ErrorCode.FORBIDDEN, "The CSRF token is missing or invalid. Reload the page."
            )
    return caller
