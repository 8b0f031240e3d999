"""`captiond caption` with a trained model, against the default model and an eager Keras loop."""

import shutil
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.inputs import create_parser, generate_distinct_jpegs, list_images
from benchmarks.report import format_range, print_hardware, print_ratio
from benchmarks.throughput import run_caption_command, run_command_or_exit, run_url_job
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.checkpoints.export_files import EXPORT_REPORT
from captiond_core.inference.models.encoder_decoder.manifest import Manifest
from captiond_core.inference.models.encoder_decoder.network import Network
from captiond_core.inference.models.encoder_decoder.vocabulary import END_TOKEN_ID, START_TOKEN_ID

SMALL_IMAGE_COUNT = 48  # for the slow runners
LARGE_IMAGE_COUNT = 700


def run_eager_loop(network, manifest, image_directory):
    """Decode greedily with a batch size of one and no KV cache."""
    paths = sorted(image_directory.iterdir())
    size = (manifest.encoder.image_size,) * 2
    started_at = time.perf_counter()
    for path in paths:
        pixels = np.asarray(Image.open(path).convert("RGB").resize(size), np.float32)
        features = network.encoder(pixels[None])
        token_ids = [START_TOKEN_ID]
        while token_ids[-1] != END_TOKEN_ID and len(token_ids) <= manifest.max_words:
            token_ids.append(int(np.argmax(network.decoder(features, np.array([[token_ids]]))[-1])))
    return time.perf_counter() - started_at, paths


def copy_unexported_model(model_directory, output_directory):
    ignore_filter = shutil.ignore_patterns(EXPORT_REPORT)
    return shutil.copytree(model_directory, output_directory, ignore=ignore_filter)


def train_compact_model(data_directory, output_directory):
    """Train a model for timing only: the dataset is too small for accurate captions."""
    flags = ["--captions", data_directory / "captions.json", "--images", data_directory / "images"]
    flags += ["--output", output_directory, "--set=vocabulary.min_count=1"]
    run_command_or_exit("train", "compact", *flags)
    return output_directory


def write_jpegs(source_paths, directory, image_count):
    directory.mkdir()
    for index, content in enumerate(islice(generate_distinct_jpegs(source_paths), image_count)):
        (directory / f"{index}.jpg").write_bytes(content)
    return directory


def main():
    parser = create_parser(__doc__, rounds=3)
    parser.add_argument("model", type=Path, nargs="?", help="by default, one is trained on data")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model_directory = arguments.model or train_compact_model(
            arguments.data, Path(directory, "trained")
        )
        checkpoint = Checkpoint.from_directory(model_directory, name=str(model_directory))
        manifest = Manifest.from_checkpoint(checkpoint)
        network = Network.load(checkpoint, manifest)
        paths = list_images(arguments.data)
        small_directory = write_jpegs(paths, Path(directory, "small"), SMALL_IMAGE_COUNT)
        large_directory = write_jpegs(paths, Path(directory, "large"), LARGE_IMAGE_COUNT)
        keras_directory = copy_unexported_model(model_directory, Path(directory, "keras"))
        int8_directory = copy_unexported_model(model_directory, Path(directory, "int8"))
        run_command_or_exit(
            "export", int8_directory, "--int8", "--images", arguments.data / "images"
        )
        runners = {
            "exported, int8": partial(
                run_caption_command, large_directory, "--model", int8_directory
            ),
            "a slow host": partial(
                run_url_job, large_directory, latency_s=0.2, model=int8_directory
            ),
            "on TensorFlow": partial(
                run_caption_command, small_directory, "--model", keras_directory
            ),
            "default model": partial(run_caption_command, small_directory),
            "eager Keras": partial(run_eager_loop, network, manifest, small_directory),
        }
        print_hardware()
        rates = {name: [] for name in runners}
        for _ in range(arguments.rounds):
            for name, run_benchmark in runners.items():
                elapsed_s, predictions = run_benchmark()
                rates[name].append(len(predictions) / elapsed_s)
    for name, samples in rates.items():
        print(f"{name:16}{format_range(samples, 1)} images/s")
    for name, baseline, min_ratio in [
        ("exported, int8", "default model", 12),
        ("exported, int8", "eager Keras", 10),
        ("a slow host", "exported, int8", 0.85),
    ]:
        print_ratio(
            f"speed of {name} / {baseline}", rates[name], rates[baseline], minimum=min_ratio
        )


if __name__ == "__main__":
    main()
