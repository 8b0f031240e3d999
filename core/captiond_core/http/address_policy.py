"""URL validation, and the policy on which IP addresses may be contacted."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from pydantic import ValidationError
from pydantic_core import Url

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.settings import Network

MAX_URL_CHARS = 8192
_MAX_HOST_CHARS = 253
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")


class ParsedUrl(NamedTuple):
    url: str
    host: str
    host_and_port: str


def parse_url(text: str) -> ParsedUrl:
    """Normalize `text` as a browser does (Pydantic follows the WHATWG URL standard)."""
    if len(text) > MAX_URL_CHARS:
        raise CaptiondError(
            ErrorCode.INVALID_URL, f"The URL is over {MAX_URL_CHARS:,} characters long."
        )
    try:
        url = Url(text.strip())
    except ValidationError as error:
        reason = error.errors()[0].get("ctx", {}).get("error", "it cannot be parsed")
        if "without a base" in reason:
            reason = "it does not start with http:// or https://"
        url = None
    if url is None:  # raised here: as `__context__`, `error` would keep the callers' frames alive
        raise CaptiondError(ErrorCode.INVALID_URL, f"The URL is not valid: {reason}.")
    if url.scheme not in {"http", "https"} or not url.host:
        raise CaptiondError(
            ErrorCode.INVALID_URL, "The URL does not start with http:// or https://."
        )
    host_labels = url.host.removesuffix(".").split(".")
    if len(url.host) > _MAX_HOST_CHARS or not all(0 < len(label) < 64 for label in host_labels):
        raise CaptiondError(
            ErrorCode.INVALID_URL, "The URL is not valid: its host name is malformed."
        )
    port_suffix = "" if url.port in {80, 443} else f":{url.port}"
    return ParsedUrl(str(url), url.host.strip("[]"), url.host + port_suffix)


def split_credentials(url: str) -> tuple[str, str | None]:
    """Return the normalized `url` without credentials, and their `Authorization` header value."""
    if "@" not in url:
        return url, None
    scheme, _, authority, path = url.split("/", 3)
    credentials, _, host = authority.rpartition("@")
    if not credentials:
        return url, None
    user, _, password = credentials.partition(":")
    # Encode the percent-decoded bytes, as curl does. aiohttp would re-encode them as Latin-1.
    token = b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
    return f"{scheme}//{host}/{path}", f"Basic {token}"


def is_address_allowed(address: IPv4Address | IPv6Address, networks: Sequence[Network]) -> bool:
    """Return whether `address` is public, or in one of `networks`."""
    if any(address in network for network in networks):
        return True
    if isinstance(address, IPv6Address):
        embedded_ipv4 = address.ipv4_mapped or address.sixtofour
        if address in _NAT64:
            embedded_ipv4 = IPv4Address(address.packed[-4:])
        if embedded_ipv4 is not None:
            return is_address_allowed(embedded_ipv4, networks)
        if address not in _GLOBAL_UNICAST or address.teredo:
            return False
    elif address.packed.startswith(bytes([192, 0, 0])):  # partly `is_global` before Python 3.11.10
        return False
    return address.is_global and not address.is_multicast


def filter_allowed_addresses(
    host: str, addresses: Iterable[str], networks: Sequence[Network]
) -> set[str]:
    """Return the allowed subset of `addresses`. Raise `CaptiondError` if it is empty."""
    allowed_addresses = {
        address for address in addresses if is_address_allowed(ip_address(address), networks)
    }
    if not allowed_addresses:
        raise CaptiondError(
            ErrorCode.ADDRESS_NOT_ALLOWED,
            f"{host} is not a public address. To reach it, add its network to "
            "CAPTIOND_ALLOW_NETWORKS.",
        )
    return allowed_addresses


def check_ip_literal(host: str, networks: Sequence[Network]) -> None:
    """Raise if `host` is a forbidden IP address. Host names are checked when resolved."""
    with suppress(ValueError):
        filter_allowed_addresses(host, [host], networks)
