"""Server discovery, and HTTP requests with retries."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, count, repeat
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_before_delay,
    wait_random_exponential,
)

from captiond_core.schemas.base import Page
from captiond_core.schemas.health import ErrorResponse
from captiond_core.settings import KEY_FILE, URL_FILE, Settings
from captiond_core.urls import mask_url_password

T = TypeVar("T")
ResponseT = TypeVar("ResponseT", bound=BaseModel)
PageT = TypeVar("PageT", bound=Page)

_INITIAL_PAGE_SIZES = (32, 256)  # most callers read only the first page
_MAX_PAGE_SIZE = 1000
_BACKOFF = wait_random_exponential(multiplier=0.5, min=0.1, max=10)


class ApiError(Exception):
    """An error response from the service. `status` is None if no response was received."""

    def __init__(
        self,
        detail: str,
        *,
        code: str,
        field: str | None = None,
        status: int | None = None,
        request_id: str | None = None,
        retry_after_s: int | None = None,
    ) -> None:
        detail = mask_url_password(detail)  # CAPTIOND_URL may contain a proxy's password
        super().__init__(detail)
        self.detail = detail
        self.code = code
        self.field = field
        self.status = status
        self.request_id = request_id
        self.retry_after_s = retry_after_s

    @property
    def reason(self) -> str:
        """`detail` without the prefix that names `field`."""
        return self.detail.removeprefix(f"{self.field}: ") if self.field else self.detail


class Connection:
    def __init__(self, url: str | None, api_key: str | None, retry_timeout_s: float) -> None:
        self._retry_timeout_s = retry_timeout_s
        settings = Settings()
        self.url, is_local = resolve_server_url(settings, url)
        if api_key is None and settings.api_key is not None:
            api_key = settings.api_key.get_secret_value()
        if api_key is None and is_local:  # never send the local admin key to another server
            api_key = _read_optional_file(settings.home / KEY_FILE)
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(120, connect=10),
            trust_env=not self.url.startswith("http://127.0.0.1:") and not is_local,  # no proxy
        )

    def close(self) -> None:
        self._http.close()

    def request_model(
        self,
        response_type: type[ResponseT],
        method: str,
        path: str,
        *,
        idempotent: bool = False,
        **request_options: Any,
    ) -> ResponseT:
        """Send a request and parse its response as `response_type`. GET is always idempotent."""

        def send_request() -> ResponseT:
            with self.stream_response(method, path, **request_options) as response:
                try:
                    return response_type.model_validate_json(response.read())
                except ValidationError:
                    raise self._build_api_error(response) from None

        return self.call_with_retry(send_request, idempotent=idempotent or method == "GET")

    def iter_pages(
        self, page_type: type[PageT], path: str, *, cursor: str | None = None, **filters: Any
    ) -> Iterator[PageT]:
        for limit in chain(_INITIAL_PAGE_SIZES, repeat(_MAX_PAGE_SIZE)):
            params = drop_none_values(limit=limit, cursor=cursor, **filters)
            page = self.request_model(page_type, "GET", path, params=params)
            yield page
            if (cursor := page.next_cursor) is None:
                return

    def delete_resource(self, path: str, **params: bool) -> None:
        attempt_indices = count()

        def send_request() -> None:
            is_retry = next(attempt_indices) > 0
            try:
                self.send_request_once("DELETE", path, params=params)
            except ApiError as error:
                # A 404 on a retry means that an earlier attempt deleted the resource.
                if not (is_retry and error.status == 404):
                    raise

        self.call_with_retry(send_request)

    def send_request_with_retry(self, method: str, path: str, **request_options: Any) -> None:
        """Send an idempotent request whose response has no body."""
        self.call_with_retry(partial(self.send_request_once, method, path, **request_options))

    def send_request_once(self, method: str, path: str, **request_options: Any) -> None:
        with self.stream_response(method, path, **request_options):
            pass

    def call_with_retry(self, function: Callable[[], T], *, idempotent: bool = True) -> T:
        def is_retryable(error: BaseException) -> bool:
            return isinstance(error, ApiError) and (
                error.code == "rate_limited"  # a rate-limited request has no side effects
                or (idempotent and error.status in {None, 502, 503, 504})
            )

        def get_delay_s(retry_state: RetryCallState) -> float:
            error = retry_state.outcome and retry_state.outcome.exception()
            return getattr(error, "retry_after_s", None) or _BACKOFF(retry_state)

        retry_policy = Retrying(
            retry=retry_if_exception(is_retryable),
            wait=get_delay_s,
            stop=stop_before_delay(self._retry_timeout_s),
            reraise=True,
        )
        return retry_policy(function)

    @contextmanager
    def stream_response(
        self, method: str, path: str, **request_options: Any
    ) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **request_options) as response:
                if not response.is_success:
                    raise self._build_api_error(response)
                yield response
        except httpx.TransportError as error:
            detail = f"No response from {self.url} ({error}). Is `captiond serve` running there?"
            raise ApiError(detail, code="unreachable") from error

    def _build_api_error(self, response: httpx.Response) -> ApiError:
        retry_after = response.headers.get("Retry-After", "")
        with suppress(ValidationError):
            return ApiError(
                **ErrorResponse.model_validate_json(response.read()).model_dump(),
                status=response.status_code,
                retry_after_s=int(retry_after) if retry_after.isdecimal() else None,
            )
        detail = f"{self.url} returned HTTP {response.status_code} with an unexpected body."
        return ApiError(detail, code="unexpected_reply", status=response.status_code)


def resolve_server_url(settings: Settings, url: str | None = None) -> tuple[str, bool]:
    """Return the server's URL, and whether it is the local server of `settings.home`."""
    local_url = _read_optional_file(settings.home / URL_FILE) or f"http://127.0.0.1:{settings.port}"
    url = (url or settings.url or local_url).rstrip("/")
    return url, url.replace("//localhost:", "//127.0.0.1:") == local_url


def drop_none_values(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def build_path(*segments: str) -> str:
    return "/".join(["/v1", *(quote(segment, safe="") for segment in segments)])


def _read_optional_file(path: Path) -> str | None:
    with suppress(OSError):
        return path.read_text().strip()
    return None
