"""The effect of 200 polling clients on throughput, and an idle server's CPU use."""

import asyncio
import random
import re
import statistics
import tempfile
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

from benchmarks.inputs import create_parser, generate_distinct_jpegs, list_images
from benchmarks.report import compute_p95, format_range, print_hardware, print_ratio, print_target
from benchmarks.service_overhead import get_cpu_seconds
from captiond import Client
from captiond_core import broker
from captiond_core.broker.celery_app import create_celery_app
from captiond_core.settings import Settings
from tests.support.http_server import StubHttpServer, make_responder
from tests.support.processes import get_process_tree
from tests.support.service import Service, wait_until

CLIENT_COUNT = 200
POLL_INTERVAL_S = 1
IDLE_WINDOW_S = 20
MESSAGE_COUNT = 100_000


def create_poll_requests(service, origin):
    """Create an API key and a job per client. The job stays pending: its URL returns 429."""
    throttled_url = origin.add_route(make_responder(429, Retry_After=900))
    requests = []
    for index in range(CLIENT_COUNT):
        api_key = service.create_key(f"client {index}")
        with Client(service.url, api_key) as client:
            job = client.submit([throttled_url])
        headers = f"Host: captiond\r\nAuthorization: Bearer {api_key}\r\n"
        requests.append(f"GET /v1/jobs/{job.id} HTTP/1.1\r\n{headers}\r\n".encode())
    wait_until(lambda: len(origin.requests) >= CLIENT_COUNT)
    return requests


async def poll_job(port, request, latencies):
    """Poll on a raw socket: an HTTP client would compete with the server for CPU time."""
    await asyncio.sleep(random.Random(request).uniform(0, POLL_INTERVAL_S))
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        while True:
            started_at = time.perf_counter()
            writer.write(request)
            headers = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers)[1]))
            latencies.append(time.perf_counter() - started_at)
            assert b'"pending":1' in body
            await asyncio.sleep(POLL_INTERVAL_S - latencies[-1])


async def measure_job_rate(service, jpegs, requests):
    """Return the job's images per second, and each poll's latency in seconds."""
    job = service.client.submit(jpegs)
    latencies = []
    async with asyncio.TaskGroup() as group:
        port = int(service.url.rpartition(":")[2])
        poll_tasks = [group.create_task(poll_job(port, request, latencies)) for request in requests]
        job = await asyncio.to_thread(service.client.wait, job.id)
        for poll_task in poll_tasks:
            poll_task.cancel()
    assert job.counts.succeeded == len(jpegs)
    return len(jpegs) / (job.finished_at - job.created_at).total_seconds(), latencies


def measure_idle_cpu(service):
    initial_cpu_seconds = get_cpu_seconds(get_process_tree(service.process.pid))
    time.sleep(IDLE_WINDOW_S)
    return (
        get_cpu_seconds(get_process_tree(service.process.pid)) - initial_cpu_seconds
    ) / IDLE_WINDOW_S


def process_messages(service):
    app = create_celery_app(Settings(home=service.home))
    with app.producer_or_acquire() as producer:
        for _ in range(MESSAGE_COUNT):
            app.send_task(broker.SCHEDULE, queue=broker.SCHEDULE, producer=producer)
        wait_until(lambda: not producer.channel.queue_declare(broker.SCHEDULE)[1], timeout_s=900)


def main():
    parser = create_parser(__doc__, rounds=3)
    parser.add_argument("--images", type=int, default=24, help="the size of the timed job")
    arguments = parser.parse_args()
    image_count = arguments.images
    jpegs = generate_distinct_jpegs(list_images(arguments.data)[:image_count])
    baseline_rates, polled_rates, p95_samples_ms = [], [], []
    print_hardware()
    with (
        tempfile.TemporaryDirectory() as directory,
        Service(Path(directory)) as service,
        StubHttpServer() as origin,
    ):
        requests = create_poll_requests(service, origin)
        for _ in range(arguments.rounds):
            baseline_rates.append(
                asyncio.run(measure_job_rate(service, list(islice(jpegs, image_count)), []))[0]
            )
            rate, latencies = asyncio.run(
                measure_job_rate(service, list(islice(jpegs, image_count)), requests)
            )
            polled_rates.append(rate)
            p95_samples_ms.append(1000 * compute_p95(latencies))
    with tempfile.TemporaryDirectory() as directory, Service(Path(directory)) as service:
        idle_cpu = {"idle": measure_idle_cpu(service)}
        process_messages(service)
        idle_cpu[f"idle after {MESSAGE_COUNT:,} messages"] = measure_idle_cpu(service)
    print(f"images/s without polling: {format_range(baseline_rates)}")
    print(f"images/s with polling:    {format_range(polled_rates)}\n")
    print_ratio("speed while polled / unpolled", polled_rates, baseline_rates, minimum=0.75)
    is_met = statistics.median(p95_samples_ms) < 100
    print_target(
        "p95 of a poll", f"{format_range(p95_samples_ms, 0)} ms", "under 100 ms", is_met=is_met
    )
    for scenario, core_fraction in idle_cpu.items():
        print_target(
            f"CPU use when {scenario}",
            f"{core_fraction:.1%}",
            "under 5%",
            is_met=core_fraction < 0.05,
        )


if __name__ == "__main__":
    main()
