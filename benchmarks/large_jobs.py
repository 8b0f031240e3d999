"""Submitting, polling, paging and exporting jobs of 10 to 100,000 URLs during inference."""

import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.report import format_range, measure_ms, print_hardware, print_target, time_call
from tests.support.http_server import StubHttpServer
from tests.support.sample_images import make_noise_image
from tests.support.service import Service

JOB_SIZES = (10, 1_000, 10_000, 100_000)
ROUNDS = 3
POLL_COUNT = 200


def measure_round(client, url):
    """Yield (operation, job size, milliseconds)."""
    job_ids = {}
    for job_size in JOB_SIZES:
        urls = [f"{url}?photo={index:06}&signature={'0' * 64}" for index in range(job_size)]
        elapsed_s, job = time_call(client.submit, urls)
        job_ids[job_size] = job.id
        yield "submit", job_size, 1000 * elapsed_s
    poll_ms = defaultdict(list)
    for _ in range(POLL_COUNT):
        for job_size, job_id in job_ids.items():
            poll_ms[job_size].append(measure_ms(client.job, job_id))
    for job_size, job_id in job_ids.items():
        yield "poll", job_size, statistics.median(poll_ms[job_size])
        yield "page through", job_size, measure_ms(list, client.items(job_id))
        yield "export", job_size, measure_ms(list, client.export(job_id))
    for job_size, job_id in job_ids.items():
        yield "cancel", job_size, measure_ms(client.cancel, job_id)
        yield "delete", job_size, measure_ms(client.delete, job_id)


def main():
    print_hardware()
    samples_ms = defaultdict(lambda: defaultdict(list))
    with (
        tempfile.TemporaryDirectory() as directory,
        StubHttpServer() as origin,
        Service(Path(directory)) as service,
    ):
        url = origin.add_route(
            lambda handler: handler.send_reply(200, make_noise_image(time.time_ns()))
        )
        for _ in range(ROUNDS):
            for operation, job_size, elapsed_ms in measure_round(service.client, url):
                samples_ms[operation][job_size].append(elapsed_ms)

    print(f"{'Median ms':14}" + "".join(f"{job_size:>10,}" for job_size in JOB_SIZES))
    for operation, samples_by_size in samples_ms.items():
        medians = map(statistics.median, samples_by_size.values())
        print(f"{operation:14}" + "".join(f"{median:10.1f}" for median in medians))
    print()
    submit_ms = samples_ms["submit"][10_000]
    measured_text = f"{format_range(submit_ms, 0)} ms"
    print_target(
        "accepting 10,000 URLs", measured_text, "under 1000 ms", is_met=max(submit_ms) < 1000
    )
    poll_ms = samples_ms["poll"]
    ratios = [
        large_ms / small_ms for large_ms, small_ms in zip(poll_ms[10_000], poll_ms[10], strict=True)
    ]
    is_met = statistics.median(ratios) < 1.1
    print_target("polling 10,000 / polling 10", format_range(ratios), "under 1.1", is_met=is_met)


if __name__ == "__main__":
    main()
