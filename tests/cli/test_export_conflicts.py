"""`captiond export` does not overwrite files that it did not write."""

import shutil

import pytest

from captiond_core.inference.checkpoints.export_files import VIT_GRAPH
from captiond_training.export import web
from tests.support.service import run_command


@pytest.mark.heavy
@pytest.mark.parametrize("name", [f"model/{VIT_GRAPH}", "page/index.html"])
def test_export_requires_overwrite_for_foreign_graph_or_edited_page(tiny_model, tmp_path, name):
    model_directory = shutil.copytree(tiny_model, tmp_path / "model")
    for path in (tmp_path / name, tmp_path / "page" / web.CONFIG_FILE):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user content")
    arguments = ["export", model_directory]
    if "page" in name:
        arguments += ["--web", tmp_path / "page"]
    assert f"{name} was not written by captiond" in run_command(*arguments).stderr
    # With --overwrite, the command proceeds until it rejects the model type.
    assert "without an export" in run_command(*arguments, "--overwrite").stderr
    assert (tmp_path / name).read_text() == "user content"
