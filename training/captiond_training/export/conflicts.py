"""Detects files that an export would overwrite but captiond did not write."""

import hashlib
import json
from pathlib import Path

from captiond_core.inference.checkpoints.export_files import EXPORT_REPORT, GPT2_GRAPH, VIT_GRAPH
from captiond_training.export.web import TEMPLATE_DIRECTORY

_PAGE_DIGESTS_FILE = "model/page-digests.json"


def find_third_party_graphs(model_directory: Path) -> list[Path]:
    """Return graph files written by another tool, such as Optimum: they lack `EXPORT_REPORT`."""
    if (model_directory / EXPORT_REPORT).exists():
        return []
    paths = (model_directory / name for name in (VIT_GRAPH, GPT2_GRAPH))
    return [path for path in paths if path.exists()]


def find_edited_page_files(web_directory: Path) -> list[Path]:
    """Return the files that match neither the template nor the last export."""
    digests_path = web_directory / _PAGE_DIGESTS_FILE
    exported_digests = json.loads(digests_path.read_text()) if digests_path.exists() else {}
    return [
        path
        for name, template_digest in _compute_template_digests().items()
        if (path := web_directory / name).is_file()
        and _compute_digest(path) not in {template_digest, exported_digests.get(name)}
    ]


def write_page_digests(web_directory: Path) -> None:
    (web_directory / _PAGE_DIGESTS_FILE).write_text(json.dumps(_compute_template_digests()))


def _compute_template_digests() -> dict[str, str]:
    return {path.name: _compute_digest(path) for path in TEMPLATE_DIRECTORY.iterdir()}


def _compute_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
