"""The address policy and URL parsing, as pure functions."""

from contextlib import suppress
from email.utils import formatdate
from ipaddress import IPv6Address, ip_address, ip_network
from time import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from captiond_core.errors import CaptiondError
from captiond_core.http.address_policy import (
    filter_allowed_addresses,
    is_address_allowed,
    parse_url,
)
from captiond_core.http.client import parse_retry_after

NON_PUBLIC_ADDRESSES = """
    0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.169.254 172.16.0.1 192.0.0.192 192.168.1.1
    198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::7f00:1 fe80::1%eth0 fec0::1 fd00::1
    ff0e::1 64:ff9b:1::1 2001::1 2001:db8::1
"""


@pytest.mark.parametrize("address", NON_PUBLIC_ADDRESSES.split())
def test_non_public_address_is_rejected(address):
    assert not is_address_allowed(ip_address(address), [])


@pytest.mark.parametrize("address", ["93.184.215.14", "2606:2800:21f::1", "64:ff9b::5db8:d70e"])
def test_public_address_is_allowed(address):
    assert is_address_allowed(ip_address(address), [])


@given(st.ip_addresses(v=4))
def test_ipv4_embedded_in_ipv6_gets_same_policy_result(address):
    networks = [ip_network("10.0.0.0/9")]
    ipv6_addresses = [
        f"::ffff:{address}",
        f"64:ff9b::{address}",
        (0x2002 << 112) | (int(address) << 80),
    ]
    expected = is_address_allowed(address, networks)
    for ipv6_address in ipv6_addresses:
        assert is_address_allowed(IPv6Address(ipv6_address), networks) == expected


def test_filter_returns_only_allowed_addresses():
    addresses = ["10.0.0.1", "10.1.0.1", "93.184.215.14"]
    networks = [ip_network("10.1.0.0/16")]
    assert filter_allowed_addresses("a", addresses, networks) == set(addresses[1:])


def test_parse_url_encodes_international_host_as_punycode():
    assert parse_url("https://Bücher.example/é")[:2] == (
        "https://xn--bcher-kva.example/%C3%A9",
        "xn--bcher-kva.example",
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a.jpg",
        "example.com/a.jpg",
        "ftp://a/b",
        "data:,x",
        "http://",
        "http://a..b/",
        "http://a:99999",
    ],
)
def test_parse_url_rejects_invalid_or_non_http_url(text):
    with pytest.raises(CaptiondError, match="URL"):
        parse_url(text)


@given(st.text(max_size=30), st.text(max_size=30))
def test_parse_url_is_idempotent_and_returns_ascii(host, path):
    for text in (f"http://{host}/", f"http://example.com/{path}"):
        parsed_url = None
        with suppress(CaptiondError):
            parsed_url = parse_url(text)
        if parsed_url is not None:
            assert parsed_url[0].isascii()
            assert parse_url(parsed_url[0]) == parsed_url


def test_parse_retry_after_accepts_seconds_or_http_date():
    headers = ("7", "-1", "", "soon", "9" * 400)
    assert list(map(parse_retry_after, headers)) == [7, 0, None, None, None]
    assert parse_retry_after(formatdate(time() + 1000, usegmt=True)) == pytest.approx(1000, abs=60)
