"""The API under stalled connections and bodies, with limits on its open files and memory."""

import json
import resource
import select
import socket
import time
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from types import SimpleNamespace

import httpx
import psutil
import pytest

from captiond_api.body_budget import BodyBudget
from captiond_api.connections import BODY_TIMEOUT_S, HEADER_TIMEOUT_S
from captiond_core.errors import CaptiondError
from captiond_core.settings import Settings
from tests.support.sample_images import make_noise_image
from tests.support.service import CAPTIOND_PATH, wait_until

MIB = 2**20


@pytest.fixture
def api(create_service, tmp_path):
    """An API with no worker, limited to 1,024 open files and a 1.5 GiB data segment."""
    wrapper_script = tmp_path / "limited-captiond"
    wrapper_script.write_text(
        f'#!/bin/sh\nulimit -n 1024\nulimit -d {1536 * 1024}\nexec "{CAPTIOND_PATH}" "$@"\n'
    )
    wrapper_script.chmod(0o755)
    service = create_service(subcommand="api", command=wrapper_script).start(warm=False)
    yield service
    assert "Traceback" not in service.read_log()


@pytest.fixture
def open_connection(api):
    """A function that opens a socket to `api` and sends `request_bytes`."""

    def open_socket(request_bytes=b""):
        connection = socket.create_connection(("127.0.0.1", httpx.URL(api.url).port), timeout=30)
        exit_stack.enter_context(connection).sendall(request_bytes)
        return connection

    original_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(original_limits[0], 4096), original_limits[1]))
    with ExitStack() as exit_stack:
        yield open_socket
    resource.setrlimit(resource.RLIMIT_NOFILE, original_limits)


def format_request_head(request_line, key=None, **headers):
    if key:
        headers["Authorization"] = f"Bearer {key}"
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    return f"{request_line} HTTP/1.1\r\nHost: api\r\n{''.join(lines)}\r\n".encode()


def read_response(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.load(response)


def is_readable(connection):
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


def get_health_status(api):
    return httpx.get(
        f"{api.url}/healthz", timeout=HEADER_TIMEOUT_S / 2, trust_env=False
    ).status_code


@pytest.mark.heavy
@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"GET /healthz HTTP/1.1\r\nHost: a",
        format_request_head("POST /sign-in", Content_Length=1000) + b"key=",
    ],
    ids=["idle", "partial headers", "partial body"],
)
def test_unauthenticated_connections_evict_no_authenticated_client(api, open_connection, data):
    job = api.client.submit([make_noise_image("overload")])
    poll_request = format_request_head(f"GET /v1/jobs/{job.id}", api.key)
    poll_connections = [open_connection(poll_request) for _ in range(200)]
    assert {read_response(poll_connection)[0] for poll_connection in poll_connections} == {200}
    long_poll_connection = open_connection(
        format_request_head(f"GET /v1/jobs/{job.id}", api.key, Prefer="wait=60")
    )
    list(api.client.jobs())  # a round trip, so that the long poll is authenticated first

    for _ in range(1050):
        open_connection(data)

    wait_until(lambda: "over the limit" in api.read_log())
    assert get_health_status(api) == 200
    for poll_connection in poll_connections:
        poll_connection.sendall(poll_request)
    assert {read_response(poll_connection)[0] for poll_connection in poll_connections} == {200}
    api.client.cancel(job.id)
    assert read_response(long_poll_connection)[1]["status"] == "cancelled"
    assert api.read_log().count("over the limit") == 1


@pytest.mark.heavy
def test_one_key_cannot_exhaust_connection_limit(api, open_connection):
    body = b'{"images": ["x"]}'
    upload_connection = open_connection(
        format_request_head("POST /v1/jobs", api.create_key("other"), Content_Length=len(body))
    )
    stalled_request = format_request_head("POST /v1/jobs", api.key, Content_Length=1000) + b"{"
    for index in range(1050):
        open_connection(stalled_request)
        if index % 25 == 0:
            assert get_health_status(api) == 200
    upload_connection.sendall(body)
    assert read_response(upload_connection)[0] == 202


@pytest.mark.heavy
def test_stalled_requests_time_out_and_slow_requests_succeed(api, open_connection):
    duration_s = BODY_TIMEOUT_S + 3
    job = api.client.submit([make_noise_image("timeouts")])
    health_request, body = format_request_head("GET /healthz"), b'{"images": ["x"]}'
    reused_connection, idle_connection = (
        open_connection(health_request),
        open_connection(health_request),
    )
    rejected_connection = open_connection(format_request_head("POST /v1/jobs", Content_Length=1))
    statuses = [
        read_response(keep_alive_connection)[0]
        for keep_alive_connection in (reused_connection, idle_connection, rejected_connection)
    ]
    assert statuses == [200, 200, 401]
    rejected_connection.sendall(b"x")
    reused_connection.sendall(b"GET /")
    slow_headers_connection = open_connection(b"GET /")
    stalled_connections = [open_connection(), reused_connection, slow_headers_connection]
    stalled_connections.append(
        open_connection(format_request_head("POST /v1/jobs", api.key, Content_Length=10) + b"{")
    )
    stalled_connections.append(
        open_connection(format_request_head("POST /sign-in", Content_Length=10))
    )
    long_poll_connection = open_connection(
        format_request_head(f"GET /v1/jobs/{job.id}", api.key, Prefer="wait=60")
    )
    upload_connection = open_connection(
        format_request_head("POST /v1/jobs", api.key, Content_Length=duration_s + len(body))
    )

    for _ in range(duration_s):
        upload_connection.sendall(b" ")
        with suppress(ConnectionError):
            slow_headers_connection.sendall(b"x")
        time.sleep(1)

    assert [is_readable(connection) for connection in stalled_connections] == [True] * len(
        stalled_connections
    )
    upload_connection.sendall(body)
    assert read_response(upload_connection)[0] == 202
    api.client.cancel(job.id)
    assert read_response(long_poll_connection)[0] == 200
    for connection in (idle_connection, rejected_connection):
        connection.sendall(health_request)
        assert read_response(connection)[0] == 200


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("content_type", "chunk"),
    [
        ("application/json", b" " * 8000),
        (
            "multipart/form-data; boundary=b",
            b'--b\r\nContent-Disposition: form-data; name="url"\r\n\r\n%b\r\n' % (b"x" * 7900),
        ),
    ],
    ids=["json", "multipart"],
)
def test_stalled_bodies_share_one_memory_limit(api, open_connection, content_type, chunk):
    process = psutil.Process(api.process.pid)
    initial_rss_bytes = process.memory_info().rss
    request_head = format_request_head(
        "POST /v1/jobs", api.key, Content_Type=content_type, Content_Length=128 * MIB
    )
    connections = [open_connection(request_head) for _ in range(10)]
    for connection in connections:
        for _ in range(125):
            if not is_readable(connection):
                connection.sendall(chunk * 128)

    assert process.memory_info().rss - initial_rss_bytes < 300 * MIB
    for connection in connections[1:]:
        status, error = read_response(connection)
        assert (status, error["code"]) == (429, "rate_limited")
    large_body = b'{"images": ["x"]}' + b" " * (40 * MIB)
    other_key_headers = {"Authorization": f"Bearer {api.create_key('other')}"}
    assert (
        api.http.post("/v1/jobs", content=large_body, headers=other_key_headers).status_code == 202
    )
    assert api.http.post("/v1/jobs", json={"images": ["x"]}).status_code == 202

    connections[0].close()
    wait_until(
        lambda: api.http.post("/v1/jobs", content=large_body).status_code == 202, timeout_s=20
    )


def test_full_budget_admits_small_bodies_and_recovers_after_release():
    def try_reserve_bytes(key_id, body_mib):
        request = SimpleNamespace(scope={"state": {"key_id": key_id}})
        try:
            budget.reserve_bytes(request, body_mib * MIB)
        except CaptiondError:
            return None
        return request

    budget = BodyBudget(Settings(max_json_bytes=16 * MIB))
    first_request = try_reserve_bytes("a", 32)
    assert not try_reserve_bytes("a", 2)  # exceeds the per-key limit
    assert try_reserve_bytes("b", 32)
    assert not try_reserve_bytes("c", 2)  # exceeds the total limit
    assert [bool(try_reserve_bytes("a", 1)) for _ in range(17)] == [True] * 16 + [False]
    assert try_reserve_bytes("c", 1)
    assert not try_reserve_bytes("c", 1)
    budget.release_bytes(first_request.scope)
    assert try_reserve_bytes("c", 8)
