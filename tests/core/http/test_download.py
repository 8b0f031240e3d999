"""Cookies, credentials, redirects and content encodings, against servers on loopback."""

import gzip
import tracemalloc
from base64 import b64encode
from contextlib import closing
from ipaddress import ip_network

import brotli
import pytest

from captiond_core.errors import CaptiondError
from captiond_core.http.client import OutboundClient
from captiond_core.http.download import download_image
from captiond_core.http.redirects import MAX_REDIRECTS
from captiond_core.settings import Settings
from captiond_core.storage.spool import Spool
from tests.support.http_server import StubHttpServer, make_responder
from tests.support.sample_images import make_noise_image

try:
    from compression import zstd
except ImportError:  # before Python 3.14
    from backports import zstd

IMAGE = make_noise_image("downloaded")
MAX_IMAGE_BYTES = 2**19
COMPRESSORS = {
    "gzip": lambda body: gzip.compress(body, 1),
    "br": lambda body: brotli.compress(body, quality=2),
    "zstd": zstd.compress,
}


@pytest.fixture(scope="module")
def fetch_url():
    """Returns the body and the final URL. All fetches share one client, as in a worker."""
    settings = Settings(max_image_bytes=MAX_IMAGE_BYTES)

    def download_url(url):
        with closing(Spool(limit_bytes=MAX_IMAGE_BYTES)) as spool:
            client.submit_coroutine(download_image(client, url, spool, settings)).result(30)
            return spool.rewind_file().read(), spool.final_url

    with closing(OutboundClient([ip_network("127.0.0.1")])) as client:
        yield download_url


def add_credentials(url, credentials):
    return url.replace("//", f"//{credentials}@", 1)


def get_header_values(origin, name):
    return [request.headers.get(name) for request in origin.requests]


@pytest.mark.parametrize("cookie", ["id=1", "id=a/b+c==", 'id="a b"', "id=1,2:%3D", 'id={"a":1}'])
def test_redirect_cookie_is_scoped_to_one_fetch(fetch_url, origin, cookie):
    def require_cookie(handler):
        if handler.headers["Cookie"] == cookie:
            handler.send_reply(200, IMAGE)
        else:
            handler.send_reply(302, Location=handler.path, Set_Cookie=f"{cookie}; SameSite=Lax")

    url = origin.add_route(require_cookie)
    assert fetch_url(url) == fetch_url(url) == (IMAGE, url)
    assert get_header_values(origin, "Cookie") == [None, cookie, None, cookie]


def test_cookies_are_sent_only_to_matching_host_and_path(fetch_url, origin):
    localhost_url = origin.url.replace("127.0.0.1", "localhost")
    origin.add_route(make_responder(302, Location="/b", Set_Cookie="a=1"), path="/a")
    origin.add_route(
        make_responder(302, Location=f"{localhost_url}/c", Set_Cookie="b=2; Path=/e"), path="/b"
    )
    origin.add_route(make_responder(302, Location=f"{origin.url}/d", Set_Cookie="c=3"), path="/c")
    origin.add_route(make_responder(302, Location="/e", Set_Cookie="d=4; Secure"), path="/d")
    origin.add_route(IMAGE, path="/e")
    fetch_url(f"{origin.url}/a")
    assert get_header_values(origin, "Cookie") == [None, "a=1", None, "a=1", "a=1; b=2"]


@pytest.mark.parametrize("cookie", ["id=\xff\xfe", "id=\xc3\xb6", "no value", "=", "a[b]=\x7f"])
def test_a_malformed_cookie_does_not_fail_the_fetch(fetch_url, origin, cookie):
    url = origin.add_route(make_responder(302, Location=origin.add_route(IMAGE), Set_Cookie=cookie))
    assert fetch_url(url)[0] == IMAGE


@pytest.mark.parametrize(
    ("credentials", "expected"),
    [
        ("ann:schön", "ann:schön".encode()),
        ("jörg:5€", "jörg:5€".encode()),
        ("ann:%E2%82%AC%2F%40", "ann:€/@".encode()),
        ("ann:%F6", b"ann:\xf6"),
        ("ann@a.example:a:b@c+d", b"ann@a.example:a:b@c+d"),
        ("token", b"token:"),
        (":secret", b":secret"),
    ],
)
def test_credentials_are_sent_as_percent_decoded_utf8(fetch_url, origin, credentials, expected):
    assert fetch_url(add_credentials(origin.add_route(IMAGE), credentials)) == (IMAGE, None)
    assert get_header_values(origin, "Authorization") == [f"Basic {b64encode(expected).decode()}"]


def test_credentials_follow_redirects_only_within_their_origin(fetch_url, origin):
    with StubHttpServer() as cross_origin_server:
        url = final_url = origin.add_route(IMAGE)
        url = cross_origin_server.add_route(make_responder(302, Location=url))
        url = origin.add_route(make_responder(302, Location=url)).replace("127.0.0.1", "localhost")
        url = origin.add_route(make_responder(302, Location=url))
        url = origin.add_route(make_responder(307, Location=url.removeprefix(origin.url)))
        url = origin.add_route(make_responder(301, Location=url))
        assert fetch_url(add_credentials(url, "a:b")) == (IMAGE, final_url)
    authorization = "Basic YTpi"
    assert get_header_values(origin, "Authorization") == [
        authorization,
        authorization,
        authorization,
        None,
        authorization,
    ]
    assert get_header_values(cross_origin_server, "Authorization") == [None]


def test_credentials_in_a_location_are_sent_and_not_reported(fetch_url, origin):
    target_url = origin.add_route(IMAGE) + "?size=2%2F3"
    url = origin.add_route(make_responder(302, Location=add_credentials(target_url, "a:b")))
    assert fetch_url(url) == (IMAGE, target_url)
    assert get_header_values(origin, "Authorization") == [None, "Basic YTpi"]


def test_the_redirect_limit_is_exact(fetch_url, origin):
    url = origin.add_route(IMAGE)
    for _ in range(MAX_REDIRECTS):
        url = origin.add_route(make_responder(302, Location=url))
    assert fetch_url(url)[0] == IMAGE
    with pytest.raises(CaptiondError) as error_info:
        fetch_url(origin.add_route(make_responder(302, Location=url)))
    assert error_info.value.code == "too_many_redirects"


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_is_decoded_in_bounded_memory(fetch_url, origin, encoding):
    compress = COMPRESSORS[encoding]
    url = origin.add_route(make_responder(200, compress(IMAGE), Content_Encoding=encoding))
    assert fetch_url(url)[0] == IMAGE

    oversized_body = compress(IMAGE + bytes(2**26))
    assert len(oversized_body) < MAX_IMAGE_BYTES
    tracemalloc.start()
    try:
        with pytest.raises(CaptiondError) as error_info:
            fetch_url(
                origin.add_route(make_responder(200, oversized_body, Content_Encoding=encoding))
            )
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert error_info.value.code == "file_too_large"
    assert peak_bytes < 2**24
