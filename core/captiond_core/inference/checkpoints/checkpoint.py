"""A model's files. Weights are read only from safetensors files, which cannot execute code."""

import hashlib
import json
import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.checkpoints.export_files import ALL_GRAPHS
from captiond_core.schemas.models import DIRECTORY_REVISION_PREFIX
from captiond_core.validation import format_validation_error

ConfigT = TypeVar("ConfigT", bound=BaseModel)

CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
AUXILIARY_FILE_PATTERNS = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt", *ALL_GRAPHS)

_HUB_KERNEL_REFERENCE = re.compile(r'implementation\w*": (\{[^}]*)?"[^"]*/')


class DefectType(Enum):
    MISSING_FILE = auto()
    MISSING_SAFETENSORS = auto()
    CORRUPT_FILE = auto()
    UNSAFE_CONFIG = auto()


class Defect(NamedTuple):
    defect_type: DefectType
    description: str  # completes "The model NAME ..."


@dataclass(frozen=True)
class Checkpoint:
    directory: Path
    revision: str

    @classmethod
    def from_directory(cls, directory: Path, *, name: str) -> Self:
        """Use a digest of the files as the revision, so that editing a file changes it."""
        validate_checkpoint(directory, name=name)
        auxiliary_files = {
            path for pattern in AUXILIARY_FILE_PATTERNS for path in directory.glob(pattern)
        }
        hasher = hashlib.sha256()
        for path in [*sorted(auxiliary_files), *_list_weight_files(directory)]:
            with path.open("rb") as file:
                hasher.update(hashlib.file_digest(file, "sha256").digest())
        return cls(directory, DIRECTORY_REVISION_PREFIX + hasher.hexdigest()[:36])

    def read_config(self) -> dict[str, Any]:
        return dict(json.loads((self.directory / CONFIG_FILE).read_bytes()))

    def parse_config(
        self, config_class: type[ConfigT], architecture: str, **extra_fields: Any
    ) -> ConfigT:
        """Validate config.json, merged with `extra_fields`, as a `config_class`."""
        try:
            return config_class.model_validate(self.read_config() | extra_fields)
        except ValidationError as error:
            raise CaptiondError(
                ErrorCode.MODEL_UNAVAILABLE,
                f"{self.directory} does not contain a supported {architecture} model. "
                f"{format_validation_error(error.errors()[0])}",
            ) from error

    def load_tokenizer(self) -> Any:
        path = self.directory / TOKENIZER_FILE
        if not path.is_file():
            raise CaptiondError(
                ErrorCode.MODEL_UNAVAILABLE, f"{self.directory} has no {TOKENIZER_FILE}."
            )
        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in _list_weight_files(self.directory))

    @cached_property
    def files_by_tensor(self) -> dict[str, Path]:
        paths: dict[str, Path] = {}
        for path in _list_weight_files(self.directory):
            with safe_open(path, "np") as weights:
                paths |= dict.fromkeys(weights.keys(), path)
        return paths

    def load_tensor(self, name: str) -> NDArray[Any]:
        import ml_dtypes  # noqa: F401 - registers bfloat16 with NumPy, and is slow to import

        if name not in self.files_by_tensor:
            raise CaptiondError(
                ErrorCode.MODEL_UNAVAILABLE,
                f"The weights in {self.directory} have no tensor {name}.",
            )
        # Reopen the file for each tensor, so that the whole file is never resident at once.
        with safe_open(self.files_by_tensor[name], "np") as weights:
            return np.asarray(weights.get_tensor(name))


def validate_checkpoint(directory: Path, *, name: str) -> None:
    """Raise `model_unavailable` if `find_defect(directory)` returns a defect."""
    defect = find_defect(directory)
    if defect is None:
        return
    message = f"The model {name} {defect.description}."
    if defect.defect_type is DefectType.MISSING_SAFETENSORS and any(directory.glob("*.bin")):
        message += " Pickled weights are never loaded, as they can run code."
    raise CaptiondError(ErrorCode.MODEL_UNAVAILABLE, message)


def find_defect(directory: Path) -> Defect | None:
    """Return the first defect that prevents loading the checkpoint in `directory`, if any."""
    if not (directory / CONFIG_FILE).is_file():
        return Defect(DefectType.MISSING_FILE, f"has no {CONFIG_FILE}")
    try:
        config = Checkpoint(directory, "").read_config()
        weight_files = _list_weight_files(directory)
    except (ValueError, TypeError, KeyError, AttributeError):
        return Defect(DefectType.CORRUPT_FILE, f"has a corrupt {CONFIG_FILE} or {SHARD_INDEX_FILE}")
    if "transformers_weights" in config or _HUB_KERNEL_REFERENCE.search(json.dumps(config)):
        return Defect(
            DefectType.UNSAFE_CONFIG,
            f"has a {CONFIG_FILE} that references other weights, or code to download",
        )
    return next(filter(None, map(_find_weight_file_defect, weight_files)), None)


def _find_weight_file_defect(path: Path) -> Defect | None:
    if path.suffix != ".safetensors" or (path.name == WEIGHTS_FILE and not path.is_file()):
        return Defect(DefectType.MISSING_SAFETENSORS, f"has no {WEIGHTS_FILE}")
    if not path.is_file():
        return Defect(DefectType.MISSING_FILE, f"has no {path.name}")
    try:
        with safe_open(path, "np"):
            return None
    except SafetensorError:
        return Defect(DefectType.CORRUPT_FILE, f"has a corrupt {path.name}")


def _list_weight_files(directory: Path) -> list[Path]:
    if (directory / WEIGHTS_FILE).is_file() or not (directory / SHARD_INDEX_FILE).is_file():
        return [directory / WEIGHTS_FILE]
    shard_names = json.loads((directory / SHARD_INDEX_FILE).read_bytes())["weight_map"].values()
    return [directory / name for name in sorted(set(shard_names))]
