"""`captiond bulk` on a large directory: reruns with no changes, and recovery after SIGKILL."""

import argparse
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.report import format_range, print_hardware, print_target
from tests.support.processes import find_free_ports, get_process_tree
from tests.support.sample_images import make_noise_image
from tests.support.service import CAPTIOND_PATH, Service, build_environment, wait_until

FILES_PER_DIRECTORY = 500
RECOVERY_FILE_COUNT = 10_000


def write_images(directory, file_count, *, distinct_count):
    contents = [make_noise_image(seed, (8, 8)) for seed in range(distinct_count)]
    for index in range(file_count):
        path = directory / f"album {index // FILES_PER_DIRECTORY:04}" / f"IMG_{index:06}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents[index % distinct_count])
    return directory


def create_service(directory, source_directory):
    """Return an unstarted service. Inference is stubbed, because a rerun does not use it."""
    [port] = find_free_ports(1)
    settings = {"port": port, "folder_roots": source_directory, "lease_seconds": 4}
    return Service(directory, faults="stub_inference=64", **settings)


def start_bulk_command(service, *arguments):
    return subprocess.Popen(
        [CAPTIOND_PATH, "bulk", *map(str, arguments)],
        env=build_environment(**service.settings),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def measure_bulk_command(service, *arguments):
    """Return the elapsed seconds, and the peak megabytes of the command and its children."""
    started_at = time.perf_counter()
    peak_bytes = 0
    bulk_process = start_bulk_command(service, *arguments)
    while bulk_process.poll() is None:
        with suppress(psutil.Error):
            rss_bytes = sum(
                process.memory_info().rss for process in get_process_tree(bulk_process.pid)
            )
            peak_bytes = max(peak_bytes, rss_bytes)
        time.sleep(0.05)
    assert bulk_process.returncode == 0
    return time.perf_counter() - started_at, peak_bytes / 1e6


def measure_os_walk(directory):
    started_at = time.perf_counter()
    for parent, _, names in os.walk(directory):
        for name in names:
            os.lstat(f"{parent}/{name}")
    return time.perf_counter() - started_at, 0


def count_rows(service):
    tables = ("files", "items", "captions", "output_digests")
    return [service.execute_sql(f"SELECT count(*) FROM {table}")[0][0] for table in tables]


def measure_reruns(directory, file_count, round_count):
    """Print each scenario. Return the median seconds and peak MB of a rerun without outputs."""
    source_directory = write_images(directory / "photos", file_count, distinct_count=100)
    service = create_service(directory, source_directory)
    run_without_outputs = partial(measure_bulk_command, service, source_directory)
    run_with_outputs = partial(
        run_without_outputs, "--sidecars", "--output", directory / "all.jsonl"
    )

    def measure_scenario(name, measure_run, repeat_count=round_count):
        durations_s, peaks_mb = zip(*(measure_run() for _ in range(repeat_count)), strict=True)
        columns = f"{file_count:>8,} {name:38}{format_range(durations_s, 1):22}"
        print(f"{columns} s {max(peaks_mb):5.0f} MB", flush=True)
        return sorted(durations_s)[repeat_count // 2], max(peaks_mb)

    measure_scenario("first run, copies of 100 images", run_without_outputs, 1)
    measure_scenario("os.walk and lstat", partial(measure_os_walk, source_directory))
    row_counts = count_rows(service)
    rerun_result = measure_scenario("rerun", run_without_outputs)
    assert count_rows(service) == row_counts
    with service:
        measure_scenario("rerun through a server", run_without_outputs)
        service.stop()
    measure_scenario("first sidecars and output", run_with_outputs, 1)
    measure_scenario("rerun with sidecars and output", run_with_outputs)
    return rerun_result


def measure_recovery(directory):
    """Kill one run in each phase. Return the counts of inferences, files and sidecars."""
    file_count = RECOVERY_FILE_COUNT
    source_directory = write_images(directory / "photos", file_count, distinct_count=file_count)
    service = create_service(directory, source_directory)
    service.run_cli("migrate")
    for phase, table in (("scanning", "files"), ("captioning", "captions")):
        process = start_bulk_command(service, source_directory, "--sidecars")
        while not service.execute_sql(f"SELECT 1 FROM {table} LIMIT 1"):
            time.sleep(0.005)
        process.kill()
        process.wait()
        assert wait_until(lambda: service.execute_sql("SELECT phase FROM jobs"))[0].phase == phase
    measure_bulk_command(service, source_directory, "--sidecars")
    query = "SELECT count(*), count(DISTINCT file_id) FROM items WHERE NOT cached"
    return *service.execute_sql(query)[0], len(list(source_directory.rglob("*.txt")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_hardware()
    results = []
    for file_count in (arguments.files // 10, arguments.files):
        with tempfile.TemporaryDirectory() as directory:
            results.append(measure_reruns(Path(directory), file_count, arguments.rounds))
    with tempfile.TemporaryDirectory() as directory:
        recovery_counts = measure_recovery(Path(directory))

    (small_rerun_s, _), (rerun_s, peak_mb) = results
    print()
    print_target("seconds of a rerun", f"{rerun_s:.1f}", 20, is_met=rerun_s < 20)
    print_target("megabytes of a rerun", f"{peak_mb:.0f}", 300, is_met=peak_mb < 300)
    growth_ratio = rerun_s / small_rerun_s
    print_target(
        "time for ten times the files", f"{growth_ratio:.1f}", 10, is_met=growth_ratio <= 10
    )
    label = "inferences, files and sidecars after two kills"
    print_target(
        label,
        recovery_counts,
        RECOVERY_FILE_COUNT,
        is_met=set(recovery_counts) == {RECOVERY_FILE_COUNT},
    )


if __name__ == "__main__":
    main()
