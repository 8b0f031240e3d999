"""An HTTP client that enforces the address policy, shared by the threads of an I/O worker."""

import asyncio
import socket
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from email.utils import mktime_tz, parsedate_tz
from http.client import responses
from typing import Any, TypeVar

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from captiond_core import __version__
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.http.address_policy import (
    check_ip_literal,
    filter_allowed_addresses,
    parse_url,
    split_credentials,
)
from captiond_core.settings import Network

T = TypeVar("T")

USER_AGENT = f"Mozilla/5.0 (compatible; captiond/{__version__})"
_MAX_HEADER_BYTES = 64 * 2**10  # some Content-Security-Policy headers exceed aiohttp's 8 kB
_DNS_THREADS = 256  # a few unresponsive name servers would exhaust asyncio's default pool


class OutboundClient:
    """Runs requests on one event loop, so that connections are reused and deadlines are exact."""

    def __init__(self, networks: Sequence[Network]) -> None:
        self._networks = networks
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_DNS_THREADS))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._session = self.submit_coroutine(self._open_session()).result()

    def submit_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        self.submit_coroutine(self._session.close()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @asynccontextmanager
    async def send_request(
        self, method: str, url: str, *, headers: dict[str, str], **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Redirects are not followed. Error messages contain the host, never the full URL."""
        url, host, _ = parse_url(url)
        check_ip_literal(host, self._networks)  # aiohttp does not pass literals to the resolver
        url, authorization = split_credentials(url)
        if authorization:
            headers = headers | {"Authorization": authorization}
        try:
            async with self._session.request(
                method, URL(url, encoded=True), headers=headers, allow_redirects=False, **options
            ) as response:
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError) as error:
            raise _translate_error(error, host) from None

    async def _open_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=_Resolver(self._networks), limit=0),
            headers={"User-Agent": USER_AGENT},
            cookie_jar=aiohttp.DummyCookieJar(),  # cookies must not be shared between owners
            timeout=aiohttp.ClientTimeout(),  # callers set one timeout across all redirects
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )


class _Resolver(aiohttp.ThreadedResolver):
    """Returns only allowed addresses, so DNS rebinding cannot bypass the policy."""

    def __init__(self, networks: Sequence[Network]) -> None:
        super().__init__()
        self._networks = networks

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        results = await super().resolve(host, port, family)
        allowed_addresses = filter_allowed_addresses(
            host, (result["host"] for result in results), self._networks
        )
        return [result for result in results if result["host"] in allowed_addresses]


def build_status_error(response: aiohttp.ClientResponse) -> CaptiondError:
    status_code = response.status
    error_code = ErrorCode.HTTP_ERROR
    if status_code in {429, 503}:
        error_code = ErrorCode.HOST_BUSY
    elif status_code == 408 or status_code >= 500:
        error_code = ErrorCode.HOST_ERROR
    status_line = f"{status_code} {responses.get(status_code, '')}".strip()
    return CaptiondError(
        error_code,
        f"{response.url.raw_host} answered {status_line}.",
        retry_after_s=parse_retry_after(response.headers.get("Retry-After", "")),
    )


def parse_retry_after(header: str) -> float | None:
    """Return the delay in seconds of a `Retry-After` value, which is an integer or an HTTP date."""
    try:
        if date_tuple := parsedate_tz(header):
            return max(0.0, mktime_tz(date_tuple) - time.time())
        return max(0.0, float(int(header)))
    except (ValueError, OverflowError):
        return None


def _translate_error(error: Exception, host: str) -> CaptiondError:
    if isinstance(error, ValueError) and not isinstance(error, aiohttp.ClientSSLError):
        return CaptiondError(ErrorCode.INVALID_URL, f"The URL for {host} cannot be requested.")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        if error.os_error.errno == socket.EAI_AGAIN:
            return CaptiondError(ErrorCode.CONNECTION_FAILED, f"The DNS lookup of {host} failed.")
        return CaptiondError(ErrorCode.HOST_NOT_FOUND, f"The host name {host} does not resolve.")
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "it is not trusted").rstrip(".")
        return CaptiondError(
            ErrorCode.TLS_ERROR, f"The certificate of {host} was rejected: {reason}."
        )
    if isinstance(error, aiohttp.ClientSSLError):
        return CaptiondError(ErrorCode.TLS_ERROR, f"The TLS handshake with {host} failed.")
    if isinstance(error, aiohttp.ClientConnectorError):
        return CaptiondError(ErrorCode.CONNECTION_FAILED, f"The connection to {host} failed.")
    return CaptiondError(
        ErrorCode.CONNECTION_FAILED, f"The response from {host} was truncated or malformed."
    )
