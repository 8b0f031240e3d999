"""Single-image latency of a warm server and a cold process, against the baselines; and `--help`."""

import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.inputs import create_parser, list_images, sample_evenly
from benchmarks.report import format_range, print_hardware, print_ratio, print_target, time_call
from benchmarks.throughput import run_baseline, run_caption_command, run_openvino_baseline
from tests.support.service import Service, run_command

IMAGE_COUNT = 20


def measure_post_seconds(image_directory):
    """Use a new CAPTIOND_HOME with an empty cache. Warm up on two images, like the baselines."""
    contents = [path.read_bytes() for path in sorted(image_directory.iterdir())]
    with tempfile.TemporaryDirectory() as directory, Service(Path(directory)) as service:
        for content in contents[:2]:
            service.client.caption(content + b"warm-up")
        return sum(time_call(service.client.caption, content)[0] for content in contents)


def measure_round(warm_directory, cold_directory, openvino_environment):
    run_transformers = partial(run_baseline, sys.executable, "transformers")
    run_openvino = partial(run_openvino_baseline, openvino_environment)
    help_seconds = [time_call(run_command, "--help")[0] for _ in range(9)]
    return {
        "warm, transformers": run_transformers(warm_directory, "--batch=1")[0] / IMAGE_COUNT,
        "warm, OpenVINO": run_openvino(warm_directory, "--batch=1")[0] / IMAGE_COUNT,
        "warm, POST /v1/captions": measure_post_seconds(warm_directory) / IMAGE_COUNT,
        "cold, transformers": time_call(run_transformers, cold_directory, "--cold")[0],
        "cold, captiond caption": time_call(run_caption_command, cold_directory)[0],
        "captiond --help": statistics.median(help_seconds),
    }


def main():
    parser = create_parser(__doc__, rounds=3)
    parser.add_argument("--openvino-env", type=Path, required=True)
    arguments = parser.parse_args()
    paths = list_images(arguments.data)
    durations_s = defaultdict(list)
    print_hardware()
    with (
        tempfile.TemporaryDirectory() as warm_directory,
        tempfile.TemporaryDirectory() as cold_directory,
    ):
        for path in sample_evenly(paths, IMAGE_COUNT):
            shutil.copy(path, warm_directory)
        shutil.copy(paths[0], cold_directory)
        run_caption_command(cold_directory)  # builds the graphs if they are not cached
        for _ in range(arguments.rounds):
            results = measure_round(Path(warm_directory), cold_directory, arguments.openvino_env)
            for name, elapsed_s in results.items():
                durations_s[name].append(elapsed_s)
    for name, samples in durations_s.items():
        print(f"{name:26}{format_range(samples)} s")
    print()
    min_baseline_seconds = map(
        min, durations_s["warm, transformers"], durations_s["warm, OpenVINO"]
    )
    warm_seconds = durations_s["warm, POST /v1/captions"]
    print_ratio("warm / faster baseline", warm_seconds, min_baseline_seconds, maximum=2 / 3)
    cold_seconds = durations_s["cold, captiond caption"]
    print_ratio(
        "cold / transformers", cold_seconds, durations_s["cold, transformers"], maximum=1 / 3
    )
    help_seconds = durations_s["captiond --help"]
    is_met = statistics.median(help_seconds) <= 0.3
    print_target("--help", f"{format_range(help_seconds)} s", "0.3 s", is_met=is_met)


if __name__ == "__main__":
    main()
