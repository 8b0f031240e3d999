"""A training run's output directory, with its checkpoint, history and final model."""

import json
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml
from filelock import FileLock, Timeout
from pydantic import BaseModel
from safetensors import safe_open
from safetensors.numpy import save_file

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.checkpoints.checkpoint import CONFIG_FILE
from captiond_core.inference.checkpoints.export_files import ALL_GRAPHS, EXPORT_REPORT
from captiond_training.common.history import (
    HISTORY_FILE,
    HISTORY_PLOT_FILE,
    HistoryRecord,
    plot_history,
    write_history,
)
from captiond_training.evaluation import report

StateDict = dict[str, Any]  # NumPy arrays keyed by name

MODEL_CARD_FILE = "README.md"
EXCLUSIONS_FILE = "left-out.tsv"
TEST_SPLIT_FILE = "held-out.txt"
EVALUATION_DIRECTORY = "evaluation"
_CHECKPOINT_FILE = "unfinished.safetensors"
_INVENTORY_FILE = ".training"  # identifies an output directory; lists the model's files
_LOCK_FILE = ".training.lock"  # a separate file, because filelock truncates or deletes it
_STAGING_DIRECTORY = ".partial"
_PLOT_INTERVAL_S = 30  # a plot takes 0.5 s, as long as one epoch on a small dataset
_RUN_ARTIFACTS = (
    _CHECKPOINT_FILE,
    EXCLUSIONS_FILE,
    HISTORY_FILE,
    HISTORY_PLOT_FILE,
    EVALUATION_DIRECTORY,
    "onnx",
)


class OutputDirectory:
    """A context manager that locks `path`. An existing model is usable until `save_model`."""

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        self.path = path
        self._overwrite = overwrite
        self._lock = FileLock(path / _LOCK_FILE, blocking=False)
        self._history: Sequence[HistoryRecord] = []
        self._last_plot_time = time.monotonic()
        path.mkdir(parents=True, exist_ok=True)
        file_names = {file.name for file in path.iterdir() if not file.name.startswith(".")}
        has_model = CONFIG_FILE in file_names and b'"captiond"' in (path / CONFIG_FILE).read_bytes()
        generated_file_names = set()
        if (path / _INVENTORY_FILE).exists():
            generated_file_names = {*_RUN_ARTIFACTS, *self._read_inventory()}
        if file_names - generated_file_names and not has_model:
            raise self._build_error("contains other files. Use a new or empty directory.")
        if has_model and _CHECKPOINT_FILE not in file_names and not overwrite:
            raise self._build_error("already contains a model. Use --overwrite to replace it.")

    def __enter__(self) -> Self:
        try:
            self._lock.acquire()
        except Timeout:
            raise self._build_error("is locked by another training run.") from None
        (self.path / _INVENTORY_FILE).touch()
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        # `save_model` keeps the checkpoint, so a run is resumable until the context exits.
        if exception_type is None:
            (self.path / _CHECKPOINT_FILE).unlink(missing_ok=True)
        shutil.rmtree(self.path / _STAGING_DIRECTORY, ignore_errors=True)
        self._lock.release()

    def write_exclusions(self, exclusions: Mapping[str, str]) -> None:
        (self.path / EXCLUSIONS_FILE).unlink(missing_ok=True)
        if exclusions:
            lines = (f"{image_name}\t{reason}\n" for image_name, reason in exclusions.items())
            (self.path / EXCLUSIONS_FILE).write_text("".join(lines), "utf-8")

    def load_checkpoint(self, run_digest: str) -> tuple[list[HistoryRecord], StateDict]:
        """Return the saved history and state, which are empty if there is no run to resume.

        `run_digest` must cover every input that affects the trained weights.
        """
        if not (self.path / _CHECKPOINT_FILE).is_file():
            return [], {}
        with safe_open(self.path / _CHECKPOINT_FILE, "np") as checkpoint:
            if checkpoint.metadata()["run"] == run_digest:
                self._history = json.loads(checkpoint.metadata()["history"])
                state = {name: checkpoint.get_tensor(name) for name in checkpoint.offset_keys()}
                return list(self._history), state
        if not self._overwrite:
            raise self._build_error(
                "contains a checkpoint of another recipe or dataset. Use --overwrite to discard it."
            )
        return [], {}

    def save_checkpoint(
        self, run_digest: str, history: Sequence[HistoryRecord], state: StateDict
    ) -> None:
        staged_path = self._reset_staging_directory() / _CHECKPOINT_FILE
        save_state_dict(state, staged_path, {"run": run_digest, "history": json.dumps(history)})
        staged_path.replace(self.path / _CHECKPOINT_FILE)
        write_history(self.path, history)
        self._history = history
        if time.monotonic() - self._last_plot_time > _PLOT_INTERVAL_S:
            plot_history(self.path, history)
            self._last_plot_time = time.monotonic()

    def save_model(
        self, write_model: Callable[[Path], None], recipe: BaseModel, model_card: str
    ) -> None:
        """Replace any previous model with the files that `write_model(directory)` creates."""
        if self._history:
            plot_history(self.path, self._history)
        staging_directory = self._reset_staging_directory()
        write_model(staging_directory)
        recipe_yaml = yaml.safe_dump(recipe.model_dump(exclude_none=True), sort_keys=False)
        (staging_directory / "recipe.yaml").write_text(recipe_yaml)
        (staging_directory / MODEL_CARD_FILE).write_text(model_card, "utf-8")
        # config.json is deleted first and moved last, so a partially replaced model cannot load.
        staged_paths = sorted(
            staging_directory.iterdir(), key=lambda path: path.name == CONFIG_FILE
        )
        stale_file_names = [CONFIG_FILE, EXPORT_REPORT, *ALL_GRAPHS, *self._read_inventory()]
        if (self.path / TEST_SPLIT_FILE).exists():
            stale_file_names.append(TEST_SPLIT_FILE)
            stale_file_names += (f"{EVALUATION_DIRECTORY}/{name}" for name in report.OUTPUT_FILES)
        for name in stale_file_names:
            (self.path / name).unlink(missing_ok=True)
        (self.path / _INVENTORY_FILE).write_text("".join(f"{path.name}\n" for path in staged_paths))
        for path in staged_paths:  # safetensors creates files with mode 0600
            shutil.copymode(staging_directory / MODEL_CARD_FILE, path)
        for path in staged_paths:
            path.replace(self.path / path.name)

    def _build_error(self, reason: str) -> CaptiondError:
        return CaptiondError(ErrorCode.INVALID_REQUEST, f"{self.path} {reason}", field="--output")

    def _read_inventory(self) -> list[str]:
        return [Path(line).name for line in (self.path / _INVENTORY_FILE).read_text().splitlines()]

    def _reset_staging_directory(self) -> Path:
        staging_directory = self.path / _STAGING_DIRECTORY
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        return staging_directory


def save_state_dict(state: StateDict, path: Path, metadata: dict[str, str] | None = None) -> None:
    save_file({name: np.asarray(array, order="C") for name, array in state.items()}, path, metadata)
