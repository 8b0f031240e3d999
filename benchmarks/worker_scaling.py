"""Limits on the worker count: throughput, database connections and lock times."""

import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from benchmarks.report import format_range, print_hardware, time_call
from captiond_core.settings import Settings
from captiond_core.telemetry.logs import configure_logging
from tests.support.cluster import Cluster
from tests.support.http_server import StubHttpServer
from tests.support.job_harness import JobHarness
from tests.support.processes import get_process_tree
from tests.support.sample_images import make_noise_image
from tests.support.servers import run_servers
from tests.support.service import wait_until

WORKER_COUNTS = (1, 8, 32)
SECONDS_PER_IMAGE = 0.25
WINDOW_S = 40


def count_connections(pid, port):
    return sum(
        bool(connection.raddr) and connection.raddr.port == port
        for process in get_process_tree(pid)
        for connection in process.net_connections()
    )


def print_cluster_throughput(servers, directory, url, worker_count):
    """Run one job with inference stubbed by a sleep, so that `worker_count` can exceed the CPUs."""
    settings = servers.create_backend_settings()
    with Cluster(
        directory / str(worker_count),
        worker_count=1,
        extra_model_worker_count=worker_count - 1,
        faults=f"stub_inference=64 inject_latency={SECONDS_PER_IMAGE}",
        **settings,
    ) as cluster:
        client = cluster.api.client
        job = client.submit([f"{url}?{index}" for index in range(400 * worker_count)])
        wait_until(lambda: client.job(job.id).counts.succeeded >= 32 * worker_count)
        initial_succeeded_count = client.job(job.id).counts.succeeded
        time.sleep(WINDOW_S)
        rate = (client.job(job.id).counts.succeeded - initial_succeeded_count) / WINDOW_S
        port = sa.make_url(settings["database_url"]).port
        combined_count, *model_worker_counts = (
            count_connections(worker.popen.pid, port) for worker in cluster.workers
        )
    efficiency = rate * SECONDS_PER_IMAGE / worker_count
    line = (
        f"{worker_count:3} model workers: {rate:5.1f} items/s, {efficiency:.0%} of their capacity; "
        f"connections: {combined_count} for the worker with both roles"
    )
    if model_worker_counts:
        line += f", {format_range(model_worker_counts, 0)} for a model worker"
    print(line, flush=True)


def print_transaction_times(servers, directory):
    """Time each of a batch's four transactions, an upper bound on how long it locks its job."""
    durations_ms, statement_counts = defaultdict(list), defaultdict(list)
    settings = servers.create_backend_settings()
    with closing(JobHarness(directory / "harness", **settings)) as harness:
        harness.store_staged_object = lambda _: "work/none"
        statements = []
        engine = harness.backends.database.engine
        sa.event.listen(engine, "before_execute", lambda *event: statements.append(event))

        def measure_transaction(name, function, *arguments):
            statements.clear()
            elapsed_s, result = time_call(function, *arguments)
            durations_ms[name].append(elapsed_s * 1000)
            statement_counts[name].append(len(statements))
            return result

        harness.submit_job([f"http://images.example/{index}" for index in range(100_000)])
        for _ in range(100):
            lease = measure_transaction("claim URLs", harness.claim_fetch)
            measure_transaction("record a fetch", harness.finish_fetch, lease)
            lease = measure_transaction("claim a batch", harness.claim_caption)
            measure_transaction("commit a batch", harness.finish_caption, lease)
    print("\nOne transaction for 16 items of a job of 100,000, with no other load")
    for name, samples in durations_ms.items():
        statement_count = statistics.median(statement_counts[name])
        print(f"  {name:16} {statistics.median(samples):5.1f} ms, {statement_count:.0f} statements")


def main():
    print_hardware()
    configure_logging(Settings(log_level="warning"))
    with (
        tempfile.TemporaryDirectory() as directory,
        run_servers(in_docker=False) as servers,
        StubHttpServer() as origin,
    ):
        url = origin.add_route(
            lambda handler: handler.send_reply(200, make_noise_image(handler.path))
        )
        for worker_count in WORKER_COUNTS:
            print_cluster_throughput(servers, Path(directory), url, worker_count)
        print_transaction_times(servers, Path(directory))


if __name__ == "__main__":
    main()
