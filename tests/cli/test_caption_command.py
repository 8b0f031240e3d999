"""`captiond caption`."""

import csv
import json
import os
import subprocess
import sys
import tracemalloc
from contextlib import closing
from itertools import islice

import pytest

from captiond.output_file import OutputFile
from captiond_core import offline
from captiond_core.errors import CaptiondError
from captiond_core.filesystem.walk import find_images
from captiond_core.inference.backend import CaptionResult
from captiond_core.schemas.items import Caption, Item
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings
from tests.support.sample_images import make_noise_image
from tests.support.service import build_environment, run_command


@pytest.fixture
def run_caption(tmp_path, cache_dir, tiny_model):
    def run_caption_command(*arguments, model=tiny_model):
        return run_command(
            "caption", *arguments, model=model, cache_dir=cache_dir, home=tmp_path / "home"
        )

    return run_caption_command


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def test_offline_caption_matches_service_caption(run_caption, real_service, photos, tmp_path):
    path = write_files(tmp_path, {"cat.jpg": photos["cat"]}) / "cat.jpg"
    result = run_caption(path, "--threads", "1", model="")
    assert (result.returncode, result.stdout) == (
        0,
        f"{path}\t{real_service.client.caption(path).caption}\n",
    )
    assert not (tmp_path / "home").exists()


def test_caption_skips_non_images_and_reports_unreadable_files(run_caption, tmp_path):
    non_utf8_name = os.fsdecode(b"caf\xe9.jpg")
    image_names = ["a.JPG", "a.png", non_utf8_name, "no extension", "sub/copy.png"]
    skipped_names = [
        ".DS_Store",
        "._a.jpg",
        "@eaDir/a.jpg",
        "#recycle/a.jpg",
        "a.txt",
        "a.NEF",
        "a.mov",
    ]
    files = {name: make_noise_image(name) for name in image_names + skipped_names}
    files |= {"sub/copy.png": files["a.png"], "notes.doc": b"notes", "page.jpg": b"<html>"}
    directory = write_files(tmp_path / "images", files)
    (directory / "sub" / "loop").symlink_to(directory)
    (directory / "missing.jpg").symlink_to("nonexistent")
    os.mkfifo(directory / "pipe.jpg")

    result = run_caption(directory, tmp_path / "typo.jpg", "--output", tmp_path / "out.jsonl")
    items = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert {
        os.path.relpath(item["source"], directory): item["error"]["code"]
        if item["error"]
        else item["cached"]
        for item in items
    } == {
        "a.JPG": False,
        "a.png": False,
        "caf\\xe9.jpg": False,
        "missing.jpg": "unreadable_file",
        "no extension": False,
        "page.jpg": "unsupported_format",
        "sub/copy.png": True,
        "../typo.jpg": "unreadable_file",
    }
    assert [item["index"] for item in items] == list(range(8))
    assert list(items[0]) == list(Item.model_fields)
    assert (result.returncode, result.stdout) == (1, "")
    assert "5 captioned, 3 failed, 10 skipped" in result.stderr
    assert "Skipped: hidden or system file: 4, " in result.stderr


def test_csv_output_keeps_input_order_across_batches(run_caption, tmp_path):
    directory = write_files(
        tmp_path / "images",
        {f"{index:02}.png": make_noise_image(index % 37) for index in range(50)},
    )
    assert run_caption(directory, "-o", tmp_path / "out.CSV").returncode == 0
    rows = list(csv.DictReader((tmp_path / "out.CSV").read_text().splitlines()))
    assert [row["source"][-6:] for row in rows] == [f"{index:02}.png" for index in range(50)]
    assert [row["caption"] for row in rows[37:]] == [row["caption"] for row in rows[:13]]
    assert len({row["caption"] for row in rows}) > 1


def test_startup_failure_leaves_existing_files_unchanged(run_caption, tmp_path):
    files = {"a.jpg": make_noise_image(0), "out.jsonl": b"existing\n"}
    directory = write_files(tmp_path / "files", files)
    assert run_caption(directory, "--output", directory / "a.jpg").returncode == 2
    result = run_caption(directory, "--output", directory / "out.jsonl", model=directory)
    assert (result.returncode, "has no config.json" in result.stderr) == (1, True)
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == files


def test_caption_imports_no_torch_and_opens_no_network_connection(tmp_path, cache_dir, tiny_model):
    script = """
import sys
network_events = {"socket.connect", "socket.getaddrinfo"}
sys.addaudithook(lambda event, _: event in network_events and print(event))
from captiond.main import app
app(["caption", sys.argv[1], "--output", sys.argv[2]], standalone_mode=False)
print(sorted({"openvino_telemetry", "tensorflow", "torch"} & set(sys.modules)))
"""
    image_path = write_files(tmp_path, {"a.png": make_noise_image(0)}) / "a.png"
    user_home = tmp_path / "user"  # inference runtimes write telemetry under HOME
    user_home.mkdir()
    environment = {
        name: value
        for name, value in build_environment(model=tiny_model, cache_dir=cache_dir).items()
        if "TELEMETRY" not in name and not name.startswith("XDG_") and name != "CI"
    }
    stdout = subprocess.check_output(
        [sys.executable, "-c", script, image_path, tmp_path / "out.csv"],
        env=environment | {"HOME": str(user_home)},
        text=True,
    )
    assert stdout == "[]\n"
    assert not list(user_home.iterdir())


def test_unrelated_output_file_requires_overwrite(run_caption, tmp_path):
    directory = write_files(
        tmp_path / "files", {"a.jpg": make_noise_image(0), "prices.csv": b"sku,price\n1,2\n"}
    )
    output_path = directory / "prices.csv"
    arguments = (directory / "a.jpg", "--output", output_path)
    result = run_caption(*arguments)
    assert (result.returncode, "--overwrite" in result.stderr) == (1, True)
    assert (output_path.read_text(), len(list(directory.iterdir()))) == ("sku,price\n1,2\n", 2)
    assert run_caption(*arguments, "--overwrite").returncode == 0
    assert output_path.read_text().startswith("id,")


def write_output_file(path, cache_directory, item_id="0"):
    item = Item(id=item_id, index=0, source="a.jpg", status="succeeded", caption="Cat.", model="m")
    with OutputFile(path, path.suffix[1:], cache_directory, overwrite=False).open() as write_item:
        write_item(item)


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_only_unedited_generated_output_is_replaced(tmp_path, name):
    output_path = tmp_path / name
    for cache_name in ("cache", "cache", "empty cache"):
        write_output_file(output_path, tmp_path / cache_name)
    output_path.write_text(output_path.read_text().replace("Cat.", "Tom."))
    with pytest.raises(CaptiondError, match="edited since"):
        write_output_file(output_path, tmp_path / "cache")

    job_export_path = tmp_path / f"job-{name}"
    write_output_file(job_export_path, tmp_path / "cache", item_id="item_1")
    with pytest.raises(CaptiondError, match="--overwrite"):
        write_output_file(job_export_path, tmp_path / "another cache")

    (partial_path := tmp_path / f"new-{name}.partial").write_text("User content.")
    with pytest.raises(CaptiondError, match="partial"):
        write_output_file(tmp_path / f"new-{name}", tmp_path / "cache")
    assert ("Tom." in output_path.read_text(), partial_path.read_text()) == (True, "User content.")


def test_output_is_replaced_with_missing_columns_but_not_with_extra_columns(tmp_path):
    header = "id,index,source,status,caption,confidence,model,cached"
    (output_path := tmp_path / "out.csv").write_text(
        f"{header},notes\n0,0,a,succeeded,A,1,m,false,x\n"
    )
    with pytest.raises(CaptiondError, match="--overwrite"):
        write_output_file(output_path, tmp_path / "cache")
    output_path.write_text(f"{header}\n0,0,a,succeeded,A,1,m,false\n")
    write_output_file(output_path, tmp_path / "cache")
    assert "Cat." in output_path.read_text()


class EchoCaptioner:
    """Returns each file's decoded content as its caption, in batches of 8."""

    def __init__(self, home):
        self.settings = Settings(home=home)
        self.inference_count = 0

    def validate_options(self, options):
        pass

    def caption_images(self, files):
        while batch := list(islice(files, 8)):
            for key, content, options in batch:
                self.inference_count += 1
                caption = Caption(text=content.decode(), confidence=1, truncated=False)
                yield key, CaptionResult(caption, None, options, 1, 1)


@pytest.mark.parametrize("distinct_count", [3, 10_000])
def test_peak_memory_does_not_grow_with_file_count(tmp_path, monkeypatch, distinct_count):
    monkeypatch.setattr(offline, "_MAX_WAITING_ITEMS", 32)

    def measure_peak_bytes(file_count):
        contents = {
            f"{index // 100}/{index}.jpg": b"%d" % (index % distinct_count)
            for index in range(file_count)
        }
        directory = write_files(tmp_path / str(file_count), contents)
        captioner = EchoCaptioner(tmp_path / "home")
        item_count = 0
        tracemalloc.start()
        with closing(offline.FileList(find_images([directory]))) as files:
            for item in offline.caption_files(captioner, files, Options()):
                file_index = int(item.source.rpartition("/")[2].removesuffix(".jpg"))
                assert (item.index, item.caption) == (item_count, str(file_index % distinct_count))
                item_count += 1
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert item_count == file_count
        assert captioner.inference_count == min(file_count, distinct_count)
        return peak_bytes

    baseline_bytes = measure_peak_bytes(300)
    assert measure_peak_bytes(1800) - baseline_bytes < 1500 * 100
