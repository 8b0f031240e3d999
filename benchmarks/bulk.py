"""`captiond bulk` with the real model: its throughput, and its effect on other requests."""

import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.inputs import create_parser, generate_distinct_jpegs, list_images
from benchmarks.report import compute_p95, format_range, print_hardware, print_target, time_call
from benchmarks.throughput import run_caption_command
from tests.support.processes import find_free_ports
from tests.support.service import Service, wait_until

BATCH_SIZE = 16  # of the default model on a CPU


def measure_bulk_seconds(image_directory, *, with_server):
    """Use a new CAPTIOND_HOME with an empty cache. `with_server` preloads the model."""
    with tempfile.TemporaryDirectory() as directory:
        [port] = find_free_ports(1)
        service = Service(Path(directory), folder_roots=image_directory, port=port)
        if with_server:
            service.start()
        elapsed_s, process = time_call(service.run_cli, "bulk", image_directory)
        service.close()
    assert process.returncode == 0, process.stderr
    return elapsed_s


def print_throughput(image_directory, round_count):
    ratios = defaultdict(list)
    for _ in range(round_count):
        total_s, (warm_s, predictions) = time_call(run_caption_command, image_directory)
        server_s = measure_bulk_seconds(image_directory, with_server=True)
        standalone_s = measure_bulk_seconds(image_directory, with_server=False)
        ratios["through a server, models warm"].append(warm_s / server_s)
        ratios["with no server, including start-up"].append(total_s / standalone_s)
        durations = (warm_s, total_s, server_s, standalone_s)
        rates = (f"{len(predictions) / elapsed_s:.2f}" for elapsed_s in durations)
        print("images/s: caption {} warm, {} in total; bulk {}, {}".format(*rates), flush=True)
    for name, samples in ratios.items():
        is_met = statistics.median(samples) >= 0.9
        print_target(f"speed of bulk / caption, {name}", format_range(samples), 0.9, is_met=is_met)


def measure_caption_p95(client, jpegs, rng, *, max_delay_s, delete_jobs):
    """`delete_jobs` removes each interactive job, so that bulk batches keep their full size."""
    latencies = []
    for _ in range(40):
        time.sleep(rng.uniform(0, max_delay_s))
        elapsed_s, response = time_call(client.caption, next(jpegs))
        latencies.append(elapsed_s)
        if delete_jobs:
            client.delete(response.job_id)
    return compute_p95(latencies)


def measure_second_job(client, bulk_job_id, jpegs):
    """Return a new job's seconds to first result, and the count of bulk batches it waited for."""
    initial_succeeded_count = client.job(bulk_job_id).counts.succeeded
    started_at = time.perf_counter()
    job = client.submit([next(jpegs) for _ in range(20)])
    wait_until(lambda: client.job(job.id).started_at)
    batch_count = (client.job(bulk_job_id).counts.succeeded - initial_succeeded_count) / BATCH_SIZE
    next(client.results(job.id))
    elapsed_s = time.perf_counter() - started_at
    client.cancel(job.id)
    return elapsed_s, batch_count


def print_interference(paths):
    jpegs = generate_distinct_jpegs(paths)
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as directory:
        source_directory = Path(directory, "photos")
        source_directory.mkdir()
        for index in range(10_000):
            (source_directory / f"{index}.jpg").write_bytes(next(jpegs))
        with Service(Path(directory), folder_roots=source_directory) as service:
            client = service.client
            idle_s = measure_caption_p95(client, jpegs, rng, max_delay_s=0, delete_jobs=True)
            bulk_job = client.submit_source(source_directory)
            wait_until(lambda: client.job(bulk_job.id).counts.succeeded)
            second_job_results = []
            for _ in range(8):
                time.sleep(rng.uniform(0, 4))
                second_job_results.append(measure_second_job(client, bulk_job.id, jpegs))
            isolated_s = measure_caption_p95(client, jpegs, rng, max_delay_s=3, delete_jobs=True)
            serial_s = measure_caption_p95(client, jpegs, rng, max_delay_s=0.5, delete_jobs=False)
            assert client.job(bulk_job.id).status == "running"

    print(f"p95 of a single caption when idle: {idle_s:.2f} s")
    for name, elapsed_s in {"isolated requests": isolated_s, "consecutive": serial_s}.items():
        measured_text = f"{elapsed_s / idle_s:.1f} ({elapsed_s:.2f} s)"
        label = f"p95 during a bulk job / idle, {name}"
        print_target(label, measured_text, 5, is_met=elapsed_s <= 5 * idle_s)
    first_result_seconds, batch_counts = zip(*second_job_results, strict=True)
    print(f"seconds to a second job's first result: {format_range(first_result_seconds, 1)}")
    label = "bulk batches that end before a second job starts"
    print_target(label, max(batch_counts), 1, is_met=max(batch_counts) <= 1)


def main():
    arguments = create_parser(__doc__, rounds=2).parse_args()
    print_hardware()
    print_throughput(arguments.data.resolve() / "images", arguments.rounds)
    print_interference(list_images(arguments.data))


if __name__ == "__main__":
    main()
