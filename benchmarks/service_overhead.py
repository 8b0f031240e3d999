"""Service overhead on PostgreSQL, Redis and S3, with stubbed inference and distinct JPEGs."""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections import defaultdict, deque
from contextlib import suppress
from functools import partial
from pathlib import Path
from uuid import uuid4

import psutil
import psycopg
from celery import Celery

from benchmarks import celery_baseline
from benchmarks.report import format_range, print_hardware, print_ratio
from tests.support.cluster import Cluster
from tests.support.http_server import StubHttpServer
from tests.support.processes import Process, get_process_tree
from tests.support.sample_images import encode_image, load_photo
from tests.support.servers import run_servers
from tests.support.service import ROOT, build_environment, wait_until

ITEM_COUNT = 3000
JOB_COUNT = 10
BASELINE_ITEM_COUNT = 1000
BASELINE_PROCESS_COUNTS = (2, 4, 8)
WORKER_COUNT = 2
# (image side in pixels, target speedup). 512 is the default model's; None skips all image I/O.
SCENARIOS = {"512": (512, 2), "64": (64, 2), "no-io": (None, 5)}


def serve_images(pipe):
    """Serve one JPEG with the request path as a trailer, so that every hash differs."""
    jpeg = encode_image(load_photo("astronaut").resize((800, 600)), "JPEG", quality=88)
    with StubHttpServer() as origin:
        origin.requests = deque(maxlen=0)
        pipe.send(
            (
                origin.add_route(
                    lambda handler: handler.send_reply(200, jpeg + handler.path.encode())
                ),
                len(jpeg),
            )
        )
        pipe.recv()


def get_cpu_seconds(processes):
    cpu_seconds = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            cpu_seconds += sum(process.cpu_times()[:4])  # includes terminated children
    return cpu_seconds


def get_component_processes(cluster, servers, image_server):
    def get_role_processes(role):
        supervisors = (psutil.Process(worker.popen.pid) for worker in cluster.workers)
        children = (
            child
            for supervisor in supervisors
            for child in supervisor.children()
            if role in child.cmdline()
        )
        return [process for child in children for process in get_process_tree(child.pid)]

    return {
        "API": get_process_tree(cluster.api.process.pid),
        "I/O workers": get_role_processes("io"),
        "model workers": get_role_processes("model"),
        "PostgreSQL": get_process_tree(servers.postgres.popen.pid),
        "Redis": get_process_tree(servers.redis.popen.pid),
        "SeaweedFS": get_process_tree(servers.s3.popen.pid),
        "image server": get_process_tree(image_server.pid),
    }


def get_database_usage(api):
    [row] = api.execute_sql(
        "SELECT pg_current_wal_lsn() - '0/0', txid_snapshot_xmax(txid_current_snapshot()),"
        " pg_database_size(current_database())"
    )
    return dict(
        zip(("WAL bytes", "write transactions", "disk bytes"), map(float, row), strict=True)
    )


def run_captiond_jobs(cluster, get_processes, urls, *, job_count):
    """Return items per second, and resource usage per item."""

    def get_usage():
        cpu_ms = {
            f"{name}, CPU ms": get_cpu_seconds(processes) * 1000
            for name, processes in get_processes().items()
        }
        decode_ms = api.get_metrics().get("stage_seconds_sum decode", 0) * 1000
        return cpu_ms | {"decoding in model workers, wall ms": decode_ms} | get_database_usage(api)

    api = cluster.api
    initial_usage = get_usage()
    started_at = time.perf_counter()
    submitted_jobs = [api.client.submit(urls[index::job_count]) for index in range(job_count)]
    counts = [api.client.wait(job.id).counts for job in submitted_jobs]
    elapsed_s = time.perf_counter() - started_at
    assert sum(job_counts.succeeded for job_counts in counts) == len(urls)
    assert not api.get_metrics()[f"cache_hits_total {api.settings['model']}"]
    wait_until(lambda: not api.execute_sql("SELECT 1 FROM pending_deletions"))
    return len(urls) / elapsed_s, {
        name: (usage - initial_usage[name]) / len(urls) for name, usage in get_usage().items()
    }


def run_baseline(servers, directory, urls, *, side_px, process_count):
    settings = servers.create_backend_settings()
    command = [
        sys.executable,
        "-m",
        "celery",
        "-A",
        celery_baseline.__name__,
        "worker",
        "-c",
        process_count,
    ]
    worker = Process(
        command, log_file=directory / "baseline.log", env=build_environment(**settings), cwd=ROOT
    )
    with (
        psycopg.connect(settings["database_url"], autocommit=True) as database,
        Celery(broker=settings["broker_url"]) as app,
    ):

        def run_tasks(task_urls, expected_row_count):
            for url in task_urls:
                app.send_task("fetch" if side_px else "store_stub_result", [url, side_px])
            wait_until(
                lambda: (
                    database.execute("SELECT count(*) FROM baseline").fetchone()[0]
                    == expected_row_count
                )
            )

        database.execute(celery_baseline.CREATE_TABLE)
        worker.start()
        try:
            run_tasks(urls[:50], 50)  # warm-up
            started_at = time.perf_counter()
            run_tasks(urls[50:], len(urls))
            return (len(urls) - 50) / (time.perf_counter() - started_at)
        finally:
            worker.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    print_hardware()
    parent_pipe, child_pipe = multiprocessing.Pipe()
    image_server = multiprocessing.Process(target=serve_images, args=[child_pipe], daemon=True)
    image_server.start()
    url, jpeg_size_bytes = parent_pipe.recv()

    def create_urls(url_count):
        return [f"{url}?{uuid4()}" for _ in range(url_count)]

    rates, usage_samples = defaultdict(list), defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        run_servers(in_docker=False) as servers,
    ):
        directory = Path(temporary_directory)
        for index, scenario in enumerate(arguments.scenarios * arguments.rounds):
            side_px, _ = SCENARIOS[scenario]
            faults = f"stub_inference={side_px}" if side_px else "stub_inference stub_image_io"
            settings = {"faults": faults, "model": "stub", **servers.create_backend_settings()}
            with Cluster(directory / str(index), worker_count=WORKER_COUNT, **settings) as cluster:
                run_jobs = partial(
                    run_captiond_jobs,
                    cluster,
                    partial(get_component_processes, cluster, servers, image_server),
                )
                run_jobs(create_urls(ITEM_COUNT), job_count=1)
                for job_count in (1, JOB_COUNT):
                    cluster.api.execute_sql("ANALYZE")  # simulate the next autovacuum run
                    rate, usage = run_jobs(create_urls(ITEM_COUNT), job_count=job_count)
                    rates[f"{scenario}, captiond, as {job_count} job(s)"].append(rate)
            for component, usage_per_item in usage.items():
                usage_samples[f"{scenario}, {component}"].append(usage_per_item)
            run_celery_baseline = partial(run_baseline, servers, directory, side_px=side_px)
            rates[f"{scenario}, one task per image"].append(
                max(
                    run_celery_baseline(
                        create_urls(BASELINE_ITEM_COUNT), process_count=process_count
                    )
                    for process_count in BASELINE_PROCESS_COUNTS
                )
            )

        print(f"Items per second, with JPEGs of {jpeg_size_bytes // 1000} kB")
        for label, values in rates.items():
            print(f"  {label:52} {format_range(values, 0)}")
        print("\nPer item")
        for label, values in usage_samples.items():
            print(f"  {label:52} {format_range(values, 0 if 'bytes' in label else 2)}")
        for scenario in arguments.scenarios:
            series = (
                rates[f"{scenario}, {runner}"]
                for runner in ("captiond, as 1 job(s)", "one task per image")
            )
            print_ratio(
                f"speed of captiond / plain Celery, {scenario}",
                *series,
                minimum=SCENARIOS[scenario][1],
            )


if __name__ == "__main__":
    main()
