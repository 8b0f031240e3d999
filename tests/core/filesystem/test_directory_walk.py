"""Skip reasons and mount points in a directory walk."""

import subprocess
import sys
from pathlib import Path

import pytest

from captiond_core.filesystem.walk import DirectoryWalker
from captiond_core.paths import GlobFilter
from tests.support.service import ROOT


def test_walk_reports_a_reason_for_each_skipped_entry(tmp_path):
    expected = {
        ".DS_Store": "hidden or system file",
        "a.MOV": "video",
        "a.nef": "camera RAW",
        "a.xmp": "sidecar or text file",
        "notes.doc": "not an image",
        "draft.jpg": "excluded",
    }
    for name in [*expected, "a.jpg"]:
        (tmp_path / name).write_text("text")
    (tmp_path / "broken").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    expected |= {"broken": "broken link", "loop": "directory already scanned"}

    walker = DirectoryWalker(GlobFilter(str(tmp_path), exclude=["draft*"]))
    entries = walker.walk_tree(str(tmp_path))
    skipped_entries = [entry for entry in entries if entry.entry_type == "skipped"]
    assert {Path(entry.source).name: entry.skip_reason for entry in skipped_entries} == expected


@pytest.mark.heavy
def test_prune_keeps_files_of_an_unmounted_bind_mount(tmp_path):
    unshare_command = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*unshare_command, "true"]).returncode:
        pytest.skip("A private mount namespace is not permitted.")
    script = """
import subprocess, sys
from pathlib import Path
from tests.support.bulk_harness import BulkHarness

harness = BulkHarness(Path(sys.argv[1]))
harness.write_file("a.jpg")
volume = harness.write_file(".volume/b.jpg").parent
mount_point = harness.directory / "my nas"
mount_point.mkdir()
subprocess.run(["mount", "--bind", volume, mount_point], check=True)
harness.run_job()
subprocess.run(["umount", mount_point], check=True)
names_after_prune = sorted(harness.get_captions(harness.run_job(prune=True)))
names_after_forced_prune = sorted(harness.get_captions(harness.run_job(prune=True, force=True)))
assert names_after_prune == ["a.jpg", "my nas/b.jpg"], names_after_prune
assert names_after_forced_prune == ["a.jpg"], names_after_forced_prune
"""
    subprocess.run([*unshare_command, sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True)
