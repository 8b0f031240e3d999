"""The cache of built graphs. One process builds each directory and publishes it atomically."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

CHECKSUMS_FILE = "SHA256SUMS"


def get_graph_directory(cache_dir: Path, revision: str, build_name: str) -> Path:
    return cache_dir / "graphs" / f"{revision}-{build_name}"


def delete_graphs(cache_dir: Path, revision: str) -> None:
    pattern = get_graph_directory(cache_dir, revision, "*")
    for directory in pattern.parent.glob(pattern.name):
        shutil.rmtree(directory, ignore_errors=True)


def ensure_graphs_built(directory: Path, write_graphs: Callable[[Path], None]) -> None:
    """Rebuild `directory` with `write_graphs` unless its files match their checksums."""
    if _has_valid_checksums(directory):
        return
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(f"{directory.name}.lock")):
        if _has_valid_checksums(directory):
            return
        staging_directory = directory.with_name(f"{directory.name}.partial")
        shutil.rmtree(directory, ignore_errors=True)
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        try:
            write_graphs(staging_directory)
            (staging_directory / CHECKSUMS_FILE).write_bytes(_compute_checksums(staging_directory))
            staging_directory.rename(directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)  # frees a failed build's files


def _has_valid_checksums(directory: Path) -> bool:
    try:
        return (directory / CHECKSUMS_FILE).read_bytes() == _compute_checksums(directory)
    except OSError:
        return False


def _compute_checksums(directory: Path) -> bytes:
    lines = []
    for path in sorted(directory.iterdir()):
        if path.name != CHECKSUMS_FILE:
            with path.open("rb") as file:
                lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n")
    return "".join(lines).encode()
