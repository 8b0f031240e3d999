"""Webhooks, metrics and `doctor` through `Client` and the command line, with stubbed inference."""

import statistics
import tempfile
import threading
import time
from collections import defaultdict
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path

import httpx

from benchmarks.report import format_range, measure_ms, print_hardware
from tests.support.http_server import StubHttpServer
from tests.support.sample_images import make_noise_image
from tests.support.service import Service, wait_until

BACKLOG_SIZES = (0, 1_000, 10_000)  # deliveries pending for an unresponsive receiver
EVENTS_PER_JOB = 1000


def create_backlog(service, webhook_url, event_count):
    """Invalid URLs fail at submission, and every 100 of them produce one event."""
    urls = ["invalid"] * 100 * EVENTS_PER_JOB
    for _ in range(event_count // EVENTS_PER_JOB):
        service.client.submit(urls, webhook_url=webhook_url, webhook_events=["items.settled"])


def measure_webhook_latency_ms(service, origin):
    webhook_url = origin.add_route(200)
    started_at = time.monotonic()
    service.client.submit([make_noise_image(started_at)], webhook_url=webhook_url)
    requests = wait_until(lambda: origin.get_requests(webhook_url))
    return (requests[0].received_at - started_at) * 1000


def measure_long_poll_latency_ms(service):
    return measure_ms(
        lambda: service.client.wait(service.client.submit([make_noise_image(time.time())]).id)
    )


def print_delivery_rates(service, origin):
    """Compare with one client that posts the same bodies, unsigned and unrecorded."""
    webhook_url = origin.add_route(200)
    start_time = datetime.now(UTC)
    create_backlog(service, webhook_url, EVENTS_PER_JOB)
    wait_until(lambda: not list(islice(service.client.webhooks.deliveries(status="pending"), 1)))
    bodies = [request.body for request in origin.requests]
    rates, baseline_rates = [], []
    for _ in range(3):
        origin.requests.clear()
        started_at = time.monotonic()
        service.client.webhooks.redeliver_since(start_time)
        wait_until(lambda: len(origin.requests) == EVENTS_PER_JOB)
        rates.append(EVENTS_PER_JOB / (origin.requests[-1].received_at - started_at))
        with httpx.Client(trust_env=False) as http_client:
            started_at = time.monotonic()
            for body in bodies:
                http_client.post(webhook_url, content=body)
            baseline_rates.append(EVENTS_PER_JOB / (time.monotonic() - started_at))
    origin.requests.clear()
    print(f"Events of 100 items per second, to one receiver: {format_range(rates, 0)}")
    print(f"The same bodies from a baseline httpx loop:      {format_range(baseline_rates, 0)}\n")


def main():
    print_hardware()
    shutdown_event = threading.Event()
    medians_ms = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as directory,
        StubHttpServer() as origin,
        Service(Path(directory), faults="stub_inference") as service,
    ):
        print_delivery_rates(service, origin)
        unresponsive_url = origin.add_route(lambda _: shutdown_event.wait())
        webhooks = service.client.webhooks
        start_time = datetime.now(UTC)
        operations = {
            "send a test": partial(webhooks.test, url=origin.add_route(200)),
            "list 1,000 deliveries": lambda: list(islice(webhooks.deliveries(), 1000)),
            "redeliver the backlog": partial(
                webhooks.redeliver_since, start_time, status="pending"
            ),
            "GET /metrics": partial(service.http.get, "/metrics"),
            "captiond webhooks list": partial(service.run_cli, "webhooks", "list"),
            "captiond doctor": partial(service.run_cli, "doctor"),
        }
        pending_count = 0
        for backlog_size in BACKLOG_SIZES:
            create_backlog(service, unresponsive_url, backlog_size - pending_count)
            pending_count = backlog_size
            samples_ms = {
                "upload to webhook": [
                    measure_webhook_latency_ms(service, origin) for _ in range(15)
                ],
                "upload to long poll": [measure_long_poll_latency_ms(service) for _ in range(15)],
            }
            for name, operation in operations.items():
                samples_ms[name] = [measure_ms(operation) for _ in range(3)]
            for name, samples in samples_ms.items():
                medians_ms[name].append(statistics.median(samples))
        shutdown_event.set()
    print(f"{'Median ms, by backlog size':28}" + "".join(f"{size:>9,}" for size in BACKLOG_SIZES))
    for name, medians in medians_ms.items():
        print(f"{name:28}" + "".join(f"{median:9.0f}" for median in medians))


if __name__ == "__main__":
    main()
