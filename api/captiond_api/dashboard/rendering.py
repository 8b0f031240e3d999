"""Template rendering, security headers and error pages."""

from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from captiond_api.dashboard.filters import FILTERS
from captiond_api.dependencies import SESSION_COOKIE
from captiond_api.errors import translate_error
from captiond_core import __version__
from captiond_core.accounts.sessions import derive_csrf_token
from captiond_core.backends import TRANSIENT_ERRORS
from captiond_core.errors import CaptiondError, ErrorCode

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' blob:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= FILTERS
_TEMPLATES.globals["version"] = __version__


def render_page(
    request: Request, template_name: str, *, status_code: int = 200, **context: Any
) -> Response:
    def build_url(**overrides: object) -> str:
        """Return the current URL with `overrides` in its query. None removes a parameter."""
        parameters = {**request.query_params, **overrides}
        query = {name: value for name, value in parameters.items() if value not in (None, "")}
        return f"{request.url.path}?{urlencode(query)}".removesuffix("?")

    session_token = request.cookies.get(SESSION_COOKIE)
    html = _TEMPLATES.get_template(f"{template_name}.html").render(
        context,
        caller=getattr(request.state, "caller", None),
        csrf_token=session_token and derive_csrf_token(session_token),
        path=request.url.path,
        query=request.query_params,
        build_url=build_url,
    )
    return HTMLResponse(html, status_code, _PAGE_HEADERS)


class PageRoute(APIRoute):
    """A route that responds to an error with an HTML page, or with a redirect to sign in."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        default_handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            try:
                return await default_handler(request)
            except (CaptiondError, RequestValidationError, *TRANSIENT_ERRORS) as exception:
                error = translate_error(exception)
            if error.code is ErrorCode.UNAUTHORIZED:
                return _redirect_to_sign_in(request)
            return render_page(request, "error", status_code=error.code.http_status, error=error)

        return handle_request


def _redirect_to_sign_in(request: Request) -> Response:
    current_url = f"{request.url.path}?{request.url.query}".removesuffix("?")
    if request.method == "GET" and current_url != "/":
        return RedirectResponse(f"/sign-in?{urlencode({'next': current_url})}", 303)
    return RedirectResponse("/sign-in", 303)
