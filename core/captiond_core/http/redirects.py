"""The state that one fetch carries from redirect to redirect."""

from collections import Counter
from urllib.parse import quote, urljoin

import aiohttp
from yarl import URL

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.http.address_policy import parse_url, split_credentials

MAX_REDIRECTS = 20  # as in the Fetch standard
_MAX_REDIRECTS_PER_URL = 5  # above 1, because a URL may redirect to itself to set a cookie
_REDIRECT_STATUSES = {301, 302, 303, 307, 308}
_ASCII = "".join(map(chr, range(128)))


def is_redirect(response: aiohttp.ClientResponse) -> bool:
    return response.status in _REDIRECT_STATUSES and "Location" in response.headers


class RedirectChain:
    """Cookies, and credentials by origin. aiohttp's own redirects share the session's cookies."""

    def __init__(self) -> None:
        # `unsafe` accepts cookies from hosts that are IP addresses.
        self._cookie_jar = aiohttp.CookieJar(unsafe=True, quote_cookie=False)
        self._authorizations: dict[tuple[str, str | None, int | None], str] = {}
        self._redirect_counts: Counter[URL] = Counter()

    def follow_redirect(self, response: aiohttp.ClientResponse) -> tuple[str, dict[str, str]]:
        """Return the next URL, without credentials, and the headers to send to it."""
        self._redirect_counts[response.url] += 1
        if (
            self._redirect_counts.total() > MAX_REDIRECTS
            or self._redirect_counts[response.url] > _MAX_REDIRECTS_PER_URL
        ):
            raise CaptiondError(
                ErrorCode.TOO_MANY_REDIRECTS,
                f"The URL redirects more than {MAX_REDIRECTS} times, or in a loop.",
            )
        cookie_headers = response.headers.getall("Set-Cookie", [])
        self._cookie_jar.update_cookies_from_headers(cookie_headers, response.url)
        if authorization := response.request_info.headers.get("Authorization"):
            self._authorizations[_get_origin(response.url)] = authorization

        url, authorization = split_credentials(_resolve_location(response))
        target_url = URL(url, encoded=True)
        headers = {}
        if authorization := authorization or self._authorizations.get(_get_origin(target_url)):
            headers["Authorization"] = authorization
        if cookie_header := self._format_cookie_header(target_url):
            headers["Cookie"] = cookie_header
        return url, headers

    def _format_cookie_header(self, url: URL) -> str:
        # `filter_cookies` adds or removes quotes, but servers expect the value that they set.
        raw_values = {(cookie.key, cookie.value): cookie.coded_value for cookie in self._cookie_jar}
        cookies = self._cookie_jar.filter_cookies(url)
        return "; ".join(f"{name}={raw_values[name, cookies[name].value]}" for name in cookies)


def _get_origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.raw_host, url.port


def _resolve_location(response: aiohttp.ClientResponse) -> str:
    location = quote(response.headers["Location"], _ASCII, errors="surrogateescape")
    try:
        return parse_url(urljoin(str(response.url), location)).url.partition("#")[0]
    except (ValueError, CaptiondError):
        raise CaptiondError(
            ErrorCode.INVALID_URL,
            "The redirect's Location header is not a valid http:// or https:// URL.",
        ) from None
