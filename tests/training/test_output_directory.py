"""The output directory of a training run: locking, replacement and format compatibility."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from captiond_core.errors import CaptiondError
from captiond_training.common.output_directory import OutputDirectory
from captiond_training.finetune.recipe import load_recipe


def save_stub_model(path, *file_names, overwrite=False):
    def write_files(directory):
        for name in ("config.json", *file_names):
            (directory / name).write_text('"captiond"')

    with OutputDirectory(path, overwrite=overwrite) as output_directory:
        output_directory.save_model(write_files, load_recipe("lora"), "")


def list_visible_files(directory):
    return {path.name for path in directory.glob("[!.]*")}


def test_save_model_replaces_only_generated_files(tmp_path):
    with OutputDirectory(tmp_path, overwrite=False):
        (tmp_path / "README.md").write_text("Added by the user after a failed run.")
    with pytest.raises(CaptiondError, match="contains other files"):
        save_stub_model(tmp_path, overwrite=True)
    (tmp_path / "README.md").unlink()
    save_stub_model(tmp_path, "first-model.json")
    for name in ("held-out.txt", "export.json", "notes.json"):
        (tmp_path / name).touch()
    save_stub_model(tmp_path, overwrite=True)
    assert list_visible_files(tmp_path) == {"README.md", "config.json", "notes.json", "recipe.yaml"}


def test_second_run_is_rejected_until_lock_is_released(tmp_path):
    with OutputDirectory(tmp_path, overwrite=False):
        with pytest.raises(CaptiondError, match="locked by another") as exception_info:
            save_stub_model(tmp_path)
        assert exception_info.value.field == "--output"
    save_stub_model(tmp_path)
    assert (tmp_path / "config.json").exists()


def test_directory_from_version_without_lock_file_resumes_and_is_replaced(tmp_path):
    (tmp_path / ".training").write_text("old-model.json\nconfig.json\n")
    for name in ("old-model.json", "config.json", "history.csv"):
        (tmp_path / name).write_text('"captiond"')
    metadata = {"run": "digest", "history": json.dumps([{"epoch": 1}])}
    save_file({"best/0": np.ones(2)}, tmp_path / "unfinished.safetensors", metadata)

    with OutputDirectory(tmp_path, overwrite=False) as output_directory:
        history, state = output_directory.load_checkpoint("digest")
    assert history == [{"epoch": 1}]
    assert state["best/0"].tolist() == [1, 1]
    save_stub_model(tmp_path, overwrite=True)
    assert list_visible_files(tmp_path) == {
        "README.md",
        "config.json",
        "history.csv",
        "recipe.yaml",
    }
