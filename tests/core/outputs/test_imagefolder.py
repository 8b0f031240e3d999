"""The imagefolder output, loaded with Hugging Face's `datasets`."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from captiond_core.errors import CaptiondError
from captiond_core.outputs import splits
from captiond_core.schemas.items import Item
from tests.support.bulk_harness import get_expected_caption
from tests.support.output_harness import OutputHarness

LAYOUTS = {
    "no splits": ["a.jpg", "sub/b.png"],
    "split directories": ["train/a.jpg", "train/cats/b.jpg", "test/c.jpg", "val_2/d.jpg"],
    "keyword in a file name": ["steam-train.jpg", "a [1].jpg", "sub/b.jpg"],
    "images outside the splits": ["2024/eye test/a.jpg", "2024/b.jpg", "c.jpg", "__old/test/d.jpg"],
    "keyword in another file": ["a.jpg", "scripts/train.py"],
}


@pytest.fixture
def load_captions(tmp_path, monkeypatch):
    """Return a function that loads a directory as sorted (image path, text) pairs by split."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def load_splits(directory):
        results = []
        for arguments in ({"path": "imagefolder", "data_dir": str(directory)}, {"path": directory}):
            dataset = datasets.load_dataset(
                **{name: str(value) for name, value in arguments.items()},
                cache_dir=str(tmp_path / "datasets"),
                download_mode="force_redownload",
            ).cast_column("image", datasets.Image(decode=False))
            results.append(
                {
                    split: sorted(
                        (Path(row["image"]["path"]).resolve(strict=True), row["text"])
                        for row in rows
                    )
                    for split, rows in dataset.items()
                }
            )
        assert results[0] == results[1]
        root_rows = datasets.load_dataset(
            "imagefolder",
            data_files=str(directory / "metadata.jsonl"),
            cache_dir=str(tmp_path / "datasets"),
        )["train"]
        assert len(root_rows) == sum(map(len, results[0].values()))
        return results[0]

    return load_splits


def create_imagefolder_writer(source_directory):
    writers = OutputHarness(source_directory.parent).create_writers(
        source_directory, output_format="imagefolder"
    )
    return writers.manifest_writer


def write_imagefolder(source_directory):
    """Caption each file in `source` with its name, and return the writer."""
    writer = create_imagefolder_writer(source_directory)
    fields = {"id": "item", "index": 0, "status": "succeeded", "model": "model"}
    paths = sorted(source_directory.iterdir())
    writer.write([[Item(source=str(path), caption=path.name, **fields) for path in paths]])
    return writer


def list_tree(directory):
    return sorted(
        os.path.relpath(Path(parent, name), directory)
        for parent, subdirectories, file_names in os.walk(directory)
        for name in subdirectories + file_names
    )


@pytest.mark.heavy
@pytest.mark.parametrize("create_backends", [dict])
@pytest.mark.parametrize(
    ("layout", "output"),
    [
        *((layout, "photos") for layout in LAYOUTS),
        ("split directories", "export"),
        ("keyword in a file name", "export"),
        ("images outside the splits", "photos/export"),
        ("images outside the splits", "."),
    ],
)
def test_datasets_loads_every_image_with_its_text(bulk_harness, load_captions, layout, output):
    source_directory = bulk_harness.directory / "photos"
    for name in LAYOUTS[layout]:
        bulk_harness.write_file(f"photos/{name}", name)
    output_directory = bulk_harness.directory / output
    image_names = [name for name in LAYOUTS[layout] if not name.endswith(".py")]

    for _ in range(2):
        job = bulk_harness.run_job(
            source_directory, output=str(output_directory), output_format="imagefolder"
        )
        assert (job.error, job.bulk.scan.found) == (None, len(image_names))
    rows_by_split = load_captions(output_directory)
    expected = sorted((source_directory / name, get_expected_caption(name)) for name in image_names)
    assert sorted(row for rows in rows_by_split.values() for row in rows) == expected
    if layout == "split directories":
        row_counts = {split: len(rows) for split, rows in rows_by_split.items()}
        assert row_counts == {"train": 2, "validation": 1, "test": 1}


@pytest.mark.heavy
@given(st.lists(st.sampled_from([*"-_ 1aT", "train", "val", "test", "ing", "dev"]), min_size=1))
def test_split_keywords_match_those_of_datasets(parts):
    from datasets.data_files import DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME
    from wcmatch import glob

    name = "".join(parts)
    assert splits.find_splits(name) == [
        str(split)
        for split, patterns in DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME.items()
        if glob.globmatch(f"{name}/a.jpg", patterns, flags=glob.GLOBSTAR)
    ]


@pytest.mark.heavy
@pytest.mark.parametrize("create_backends", [dict])
@pytest.mark.parametrize(
    ("images", "other_files", "sidecars"),
    [
        (["a.jpg", "b.jpg"], [], True),
        (["a.jpg", "sub/b.png", "c.JPG"], ["1.json", "sub/2.json", "3.json"], False),
    ],
)
def test_other_files_do_not_change_the_loader(
    bulk_harness, load_captions, images, other_files, sidecars
):
    for name in images + other_files:
        bulk_harness.write_file(name)
    assert bulk_harness.run_job(output_format="imagefolder", sidecars=sidecars).error is None
    expected = sorted(
        (bulk_harness.directory / name, get_expected_caption(name)) for name in images
    )
    assert load_captions(bulk_harness.directory) == {"train": expected}


@pytest.mark.heavy
def test_images_that_pillow_cannot_open_are_omitted_and_reported(tmp_path):
    import datasets
    import imagecodecs

    source_directory = tmp_path.resolve() / "photos"
    source_directory.mkdir()
    pixels = np.zeros((16, 16, 3), np.uint8)
    for name in ("a.jpg", "b.tif", "c.avif"):
        Image.fromarray(pixels).save(source_directory / name)
    Image.fromarray(pixels).save(source_directory / "d", "PNG")
    (source_directory / "e.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    for name in ("f.JXL", "g"):
        (source_directory / name).write_bytes(imagecodecs.jpegxl_encode(pixels))
    tifffile.imwrite(source_directory / "h.tif", np.zeros((16, 16), np.float64))

    writer = write_imagefolder(source_directory)
    dataset = datasets.load_dataset(str(source_directory), cache_dir=str(tmp_path / "datasets"))[
        "train"
    ]
    sizes = {}
    for row in dataset:
        with row["image"] as image:  # `datasets` leaves a TIFF's file open
            sizes[row["text"]] = image.size
    assert sizes == dict.fromkeys(["a.jpg", "b.tif", "c.avif", "d"], (16, 16))
    (warning,) = writer.warnings
    assert warning.endswith(f"Pillow cannot open them: 4, such as {source_directory}/e.svg")


def test_heic_images_are_listed(tmp_path):
    source_directory = tmp_path.resolve() / "photos"
    source_directory.mkdir()
    content = io.BytesIO()
    pillow_heif.from_pillow(Image.new("RGB", (16, 16))).save(content)
    for name in ("a.heic", "b"):
        (source_directory / name).write_bytes(content.getvalue())
    assert write_imagefolder(source_directory).warnings == []
    rows = map(json.loads, (source_directory / "metadata.jsonl").read_text().splitlines())
    assert [row["file_name"] for row in rows] == ["a.heic", "b"]


def test_output_directory_is_created_but_not_its_parents(bulk_harness):
    def run_job(output, **fields):
        return bulk_harness.run_job(
            output=f"{bulk_harness.directory}/{output}", output_format="imagefolder", **fields
        )

    bulk_harness.write_file("a.jpg")
    assert run_job("export", dry_run=True).error is None
    for output in ("unmounted/export", "a.jpg/export"):
        assert run_job(output).error.code == "unwritable_output"
        assert bulk_harness.inferred_names == []
    assert list_tree(bulk_harness.directory) == ["a.jpg"]

    assert run_job("export").error is None
    metadata = (bulk_harness.directory / "export/metadata.jsonl").read_text()
    assert get_expected_caption("a.jpg") in metadata


def test_missing_source_is_not_created_as_the_output_directory(tmp_path):
    source_directory = tmp_path.resolve() / "photos"
    writer = create_imagefolder_writer(source_directory)
    with pytest.raises(CaptiondError, match="cannot be written"):
        writer.write([])
    assert not source_directory.exists()


def test_split_files_and_links_are_removed_when_no_longer_needed(bulk_harness):
    bulk_harness.write_file("a.jpg")
    bulk_harness.run_job(output_format="imagefolder")
    assert list_tree(bulk_harness.directory) == ["a.jpg", "metadata.jsonl"]

    image_path = bulk_harness.write_file("steam-train.jpg")
    bulk_harness.run_job(output_format="imagefolder")
    rows = map(
        json.loads, (bulk_harness.directory / "train/metadata.jsonl").read_text().splitlines()
    )
    contents = {(bulk_harness.directory / "train" / row["file_name"]).read_text() for row in rows}
    assert contents == {"a.jpg", "steam-train.jpg"}

    image_path.unlink()
    bulk_harness.run_job(output_format="imagefolder")
    assert list_tree(bulk_harness.directory) == ["a.jpg", "metadata.jsonl", "train"]


def test_user_split_metadata_and_config_are_preserved(bulk_harness):
    bulk_harness.write_file("train/a.jpg")
    metadata_path = bulk_harness.write_file("train/metadata.jsonl", "user's rows")
    job = bulk_harness.run_job(output_format="imagefolder")
    assert (job.error.code, bulk_harness.inferred_names) == ("unwritable_output", [])
    assert metadata_path.read_text() == "user's rows"

    metadata_path.unlink()
    config_path = bulk_harness.write_file(".huggingface.yaml", "license: mit")
    assert bulk_harness.run_job(output_format="imagefolder").error is None
    assert config_path.read_text() == "license: mit"
