"""Fetching URLs through a running service, against servers on loopback."""

import gzip
import socket
import threading
import time
from contextlib import closing

import pytest

from captiond_core.http.client import OutboundClient
from captiond_worker.tasks.fetch import Fetcher
from tests.support.http_server import StubHttpServer, make_responder
from tests.support.job_harness import JobHarness
from tests.support.sample_images import make_noise_image
from tests.support.service import wait_until

IMAGE = make_noise_image("fetched")


def send_oversized_body(handler):
    handler.send_reply(200, IMAGE, Content_Length=None)
    for _ in range(4096):
        handler.wfile.write(bytes(2**16))


def send_headers_slowly(handler):
    for byte in b"HTTP/1.1 200 OK\r\nX-Slow: " + b"x" * 100:
        handler.wfile.write(bytes([byte]))
        time.sleep(0.2)


def send_truncated_body(handler):
    handler.send_reply(200, IMAGE[:100], Content_Length=len(IMAGE))
    handler.close_connection = True


def test_unusual_urls_are_normalized_and_fetched(service, origin):
    signed_query = "?sig=a%2Fb%3D%2b&SECRET=~1"
    origin.add_route(IMAGE, path="/caf%C3%A9%20menu%2F.JPG")
    urls = [
        f" {origin.url}/café menu%2F.JPG{signed_query}#top\r\n",
        origin.add_route(make_responder(302, Location="/caf\xc3\xa9 menu%2F.JPG")),
        origin.add_route(make_responder(200, gzip.compress(IMAGE), Content_Encoding="gzip")),
        origin.add_route(
            make_responder(200, IMAGE, Content_Type="text/plain", X_Policy="x" * 20_000)
        ),
        origin.add_route(IMAGE).replace("http://127.0.0.1", "HTTP://localhost"),
        origin.add_route(send_truncated_body, IMAGE),
        origin.add_route(403) + signed_query,
    ]
    _, items = service.run_job(urls)

    assert [item.error and item.error.code for item in items] == [None] * 6 + ["http_error"]
    assert [item.source for item in items] == urls
    [request] = origin.get_requests(f"{origin.url}/caf%C3%A9%20menu%2F.JPG{signed_query}")
    assert "captiond/" in request.headers["User-Agent"]
    assert "SECRET" not in service.read_log() + items[-1].error.message


@pytest.mark.parametrize(
    ("response", "expected_code", "expected_message"),
    [
        (403, "http_error", "403 Forbidden"),
        (404, "http_error", "404 Not Found"),
        (b"", "empty_file", "empty"),
        (b"<!DOCTYPE html>\n<title>Sign in</title>", "unsupported_format", "HTML page"),
        (IMAGE[:300], "undecodable_image", "truncated"),
        (make_responder(200, Content_Length=10**10), "file_too_large", "CAPTIOND_MAX_IMAGE_BYTES"),
        (send_oversized_body, "file_too_large", "CAPTIOND_MAX_IMAGE_BYTES"),
        (
            make_responder(200, gzip.compress(IMAGE + bytes(10**8), 1), Content_Encoding="gzip"),
            "file_too_large",
            "bytes",
        ),
        (make_responder(302, Location="file:///etc/hostname"), "invalid_url", "http://"),
        (make_responder(302, Location="http://["), "invalid_url", "URL"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_permanent_error_fails_only_its_item_without_retry(
    service, origin, response, expected_code, expected_message
):
    url = origin.add_route(response)
    job, (failed_item, succeeded_item) = service.run_job([url, origin.add_route(IMAGE)])
    assert (job.status, failed_item.error.code, succeeded_item.status) == (
        "completed",
        expected_code,
        "succeeded",
    )
    assert expected_message in failed_item.error.message
    assert len(origin.get_requests(url)) == 1


@pytest.mark.heavy
def test_fetch_attempts_are_limited_by_error_code(service, origin):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        urls = [
            origin.add_route(500),
            origin.add_route(send_headers_slowly),
            f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}/a.jpg",
            origin.add_route(make_responder(301, Location="/loop"), path="/loop"),
            origin.url.replace("http:", "https:"),
        ]
        _, items = service.run_job(urls)
    error_codes = [item.error.code for item in items]
    assert error_codes == [
        "host_error",
        "timed_out",
        "connection_failed",
        "too_many_redirects",
        "tls_error",
    ]
    assert [len(origin.get_requests(urls[index])) for index in (0, 1, 3)] == [4, 2, 6]


def test_busy_host_backoff_does_not_delay_other_hosts(service, origin):
    busy_url = origin.add_route(make_responder(429, Retry_After=5), 503, IMAGE)
    other_host_url = origin.add_route(IMAGE).replace("127.0.0.1", "localhost")
    job = service.client.submit([busy_url])
    assert "busy" in wait_until(lambda: service.client.job(job.id).waiting_reason)
    same_host_url = origin.add_route(IMAGE)
    second_job = service.client.submit([same_host_url, other_host_url])

    wait_until(lambda: service.client.job(second_job.id).counts.succeeded)
    assert [item.status for item in service.client.items(second_job.id)] == ["pending", "succeeded"]
    assert service.client.wait(job.id, timeout_s=60).counts.succeeded == 1
    assert service.client.wait(second_job.id, timeout_s=60).counts.succeeded == 2
    first_request, second_request, _ = origin.get_requests(busy_url)
    assert (
        min(second_request.received_at, origin.get_requests(same_host_url)[0].received_at)
        - first_request.received_at
        >= 5
    )


@pytest.mark.parametrize(
    ("status", "max_connections", "expected_succeeded"), [(200, 24, 100), (404, 6, 0)]
)
def test_concurrent_connections_per_host_are_limited(
    service, origin, status, max_connections, expected_succeeded
):
    """A job stays in slow start, with a lower limit, until its first item succeeds."""
    semaphore = threading.Semaphore(max_connections)
    over_limit_flags = []

    def send_delayed_response(handler):
        over_limit_flags.append(not semaphore.acquire(blocking=False))
        time.sleep(0.1)
        semaphore.release()
        handler.send_reply(status, IMAGE)

    job, _ = service.run_job([origin.add_route(send_delayed_response)] * 100)
    assert (job.counts.succeeded, len(over_limit_flags)) == (expected_succeeded, 100)
    assert not any(over_limit_flags)


def test_first_caption_ends_slow_start_of_active_leases(service, origin):
    """Slow start allows 6 connections (3 leases of 2), so a seventh shows that it ended."""
    first_caption_event = threading.Event()
    limit_raised_event = threading.Event()
    semaphore = threading.Semaphore(6)

    def send_delayed_response(handler):
        is_acquired = semaphore.acquire(blocking=False)
        if not is_acquired:
            limit_raised_event.set()
        first_caption_event.wait(60)
        limit_raised_event.wait(0.5)
        if is_acquired:
            semaphore.release()
        handler.send_reply(200, IMAGE)

    job = service.client.submit(
        [origin.add_route(IMAGE)] + [origin.add_route(send_delayed_response)] * 47
    )
    wait_until(lambda: service.client.job(job.id).counts.succeeded)
    first_caption_event.set()
    assert service.client.wait(job.id, timeout_s=60).counts.succeeded == 48
    assert limit_raised_event.is_set()


@pytest.mark.heavy
def test_large_lease_yields_its_host_to_another_job(create_service, tiny_model, origin):
    def send_delayed_response(handler):
        time.sleep(0.5)
        handler.send_reply(200, IMAGE)

    limits = {"fetch_ahead_items": 2048, "fetch_connections_per_host": 1}
    service = create_service(model=tiny_model, **limits).start()
    service.run_job([IMAGE])  # a cache hit ends the large job's slow start immediately
    large_job = service.client.submit(
        [origin.add_route(IMAGE)] * 16 + [origin.add_route(send_delayed_response)] * 600
    )
    wait_until(lambda: service.execute_sql("SELECT 1 FROM leases WHERE size = 256"))
    service.run_job([origin.add_route(IMAGE)])
    assert service.client.job(large_job.id).counts.succeeded < 200


def test_cancel_closes_in_flight_downloads(create_service, tiny_model, origin):
    service = create_service(model=tiny_model).start(warm=False)
    disconnect_event = threading.Event()
    job = service.client.submit(
        [origin.add_route(lambda handler: handler.rfile.read(1) or disconnect_event.set())]
    )
    wait_until(lambda: origin.requests)
    service.client.cancel(job.id)
    assert disconnect_event.wait(30)  # the fetch would time out only after 60 s


def test_unexpected_exception_counts_as_fetch_attempt(tmp_path):
    class FailingClient(OutboundClient):
        def send_request(self, method, url, **options):
            raise RuntimeError(url)

    with closing(JobHarness(tmp_path)) as job_harness, closing(FailingClient([])) as client:
        job_id = job_harness.submit_job(["http://a.example/?SECRET"])
        for _ in range(4):
            Fetcher(job_harness.backends, client, threading.Event()).fetch_batch()
            job_harness.advance_time()
        assert (
            job_harness.list_items(job_id)[0].error.message
            == "Fetching from a.example failed (RuntimeError)."
        )


def test_address_policy_applies_to_redirect_target(service, origin):
    with StubHttpServer("127.0.0.2") as forbidden_server:
        _, [item] = service.run_job(
            [origin.add_route(make_responder(307, Location=forbidden_server.add_route(IMAGE)))]
        )
    assert item.error.code == "address_not_allowed"
    assert not forbidden_server.requests


def test_loopback_is_rejected_by_default_in_every_notation(create_service, tiny_model, origin):
    service = create_service(model=tiny_model, allow_networks="").start(warm=False)
    hosts = ["127.0.0.1", "localhost", "127.1", "0x7f000001", "2130706433", "[::ffff:127.0.0.1]"]
    _, items = service.run_job(
        [origin.add_route(IMAGE).replace("127.0.0.1", host) for host in hosts]
    )

    assert {item.error.code for item in items} == {"address_not_allowed"}
    assert "CAPTIOND_ALLOW_NETWORKS" in items[0].error.message
    response = service.http.post("/v1/jobs", json={"images": ["x"], "webhook_url": origin.url})
    assert (response.status_code, response.json()["detail"][:12]) == (422, "webhook_url:")
    assert not origin.requests
