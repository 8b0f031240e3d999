"""How Hugging Face's `datasets` infers splits from names (see its `data_files.py`).

If any directory or file has a split's keyword in its name, only the files under such a name are
loaded. A `metadata.jsonl` at the root is not among them.
"""

import os
import re
from collections import Counter
from dataclasses import dataclass, field

from captiond_core.paths import escape_path, unescape_path
from captiond_core.schemas.bulk import IMAGEFOLDER_FILE

_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_SEPARATOR = "[-._ 0-9]"
_DIRECTORY_PATTERNS = {
    split: re.compile(f"(^|{_SEPARATOR})({keywords})({_SEPARATOR}|$)")
    for split, keywords in _KEYWORDS.items()
}
_FILE_PATTERN = re.compile(f"(^|{_SEPARATOR})({'|'.join(_KEYWORDS.values())}){_SEPARATOR}")
_IGNORED_DIRECTORY_PREFIXES = (".", "__")


def find_splits(directory: str) -> list[str]:
    """Return the splits that load the files in `directory`, a relative path."""
    return [
        split
        for split, pattern in _DIRECTORY_PATTERNS.items()
        if any(map(pattern.search, directory.split("/")))
    ]


def find_split_directory(root: str, directory: str) -> str:
    """Return the shortest prefix of `directory` that is in all of its splits, or "" for none."""
    split_directory = prefix = ""
    for name in directory.split("/"):
        prefix = f"{prefix}/{name}" if prefix else name
        is_link = os.path.islink(unescape_path(f"{root}/{prefix}"))  # noqa: PTH114
        if is_link or name.startswith(_IGNORED_DIRECTORY_PREFIXES):  # `datasets` does not enter it
            break
        if find_splits(prefix) != find_splits(split_directory):
            split_directory = prefix
    return split_directory


@dataclass
class DirectorySummary:
    """The files under a root from which `datasets` infers its splits and its loader."""

    directories_with_metadata: set[str] = field(default_factory=set)  # relative to the root
    has_other_split_files: bool = False
    suffix_counts: Counter[str] = field(default_factory=Counter)  # without metadata files

    @classmethod
    def from_directory(cls, root: str) -> "DirectorySummary":
        summary = cls()
        root_path = unescape_path(root)
        for path, subdirectories, file_names in os.walk(root_path):
            subdirectories[:] = [
                name for name in subdirectories if not name.startswith(_IGNORED_DIRECTORY_PREFIXES)
            ]
            directory = escape_path(path.removeprefix(root_path).lstrip("/"))
            is_in_split = bool(find_splits(directory))
            for name in file_names:
                if is_in_split and name == IMAGEFOLDER_FILE:
                    summary.directories_with_metadata.add(directory)
                elif not name.startswith(".") and (is_in_split or _FILE_PATTERN.search(name)):
                    summary.has_other_split_files = True
                if name != IMAGEFOLDER_FILE and not name.startswith("."):
                    for part in name.lower().split(".")[1:]:  # `a.jpg.txt` counts for both
                        summary.suffix_counts[f".{part}"] += 1
        return summary
