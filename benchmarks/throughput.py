"""Throughput and CIDEr of `captiond caption`, a URL job and both baselines, interleaved."""

import json
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.inputs import create_parser
from benchmarks.report import format_range, print_hardware, print_ratio, print_target
from captiond_training.data.datasets import Dataset
from captiond_training.evaluation.metrics import CIDER, CaptionScorer
from captiond_training.evaluation.scoring import EvaluationRun, Prediction, score_runs
from tests.support.http_server import StubHttpServer
from tests.support.service import Service, run_command


def run_baseline(python_path, runtime, image_directory, *flags):
    command = [python_path, Path(__file__).with_name("baseline.py"), runtime, image_directory]
    process = subprocess.run([*command, *flags], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    result = json.loads(process.stdout.splitlines()[-1])
    return result["seconds"], {name: Prediction(text) for name, text in result["captions"].items()}


def run_openvino_baseline(venv_directory, image_directory, *flags):
    flags = ("--export", venv_directory / "export", *flags)
    return run_baseline(venv_directory / "bin/python", "openvino", image_directory, *flags)


def run_command_or_exit(*arguments):
    process = run_command(*arguments)
    if process.returncode:
        sys.exit(process.stderr)
    return process


def run_caption_command(image_directory, *flags):
    """Return the command's reported seconds, which exclude model loading, and its predictions."""
    process = run_command_or_exit("caption", image_directory, "--output", "-", *flags)
    elapsed_s = float(re.search(r"in ([\d.]+) s\.$", process.stderr)[1])
    return elapsed_s, {
        Path(item["source"]).name: Prediction(item["caption"], item["confidence"])
        for item in map(json.loads, process.stdout.splitlines())
    }


def run_url_job(image_directory, *, latency_s=0, **settings):
    """Time a job from the POST to the last caption read, with a new CAPTIOND_HOME and cache."""

    def serve_image(path, handler):
        time.sleep(latency_s)
        handler.send_reply(200, path.read_bytes())

    with (
        tempfile.TemporaryDirectory() as directory,
        StubHttpServer() as origin,
        Service(Path(directory), **settings) as service,
    ):
        images = [
            {"url": origin.add_route(partial(serve_image, path)), "custom_id": path.name}
            for path in sorted(image_directory.iterdir())
        ]
        started_at = time.perf_counter()
        job = service.client.wait(service.client.submit(images).id)
        predictions = {
            item.custom_id: Prediction(item.caption, item.confidence)
            for item in service.client.items(job.id)
        }
        return time.perf_counter() - started_at, predictions


def score_predictions(predictions_by_run, examples):
    """Return a summary for each run, with its paired difference from the first."""
    runs = [
        EvaluationRun(name, {}, {example.source: predictions[example.name] for example in examples})
        for name, predictions in predictions_by_run.items()
    ]
    scorer = CaptionScorer([example.references for example in examples], with_meteor=False)
    return {summary.name: summary for summary, _ in score_runs(runs, examples, scorer)}


def load_examples(data_directory):
    return Dataset(data_directory / "captions.json", data_directory / "images").examples


def main():
    parser = create_parser(__doc__, rounds=2)
    parser.add_argument("--openvino-env", type=Path, required=True)
    arguments = parser.parse_args()
    image_directory = arguments.data / "images"
    runners = {
        "transformers": partial(run_baseline, sys.executable, "transformers", image_directory),
        "OpenVINO": partial(run_openvino_baseline, arguments.openvino_env, image_directory),
        "captiond caption": partial(run_caption_command, image_directory),
        "high effort": partial(run_caption_command, image_directory, "--effort", "high"),
        "URL job": partial(run_url_job, image_directory),
    }

    print_hardware()
    rates = {name: [] for name in runners}
    predictions = {}
    for _ in range(arguments.rounds):
        for name, run_benchmark in runners.items():
            elapsed_s, predictions[name] = run_benchmark()
            rates[name].append(len(predictions[name]) / elapsed_s)
    summaries = score_predictions(predictions, load_examples(arguments.data))
    for name, summary in summaries.items():
        difference = summary.differences and summary.differences[CIDER]
        print(f"{name:18}{format_range(rates[name])} images/s, CIDEr {summary.metrics[CIDER]}")
        print(f"{'':18}difference from the first: {difference}")
        print(f"{'':18}rank correlation of confidence and CIDEr: {summary.confidence_vs_cider}")
    print()

    for name, baseline, min_ratio in [
        ("captiond caption", "transformers", 1.8),
        ("captiond caption", "OpenVINO", 1.5),
        ("high effort", "transformers", 1),
        ("URL job", "captiond caption", 0.9),
    ]:
        print_ratio(
            f"speed of {name} / {baseline}", rates[name], rates[baseline], minimum=min_ratio
        )
    baseline_cider = summaries["transformers"].metrics[CIDER].value
    for name, min_ratio in [("captiond caption", 1), ("high effort", 1.1)]:
        ratio = summaries[name].metrics[CIDER].value / baseline_cider
        label = f"CIDEr of {name} / transformers"
        print_target(label, f"{ratio:.3f}", min_ratio, is_met=ratio >= min_ratio)
    equal_count = sum(
        prediction == predictions["URL job"][name]
        for name, prediction in predictions["captiond caption"].items()
    )
    image_count = len(predictions["URL job"])
    label = "captions equal in the command and the job"
    print_target(label, equal_count, image_count, is_met=equal_count == image_count)


if __name__ == "__main__":
    main()
