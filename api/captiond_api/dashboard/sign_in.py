"""Sign-in, which exchanges an API key for a session cookie, and sign-out."""

import math
import re
from typing import Annotated
from urllib.parse import parse_qs

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from captiond_api.dashboard.rendering import PageRoute, render_page
from captiond_api.dependencies import (
    REQUIRE_DATABASE,
    SESSION_COOKIE,
    UseBackends,
    UseCaller,
    authenticate_key,
)
from captiond_api.request_body import stream_limited_body
from captiond_core.accounts import sessions
from captiond_core.accounts.keys import Caller
from captiond_core.backends import Backends
from captiond_core.errors import CaptiondError, ErrorCode

router = APIRouter(route_class=PageRoute, include_in_schema=False)

_MAX_FORM_BYTES = 2**14
_LOCAL_URL_PATTERN = re.compile(r"/(?![/\\])[!-~]*")


@router.get("/sign-in")
def show_sign_in_form(request: Request) -> Response:
    return render_page(request, "sign_in", error=None)


@router.post("/sign-in", dependencies=[REQUIRE_DATABASE])
async def sign_in(
    request: Request, backends: UseBackends, next_url: Annotated[str, Query(alias="next")] = "/"
) -> Response:
    if _is_cross_origin(request):  # prevents login CSRF
        raise CaptiondError(ErrorCode.FORBIDDEN, "Cross-origin sign-in is not allowed.")
    chunks = stream_limited_body(request, limit_bytes=_MAX_FORM_BYTES)
    body = b"".join([chunk async for chunk in chunks])
    key = parse_qs(body.decode(errors="replace")).get("key", [""])[0].strip()
    try:
        caller = await run_in_threadpool(authenticate_key, request, key)
    except CaptiondError as error:
        response = render_page(request, "sign_in", status_code=error.code.http_status, error=error)
        if error.retry_after_s is not None:
            response.headers["Retry-After"] = str(math.ceil(error.retry_after_s))
        return response
    session_token = await run_in_threadpool(_create_session, backends, caller)
    response = RedirectResponse(next_url if _LOCAL_URL_PATTERN.fullmatch(next_url) else "/", 303)
    response.set_cookie(
        SESSION_COOKIE,
        session_token,
        max_age=int(sessions.SESSION_TTL.total_seconds()),
        httponly=True,
        samesite="lax",
        # Behind a TLS-terminating proxy, only the Origin header has the browser's scheme.
        secure=request.headers.get("origin", str(request.url)).startswith("https:"),
    )
    return response


@router.post("/sign-out", status_code=204)
def sign_out(request: Request, response: Response, backends: UseBackends, _: UseCaller) -> None:
    with backends.begin_write() as tx:
        sessions.delete_session(tx, request.cookies.get(SESSION_COOKIE, ""))
    response.delete_cookie(SESSION_COOKIE)


def _create_session(backends: Backends, caller: Caller) -> str:
    with backends.begin_write() as tx:
        return sessions.create_session(tx, caller)


def _is_cross_origin(request: Request) -> bool:
    # Browsers send Sec-Fetch-Site only over TLS or to localhost, so fall back to Origin.
    if fetch_site := request.headers.get("sec-fetch-site"):
        return fetch_site not in {"same-origin", "none"}
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
