"""`make faults`: 5,000 items in 50 jobs on 3 workers, while each component fails in turn."""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import print_hardware, print_target
from tests.support.chaos import CHAOS_SETTINGS, ChaosRun
from tests.support.cluster import Cluster
from tests.support.http_server import StubHttpServer
from tests.support.servers import run_servers
from tests.support.tiny_model import write_tiny_model


def main():
    print_hardware()
    started_at = time.monotonic()

    def log_progress(message):
        print(f"{time.monotonic() - started_at:4.0f} s  {message}", flush=True)

    directory = Path(tempfile.mkdtemp(prefix="captiond-faults-"))
    settings = {"model": write_tiny_model(directory / "model"), "cache_dir": directory / "cache"}
    with (
        run_servers() as servers,
        StubHttpServer() as origin,
        Cluster(
            directory,
            worker_count=3,
            **CHAOS_SETTINGS,
            **settings,
            **servers.create_backend_settings(),
        ) as cluster,
    ):
        checks = ChaosRun(
            cluster, servers, origin, job_count=50, items_per_job=100, log_progress=log_progress
        ).inject_faults(round_count=2)
        reclaimed_lease_count = cluster.api.get_metrics()["lost_leases_total"]
        log_progress(f"finished; {reclaimed_lease_count:.0f} leases were reclaimed\n")
    for check in checks:
        print_target(
            check.name,
            f"{check.actual:,}",
            f"{check.expected:,}",
            is_met=check.actual == check.expected,
        )
    print(f"\nThe processes' logs are in {directory}")
    sys.exit(any(check.actual != check.expected for check in checks))


if __name__ == "__main__":
    main()
