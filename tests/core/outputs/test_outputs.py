"""Sidecar and manifest writers, and their protection of user-edited files."""

import csv
import json
import math
import os
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from captiond_core.errors import CaptiondError
from captiond_core.outputs import xmp
from captiond_core.outputs.digest_store import digest_text
from captiond_core.schemas.bulk import SidecarOptions
from tests.support.bulk_harness import get_expected_caption
from tests.support.output_harness import (
    XMP_TEMPLATE,
    InMemoryDigestStore,
    OutputHarness,
    make_captioned_image,
)
from tests.support.sample_images import make_noise_image

RATED_XMP = XMP_TEMPLATE.format("")
DESCRIBED_XMP = XMP_TEMPLATE.format(
    '<dc:description><rdf:Alt><rdf:li xml:lang="de">Oma</rdf:li></rdf:Alt></dc:description>'
)


def test_text_sidecar_applies_options_and_is_updated_and_restored(output_harness):
    output_harness.write_sidecars(
        {"a.b.JPG": "A cat."}, prefix="sks, ", suffix=" photo", extension="caption"
    )
    assert output_harness["a.b.caption"] == "sks, A cat. photo"
    assert output_harness.write_sidecars({"a.b.JPG": "A dog."}, extension=".caption").written == 1
    assert output_harness.write_sidecars({"a.b.JPG": "A dog."}, extension=".caption").written == 0
    (output_harness.path / "a.b.caption").unlink()
    output_harness.write_sidecars({"a.b.JPG": "A dog."}, extension=".caption")
    assert (output_harness["a.b.caption"], output_harness.list_names()) == (
        "A dog.",
        ["a.b.JPG", "a.b.caption"],
    )


def test_user_edited_sidecar_is_replaced_only_with_overwrite(output_harness):
    output_harness.write_sidecars({"edited.jpg": "Old.", "emptied.jpg": "Old."})
    user_texts = {
        "edited.txt": "Old, then edited.",
        "emptied.txt": "",
        "user.txt": "User text.",
        "uppercase.TXT": "User text.",
    }
    for name, text in user_texts.items():
        output_harness[name] = text
    output_harness["blank.txt"] = ""
    captions = {f"{Path(name).stem}.jpg": "New." for name in [*user_texts, "blank.txt"]}

    report = output_harness.write_sidecars(captions)
    assert ({name: output_harness[name] for name in user_texts}, output_harness["blank.txt"]) == (
        user_texts,
        "New.",
    )
    assert (report.kept, len(report.notes)) == (4, 4)
    output_harness.write_sidecars(captions, overwrite=True)
    assert {output_harness[name] for name in user_texts} == {"New."}


def test_jpeg_gets_the_sidecar_when_a_design_file_shares_its_stem(output_harness):
    report = output_harness.write_sidecars(
        {"a.psd": "Layers.", "a.jpg": "Flat.", "b.svg": "Alone."}
    )
    assert (report.clashes, output_harness["a.txt"], output_harness["b.txt"]) == (
        1,
        "Flat.",
        "Alone.",
    )


def test_images_with_the_same_stem_get_no_text_sidecar(output_harness):
    output_harness["a.txt"] = "User text."
    captions = {"a.jpg": "One.", "a.png": "Two.", "b.jpg": "Three.", "b.webp": "Four."}
    report = output_harness.write_sidecars(captions, overwrite=True)
    assert (report.clashes, output_harness["a.txt"], "b.txt" in output_harness.list_names()) == (
        4,
        "User text.",
        False,
    )
    assert output_harness.write_sidecars(captions, format="xmp").written == 4


@pytest.mark.parametrize("sidecar_format", ["txt", "xmp"])
def test_symlinked_sidecar_is_never_followed(tmp_path, sidecar_format):
    allowed_directory = tmp_path.resolve() / "in"
    allowed_directory.mkdir()
    link_target = tmp_path / "outside"
    link_target.write_text("")
    (allowed_directory / f"a.{sidecar_format}").symlink_to(link_target)
    (allowed_directory / f"b.{sidecar_format}").symlink_to("b.jpg")
    report = OutputHarness(allowed_directory).write_sidecars(
        {"a.jpg": "A.", "b.jpg": "B."}, format=sidecar_format, overwrite=True
    )
    assert (report.failed, link_target.read_text()) == (2, "")


@pytest.mark.parametrize("extension", ["jpg", ".PNG", ".mov", "xmp", "../a", ""])
def test_unsafe_sidecar_extension_is_rejected(extension):
    with pytest.raises(ValidationError):
        SidecarOptions(extension=extension)


class CrashingDigestStore(InMemoryDigestStore):
    """Raises `SystemExit` after `remaining_step_count` steps. Each `put` counts two steps."""

    remaining_step_count = math.inf

    def put(self, digests):
        self._count_step()
        super().put(digests)
        self._count_step()

    def _count_step(self):
        if self.remaining_step_count == 0:
            raise SystemExit
        self.remaining_step_count -= 1


@given(st.lists(st.tuples(st.sampled_from("xyz"), st.integers(0, 5)), max_size=8))
def test_sidecar_write_recovers_from_a_crash_at_any_step(write_attempts):
    with tempfile.TemporaryDirectory() as path:
        harness = OutputHarness(Path(path).resolve())
        harness.digest_store = CrashingDigestStore()
        for caption, crash_index in write_attempts:
            harness.digest_store.remaining_step_count = crash_index
            with suppress(SystemExit):
                harness.write_sidecars({"a.jpg": caption})
        harness.digest_store.remaining_step_count = math.inf
        assert (harness.write_sidecars({"a.jpg": "x"}).kept, harness["a.txt"]) == (0, "x")


@pytest.mark.parametrize("name", ["a.jpg.xmp", "a.xmp", "a.XMP"])
def test_xmp_merge_preserves_other_fields_and_file_mode(output_harness, name):
    output_harness[name] = RATED_XMP
    (output_harness.path / name).chmod(0o640)
    output_harness.write_sidecars({"a.jpg": "A cat."}, format="xmp")
    output_harness[name] = output_harness[name].replace('Rating="4"', 'Rating="5"')
    output_harness.write_sidecars({"a.jpg": "A <b> & dog."}, format="xmp")

    assert output_harness.list_names() == sorted(["a.jpg", name])
    assert xmp.read_captions(output_harness[name].encode()) == {"A <b> & dog."}
    assert all(text in output_harness[name] for text in ('Rating="5"', "Zoë"))
    assert stat.S_IMODE((output_harness.path / name).stat().st_mode) == 0o640


def test_user_xmp_description_is_neither_replaced_nor_shadowed(output_harness):
    output_harness["a.jpg.xmp"] = output_harness["b.xmp"] = output_harness["c.xmp"] = DESCRIBED_XMP
    output_harness["c.jpg.xmp"] = RATED_XMP
    output_harness["d.xmp"] = "<not closed"
    output_harness["e.xmp"] = (
        '<!DOCTYPE a [<!ENTITY e SYSTEM "a.jpg">]>' + XMP_TEMPLATE.partition("\n")[2]
    )
    original_texts = {name: output_harness[name] for name in output_harness.list_names()}
    captions = dict.fromkeys(("a.jpg", "b.jpg", "c.jpg", "d.jpg", "e.jpg"), "A woman.")

    report = output_harness.write_sidecars(captions, format="xmp")
    assert (report.kept, report.failed) == (3, 2)
    assert {
        name: output_harness[name] for name in output_harness.list_names() if "xmp" in name
    } == original_texts
    output_harness.write_sidecars(captions, format="xmp", overwrite=True)
    assert xmp.read_captions(output_harness["b.xmp"].encode()) == {"A woman."}
    assert ('Rating="4"' in output_harness["b.xmp"], output_harness["d.xmp"]) == (
        True,
        "<not closed",
    )


def test_xmp_sidecar_is_skipped_for_an_image_with_an_embedded_description(bulk_harness):
    bulk_harness.write_file("described.jpg", f"pixels {DESCRIBED_XMP} pixels")
    bulk_harness.write_file("rated.jpg", f"pixels {RATED_XMP} pixels")
    assert bulk_harness.run_job(sidecars={"format": "xmp"}).bulk.sidecars.kept == 1
    assert [path.name for path in bulk_harness.directory.glob("*.xmp")] == ["rated.jpg.xmp"]
    job = bulk_harness.run_job(sidecars={"format": "xmp"}, overwrite=True)
    assert job.bulk.sidecars.written == 1


@given(st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1).filter(str.strip))
def test_caption_round_trips_through_xmp(caption):
    assert xmp.read_captions(xmp.set_caption(DESCRIBED_XMP.encode(), caption)) == {caption.strip()}


@pytest.mark.heavy
def test_xmp_sidecars_interoperate_with_exiftool(output_harness):
    def run_exiftool(*arguments):
        return subprocess.check_output(
            ["exiftool", "-q", *arguments], cwd=output_harness.path, text=True
        )

    def read_tags(name):
        return json.loads(run_exiftool("-j", "-G1", "-validate", "-warning", "-xmp:all", name))[0]

    (output_harness.path / "real.jpg").write_bytes(make_noise_image(0, image_format="JPEG"))
    run_exiftool("-Rating=3", "-Subject=beach", "-XMP:GPSLatitude=48.1", "-o", "b.xmp", "real.jpg")
    original_tags = read_tags("b.xmp")
    output_harness.write_sidecars(
        {"a.jpg": 'A "café" & <more>.', "b.jpg": "A beach."}, format="xmp"
    )

    for name, text in (("a.jpg.xmp", 'A "café" & <more>.'), ("b.xmp", "A beach.")):
        tags = read_tags(name)
        assert tags["XMP-dc:Description"] == tags["XMP-iptcCore:AltTextAccessibility"] == text
        assert tags["ExifTool:Validate"] == "OK"
    assert original_tags.items() <= read_tags("b.xmp").items()

    run_exiftool("-overwrite_original", "-Rating=5", "a.jpg.xmp")
    run_exiftool("-overwrite_original", "-Description=User text", "b.xmp")
    report = output_harness.write_sidecars({"a.jpg": "New.", "b.jpg": "New."}, format="xmp")
    assert (report.written, read_tags("b.xmp")["XMP-dc:Description"]) == (1, "User text")


def test_sidecars_are_written_during_the_job_and_for_unchanged_files(bulk_harness):
    bulk_harness.write_file("old.jpg")
    bulk_harness.run_job()
    for index in range(20):
        bulk_harness.write_file(f"{index}.jpg")
    job_id = bulk_harness.start_job(sidecars=True)
    bulk_harness.run_step()
    bulk_harness.fetch_batch()
    bulk_harness.caption_batch()
    bulk_harness.run_step()
    assert len(list(bulk_harness.directory.glob("*.txt"))) == 16
    assert bulk_harness.run_until_idle(job_id).bulk.sidecars.written == 21
    assert (bulk_harness.directory / "old.txt").read_text() == get_expected_caption("old.jpg")


def test_manifest_lists_the_whole_source_in_each_format(bulk_harness):
    bulk_harness.write_file("=old.jpg")
    bulk_harness.run_job()
    bulk_harness.write_file("a b/new.jpg")
    for output in ("all.csv", "all.jsonl"):
        bulk_harness.run_job(output=str(bulk_harness.directory / output))
    bulk_harness.run_job(output_format="imagefolder")

    with (bulk_harness.directory / "all.csv").open() as file:
        assert [row["cached"] for row in csv.DictReader(file)] == ["true", "false"]
    assert (bulk_harness.directory / "all.jsonl").read_text().count('"succeeded"') == 2
    metadata_lines = (bulk_harness.directory / "metadata.jsonl").read_text().splitlines()
    assert list(map(json.loads, metadata_lines)) == [
        {"file_name": name, "text": get_expected_caption(name)}
        for name in ("=old.jpg", "a b/new.jpg")
    ]


def test_unwritable_output_fails_the_job_before_inference(bulk_harness, monkeypatch):
    bulk_harness.write_file("a.jpg")
    bulk_harness.write_file("read-only/b.jpg")
    user_file_path = bulk_harness.write_file("metadata.jsonl", '{"text": "User text."}')
    jobs = [
        bulk_harness.run_job(output_format="imagefolder"),
        bulk_harness.run_job(output=f"{bulk_harness.directory}/no/such.csv"),
    ]
    create_temporary_file = tempfile.TemporaryFile

    def create_file_or_deny(**kwargs):  # root bypasses file permissions
        if kwargs["dir"].name == "read-only":
            raise PermissionError(13, "Permission denied")
        return create_temporary_file(**kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, _: "read-only" not in str(path))
        patch.setattr(tempfile, "TemporaryFile", create_file_or_deny)
        jobs.append(bulk_harness.run_job(sidecars=True))
        bulk_harness.write_file("read-only/b.txt")  # no sidecar has to be created in `read-only`
        assert bulk_harness.run_job(sidecars=True).error is None

    assert {(job.error.code, job.counts.total) for job in jobs} == {("unwritable_output", 0)}
    assert "User text" in user_file_path.read_text()
    assert bulk_harness.run_job(output_format="imagefolder", overwrite=True).error is None
    assert bulk_harness.run_job(output_format="imagefolder").error is None
    user_file_path.write_text(user_file_path.read_text().replace("a.jpg", "edited.jpg"))
    assert "edited since" in bulk_harness.run_job(output_format="imagefolder").error.message


def test_sidecars_are_tracked_across_directory_renames(output_harness):
    def write_caption(source_directory, former_sources, caption):
        writer = output_harness.create_writers(
            source_directory, former_sources, sidecars=True
        ).create_sidecar_writer()
        image_paths = [source_directory / "a.jpg", source_directory / "edited.jpg"]
        writer.write_items(make_captioned_image(image_path, caption) for image_path in image_paths)
        return (source_directory / "a.txt").read_text(), (
            source_directory / "edited.txt"
        ).read_text()

    first_path, second_path, third_path = (
        output_harness.path / name for name in ("first", "second", "third")
    )
    first_path.mkdir()
    write_caption(first_path, [], "One.")
    (first_path / "edited.txt").write_text("User text.")
    assert write_caption(first_path.rename(third_path), [first_path, second_path], "Two.") == (
        "Two.",
        "User text.",
    )
    assert write_caption(
        third_path.rename(first_path), [first_path, second_path, third_path], "One."
    ) == ("One.", "User text.")


@pytest.mark.parametrize("sidecar_format", ["txt", "xmp"])
def test_sidecar_renamed_with_its_image_receives_corrections(output_harness, sidecar_format):
    def write_correction(correction):
        sidecars = {"format": sidecar_format, "prefix": "sks, "}
        writer = output_harness.create_writers(
            output_harness.path, sidecars=sidecars
        ).create_sidecar_writer()
        return writer.write_items(
            [make_captioned_image(output_harness.path / "b.jpg", correction, "A cat.")]
        )

    output_harness.write_sidecars({"a.jpg": "A cat."}, format=sidecar_format, prefix="sks, ")
    for name in output_harness.list_names():
        (output_harness.path / name).rename(output_harness.path / f"b{name[1:]}")
    sidecar_name = output_harness.list_names()[1]
    model_content = output_harness[sidecar_name]
    assert write_correction("Tom.").replaced == 1
    assert "sks, Tom." in output_harness[sidecar_name]

    output_harness[sidecar_name] = model_content  # the user restores the model's text
    assert (write_correction("Tommy.").kept, output_harness[sidecar_name]) == (1, model_content)


def test_moved_manifest_is_recognized_by_its_digest(output_harness):
    output_harness["moved.csv"] = "generated\n"
    manifest_writer = output_harness.create_writers(
        output_harness.path, output=f"{output_harness.path}/moved.csv"
    ).manifest_writer
    with pytest.raises(CaptiondError, match="did not write"):
        manifest_writer.check_write_access()
    output_harness.digest_store.put({digest_text("/former/all.csv"): [digest_text("generated\n")]})
    manifest_writer.write([])
    assert output_harness["moved.csv"].startswith("id,")


def test_database_digest_store_recognizes_a_renamed_manifest(bulk_harness):
    bulk_harness.write_file("a.jpg")
    old_path = bulk_harness.directory / "old.csv"
    bulk_harness.run_job(output=str(old_path))
    bulk_harness.write_file("b.jpg")
    new_path = old_path.rename(bulk_harness.directory / "new.csv")
    assert bulk_harness.run_job(output=str(new_path)).error is None
    assert "b.jpg" in new_path.read_text()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-8-sig"])
def test_xmp_in_any_unicode_encoding_is_merged(output_harness, encoding):
    for name, packet in (("a.xmp", RATED_XMP), ("b.xmp", DESCRIBED_XMP)):
        declared_packet = packet.replace("UTF-8", "UTF-8" if "8" in encoding else encoding[:6])
        (output_harness.path / name).write_bytes(f"{declared_packet}\n\0".encode(encoding))
    report = output_harness.write_sidecars({"a.jpg": "A café.", "b.jpg": "A dog."}, format="xmp")
    assert (report.written, report.kept, report.failed) == (1, 1, 0)
    assert xmp.read_captions(output_harness["a.xmp"].encode()) == {"A café."}
    assert all(text in output_harness["a.xmp"] for text in ('Rating="4"', "Zoë"))


def test_scan_removes_temporary_file_only_after_its_writer_exits(bulk_harness):
    script = """
import sys
from pathlib import Path
from captiond_core.atomic_write import write_atomically
with write_atomically(Path(sys.argv[1], "a.txt")) as file:
    print(file.name, flush=True)
    sys.stdin.read()
"""
    directory = bulk_harness.write_file("sub/a.jpg").parent
    user_file_path = bulk_harness.write_file("sub/.captiond-notes")
    command = [sys.executable, "-c", script, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer_process:
        temporary_path = Path(writer_process.stdout.readline().decode().strip())
        bulk_harness.run_job(sidecars=True)
        assert temporary_path.exists()
        writer_process.kill()
    bulk_harness.run_job(dry_run=True)
    assert temporary_path.exists()
    bulk_harness.run_job(sidecars=True)
    assert (temporary_path.exists(), user_file_path.exists()) == (False, True)
