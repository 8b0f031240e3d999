"""The input images of the benchmarks."""

import argparse
from itertools import cycle
from pathlib import Path


def create_parser(description, *, rounds=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a directory with images/ and captions.json")
    if rounds is not None:
        parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def list_images(data_directory):
    return sorted((data_directory / "images").iterdir())


def sample_evenly(values, sample_count):
    return values[:: len(values) // sample_count or 1][:sample_count]


def generate_distinct_jpegs(paths):
    """Cycle through `paths`, appending `index` to each file's bytes to prevent cache hits."""
    for index, content in enumerate(cycle(path.read_bytes() for path in paths)):
        yield content + str(index).encode()
