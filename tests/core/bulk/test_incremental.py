"""Incremental bulk jobs: how earlier runs over a source affect the next one."""

import io
import json
import os
import random
import shutil
from collections import Counter
from contextlib import closing
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import pytest
import sqlalchemy as sa
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from captiond_core.accounts.keys import Caller
from captiond_core.bulk import client_uploads, sources
from captiond_core.bulk.runner import MAX_STEP_CRASHES
from captiond_core.bulk.step_lease import Step
from captiond_core.db import tables
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.storage import StorageError
from tests.support.bulk_harness import BulkHarness, get_expected_caption


def test_rescan_of_unchanged_files_writes_no_file_rows(bulk_harness):
    for name in ("a.jpg", "b/c.png", "b/d/e.HEIC"):
        bulk_harness.write_file(name)
    first_job = bulk_harness.run_job()
    statements = []
    engine = bulk_harness.backends.database.engine
    sa.event.listen(engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    second_job = bulk_harness.run_job()

    assert first_job.bulk.scan.new == 3
    assert second_job.bulk.scan.unchanged == 3
    assert second_job.counts.total == 0
    assert not any(sql.startswith(("INSERT INTO f", "UPDATE files")) for sql in statements)
    assert bulk_harness.count_rows(tables.items) == 3
    assert bulk_harness.get_captions(second_job) == {
        name: get_expected_caption(name) for name in ("a.jpg", "b/c.png", "b/d/e.HEIC")
    }


def test_only_new_content_runs_inference_after_engine_upgrade(bulk_harness):
    for name in ("touched.jpg", "edited.jpg", "renamed.jpg", "copied.jpg", "same.jpg"):
        bulk_harness.write_file(name)
    bulk_harness.apply_action("delete", bulk_harness.run_job().id)  # simulates job expiry
    bulk_harness.update_worker(engine_build="newer-build")
    bulk_harness.write_file("touched.jpg")
    bulk_harness.write_file("edited.jpg", "EDITED.JPG")  # the file size is unchanged
    (bulk_harness.directory / "renamed.jpg").rename(bulk_harness.directory / "moved.jpg")
    shutil.copy(bulk_harness.directory / "copied.jpg", bulk_harness.directory / "copy.jpg")
    bulk_harness.write_file("new.jpg")
    job = bulk_harness.run_job(prune=True)

    assert sorted(bulk_harness.inferred_names) == ["edited.jpg", "new.jpg"]
    assert bulk_harness.get_captions(job)["moved.jpg"] == get_expected_caption("renamed.jpg")
    assert bulk_harness.get_captions(job)["edited.jpg"] == get_expected_caption("EDITED.JPG")
    assert (job.bulk.scan.gone, job.bulk.pruned) == (1, 1)


def test_explicit_model_change_recaptions_but_default_model_change_does_not(bulk_harness):
    def set_model(model, *, is_explicit):
        bulk_harness.update_settings(model=model)
        if not is_explicit:
            bulk_harness.settings.model_fields_set.discard("model")
        bulk_harness.update_worker(model=model, revision=model)

    bulk_harness.write_file("a.jpg")
    set_model("hub/old", is_explicit=False)
    bulk_harness.run_job()
    set_model("hub/new", is_explicit=False)
    bulk_harness.write_file("a.jpg")
    job = bulk_harness.run_job()
    assert bulk_harness.inferred_names == []
    assert bulk_harness.list_source_items(job)[0].model == "hub/old"

    set_model("hub/new", is_explicit=True)
    assert (bulk_harness.run_job().bulk.scan.redone, bulk_harness.inferred_names) == (1, ["a.jpg"])
    assert bulk_harness.run_job().counts.total == 0
    bulk_harness.update_worker(revision="redownloaded")
    assert bulk_harness.run_job().counts.total == 0
    bulk_harness.update_worker(revision="dir-retrained")
    assert (bulk_harness.run_job().bulk.scan.redone, bulk_harness.inferred_names) == (1, ["a.jpg"])


@pytest.mark.parametrize("fields", [{"options": {"max_tokens": 9}}, {"force": True}])
def test_changed_options_or_force_recaption_unchanged_file(bulk_harness, fields):
    bulk_harness.write_file("a.jpg")
    bulk_harness.run_job()
    assert bulk_harness.run_job(**fields).bulk.scan.redone == 1
    assert bulk_harness.inferred_names == ["a.jpg"]


def test_failed_file_is_retried_if_error_is_transient_or_file_changed(bulk_harness):
    for name in ("locked.jpg", "corrupt.jpg", "half.jpg"):
        bulk_harness.write_file(name)
    decode_error = CaptiondError(ErrorCode.UNDECODABLE_IMAGE, "Truncated.")
    bulk_harness.read_errors = {"corrupt.jpg": decode_error, "half.jpg": decode_error}
    bulk_harness.read_errors["locked.jpg"] = CaptiondError(ErrorCode.UNREADABLE_FILE, "Denied.")
    assert bulk_harness.run_job().counts.failed == 3
    bulk_harness.read_errors = {}
    bulk_harness.write_file("half.jpg", "complete content")
    job = bulk_harness.run_job()

    assert sorted(bulk_harness.inferred_names) == ["half.jpg", "locked.jpg"]
    assert job.bulk.scan.failed_before == 1
    assert [item.error and item.error.message for item in bulk_harness.list_source_items(job)] == [
        "Truncated.",
        None,
        None,
    ]


def test_limit_captions_newest_files_and_defers_the_remainder(bulk_harness):
    for name in ("z/old.jpg", "a/middle.jpg", "m.jpg", "b/new.jpg"):
        bulk_harness.write_file(name)
    limited_job = bulk_harness.run_job(limit=2)
    assert bulk_harness.inferred_names == ["new.jpg", "m.jpg"]
    assert set(bulk_harness.get_captions(limited_job)) == {"b/new.jpg", "m.jpg"}
    bulk_harness.run_job()
    assert bulk_harness.inferred_names == ["middle.jpg", "old.jpg"]


def test_dry_run_reports_counts_and_estimate_without_changes(bulk_harness):
    bulk_harness.write_file("same.jpg")
    deleted_path = bulk_harness.write_file("missing.jpg")
    first_job = bulk_harness.run_job()
    deleted_path.unlink()
    for name in ("a.jpg", "b.jpg", "c.mp4"):
        bulk_harness.write_file(name)
    bulk_harness.update_worker(seconds_per_image=30)
    job = bulk_harness.run_job(dry_run=True, prune=True, sidecars=True)

    report = job.bulk.scan
    assert (report.new, report.unchanged, report.gone, job.counts.skipped) == (2, 1, 1, 1)
    assert job.bulk.estimated_seconds == 60
    assert set(bulk_harness.get_captions(first_job)) == {"same.jpg", "missing.jpg"}
    assert not list(bulk_harness.directory.glob("*.txt"))


def test_missing_file_is_hidden_and_restored_without_inference_until_pruned(bulk_harness):
    bulk_harness.write_file("kept.jpg")
    path = bulk_harness.write_file("moved.jpg")
    first_job = bulk_harness.run_job()
    outside_path = path.rename(bulk_harness.directory.parent / "outside")
    assert (
        list(bulk_harness.get_captions(bulk_harness.run_job()))
        == list(bulk_harness.get_captions(first_job))
        == ["kept.jpg"]
    )
    assert len(bulk_harness.search_items()) == 1
    outside_path.rename(path)
    assert bulk_harness.run_job().counts.total == 0
    assert len(bulk_harness.get_captions(first_job)) == 2
    assert len(bulk_harness.search_items()) == 2

    path.unlink()
    bulk_harness.run_job(prune=True)
    for table in (tables.files, tables.captions, tables.images):
        assert bulk_harness.count_rows(table) == 1
    assert bulk_harness.get_job(first_job.id).counts.total == 1
    assert len(bulk_harness.list_items(first_job.id)) == 1


@pytest.mark.parametrize(
    "remaining_names", [[], [".DS_Store"], None], ids=["empty", "no images", "missing"]
)
def test_empty_or_missing_source_directory_removes_nothing(bulk_harness, remaining_names):
    output_path = bulk_harness.directory.parent / "all.jsonl"
    bulk_harness.update_settings(folder_roots=[str(bulk_harness.directory.parent)])
    bulk_harness.write_file("a.jpg")
    first_job = bulk_harness.run_job(output=str(output_path))
    initial_output = output_path.read_text()
    job_id = bulk_harness.start_job(prune=True, output=str(output_path))
    (bulk_harness.directory / "a.jpg").unlink()
    for name in remaining_names or []:
        bulk_harness.write_file(name)
    if remaining_names is None:
        bulk_harness.directory.rmdir()
    job = bulk_harness.run_until_idle(job_id)

    assert job.error.code == ("source_unavailable" if remaining_names is None else "source_empty")
    assert "Nothing was removed" in job.error.message
    assert list(bulk_harness.get_captions(first_job)) == ["a.jpg"]
    assert output_path.read_text() == initial_output


@pytest.mark.parametrize("function_name", ["listdir", "lstat"])
def test_files_in_unlistable_directory_are_not_marked_missing(
    bulk_harness, monkeypatch, function_name
):
    bulk_harness.write_file("a.jpg")
    bulk_harness.write_file("locked/b.jpg")
    bulk_harness.run_job()
    original_function = getattr(os, function_name)

    def deny_locked_directory(path, **kwargs):  # chmod has no effect when tests run as root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return original_function(path, **kwargs)

    monkeypatch.setattr(os, function_name, deny_locked_directory)
    job = bulk_harness.run_job(prune=True)
    assert (job.bulk.scan.unlisted_folders, len(bulk_harness.get_captions(job))) == (1, 2)
    assert "cannot be read: Permission denied." in job.bulk.scan.notes[0]


def test_files_of_unmounted_nested_volume_are_kept(bulk_harness):
    bulk_harness.write_file("a.jpg")
    deleted_path = bulk_harness.write_file("emptied/b.jpg")
    volume_directory = bulk_harness.write_file(".volume/c.jpg").parent
    mount_point = bulk_harness.directory / "nas"
    # The scan treats a symlinked directory as a mount point.
    mount_point.symlink_to(volume_directory)
    bulk_harness.run_job()
    (volume_directory / "c.jpg").unlink()
    deleted_path.unlink()
    assert set(bulk_harness.get_captions(bulk_harness.run_job(prune=True))) == {
        "a.jpg",
        "nas/c.jpg",
    }
    mount_point.unlink()
    mount_point.mkdir()

    for _ in range(2):
        assert set(bulk_harness.get_captions(bulk_harness.run_job(prune=True))) == {
            "a.jpg",
            "nas/c.jpg",
        }
    assert set(bulk_harness.get_captions(bulk_harness.run_job(force=True))) == {"a.jpg"}


def test_files_excluded_by_globs_are_not_marked_missing(bulk_harness):
    file_names = ["a.JPG", "b.png", "2025/c.jpg", "2025/raw/d.jpg", "2026/e.jpg", "2026/2025/f.jpg"]
    for name in file_names:
        bulk_harness.write_file(name)
    bulk_harness.run_job()

    for fields, expected in [
        ({"include": ["*.jpg"], "exclude": ["raw"]}, "acef"),
        ({"include": ["2025/**"]}, "cd"),
        ({"include": ["./2025/"]}, "cd"),
        ({"include": ["2025"]}, "cdf"),
        ({"include": ["*.{png,gif}", f"{bulk_harness.directory}/2026/*.jpg"]}, "be"),
        ({"exclude": ["202?/"]}, "ab"),
    ]:
        job = bulk_harness.run_job(prune=True, **fields)
        assert (
            "".join(sorted(Path(name).stem for name in bulk_harness.get_captions(job))) == expected
        )
    assert bulk_harness.run_job().bulk.scan.unchanged == len(file_names)
    assert bulk_harness.inferred_names == []


def test_special_entries_are_skipped_or_fail_individually(bulk_harness):
    skipped_names = [
        ".DS_Store",
        "._a.jpg",
        "@eaDir/t.jpg",
        "#recycle/r.jpg",
        "v.MOV",
        "r.NEF",
        "a.xmp",
    ]
    for name in [*skipped_names, "a.jpg", os.fsdecode(b"caf\xe9/\xff.jpg")]:
        bulk_harness.write_file(name, "same")
    (bulk_harness.directory / "loop").symlink_to(bulk_harness.directory)
    (bulk_harness.directory / "self.jpg").symlink_to("self.jpg")
    (bulk_harness.directory / "dangling.jpg").symlink_to("missing")
    os.mkfifo(bulk_harness.directory / "pipe.jpg")
    job = bulk_harness.run_job(sidecars=True)

    assert job.counts.succeeded == 2
    assert job.counts.failed == 2
    assert job.counts.skipped == len(skipped_names) + 2
    assert Path(os.fsdecode(bytes(bulk_harness.directory) + b"/caf\xe9/\xff.txt")).exists()


def test_symlinks_and_parent_segments_cannot_escape_roots(bulk_harness):
    private_directory = bulk_harness.directory.with_name("photos-private")
    private_directory.mkdir()
    (private_directory / "secret.jpg").write_text("secret")
    (bulk_harness.directory / "directory").symlink_to(private_directory)
    (bulk_harness.directory / "file.jpg").symlink_to(private_directory / "secret.jpg")
    bulk_harness.write_file("a.jpg")
    swapped_path = bulk_harness.write_file("swapped.jpg")
    for fields in [
        {"source": private_directory},
        {"source": bulk_harness.directory / ".." / private_directory.name},
        {"source": bulk_harness.directory / "directory"},
        {"source": "s3://bucket/photos"},
        {"output": f"{bulk_harness.directory}/directory/all.csv"},
        {"output": f"{bulk_harness.directory}/../all.csv"},
    ]:
        with pytest.raises(CaptiondError, match="outside CAPTIOND_FOLDER_ROOTS"):
            bulk_harness.start_job(**fields)
    job_id = bulk_harness.start_job(sidecars=True)
    bulk_harness.run_step()
    swapped_path.unlink()  # after the scan has recorded the file
    swapped_path.symlink_to(private_directory / "secret.jpg")
    job = bulk_harness.run_until_idle(job_id)

    assert bulk_harness.get_captions(job) == {
        "a.jpg": get_expected_caption("a.jpg"),
        "swapped.jpg": None,
    }
    assert [path.name for path in private_directory.iterdir()] == ["secret.jpg"]


def test_home_directory_and_non_admin_callers_are_rejected(bulk_harness):
    bulk_harness.update_settings(folder_roots=[str(bulk_harness.directory.parent)])
    bulk_harness.write_file("a.jpg")
    bulk_harness.settings.get_home_path("b.jpg").write_text("b")
    assert bulk_harness.run_job(bulk_harness.directory.parent).counts.total == 1
    with pytest.raises(CaptiondError, match="own home"):
        bulk_harness.start_job(bulk_harness.settings.home)
    bulk_harness.caller = Caller(bulk_harness.caller.owner_id, admin=False)
    with pytest.raises(CaptiondError, match="admin"):
        bulk_harness.start_job()


def test_repeated_request_joins_job_and_conflicting_request_requires_restart(bulk_harness):
    bulk_harness.write_file("a.jpg")
    job_id = bulk_harness.start_job(idempotency_key="one")
    bulk_harness.run_step()
    bulk_harness.write_file("late.jpg")
    assert (
        bulk_harness.start_job(idempotency_key="one")
        == bulk_harness.start_job(sidecars=True)
        == job_id
    )
    with pytest.raises(CaptiondError, match=f"{job_id} is unfinished, with other options"):
        bulk_harness.start_job(options={"max_tokens": 9})
    assert bulk_harness.run_until_idle(job_id).counts.succeeded == 2
    assert (bulk_harness.directory / "late.txt").exists()

    forced_job_id = bulk_harness.start_job(force=True)
    assert bulk_harness.start_job(options={"max_tokens": 9}, restart=True) != forced_job_id
    assert bulk_harness.get_job(forced_job_id).status == "cancelled"


def test_joining_recaptions_file_that_changed_during_the_job(bulk_harness):
    bulk_harness.write_file("a.jpg")
    job_id = bulk_harness.start_job()
    bulk_harness.run_step()
    bulk_harness.fetch_batch()
    bulk_harness.caption_batch()
    bulk_harness.write_file("a.jpg", "changed")
    job = bulk_harness.run_job()
    assert job.id == job_id
    assert bulk_harness.get_captions(job) == {"a.jpg": get_expected_caption("changed")}


@pytest.mark.parametrize(
    ("initial_fields", "joining_fields"),
    [({}, {"output_format": "imagefolder", "overwrite": True}), ({"overwrite": True}, {})],
)
def test_joining_does_not_extend_overwrite_to_inherited_outputs(
    bulk_harness, initial_fields, joining_fields
):
    bulk_harness.write_file("a.jpg")
    sidecar_path = bulk_harness.write_file("a.txt", "User caption.")
    bulk_harness.start_job(sidecars=True, window="00:00-00:01", **initial_fields)
    job = bulk_harness.run_job(**joining_fields)
    assert job.status == "completed"
    assert job.bulk.sidecars.kept == 1
    assert sidecar_path.read_text() == "User caption."


def test_retry_keeps_edited_sidecars_and_is_rejected_after_later_job(bulk_harness):
    bulk_harness.write_file("a.jpg")
    bulk_harness.write_file("b.jpg")
    bulk_harness.read_errors["b.jpg"] = CaptiondError(ErrorCode.UNREADABLE_FILE, "Denied.")
    job = bulk_harness.run_job(sidecars=True, overwrite=True)
    sidecar_path = bulk_harness.write_file("a.txt", "User caption.")
    bulk_harness.apply_action("retry", job.id)
    assert bulk_harness.run_until_idle(job.id).status == "completed"
    assert sidecar_path.read_text() == "User caption."
    bulk_harness.run_job()
    with pytest.raises(CaptiondError, match="later job"):
        bulk_harness.apply_action("retry", job.id)


def test_no_output_is_written_if_volume_is_unmounted_during_job(bulk_harness):
    path = bulk_harness.write_file("a.jpg")
    job_id = bulk_harness.start_job(output_format="imagefolder")
    bulk_harness.run_step()
    path.unlink()
    assert bulk_harness.run_until_idle(job_id).error.code == "source_unavailable"
    assert list(bulk_harness.directory.iterdir()) == []


def test_uploaded_list_over_quota_completes_in_several_runs(bulk_harness):
    bulk_harness.update_settings(max_pending_items=2)
    bulk_harness.caller = Caller(bulk_harness.caller.owner_id, admin=False)
    listing = "".join(f'{{"source": "http://h.example/{index}"}}\n' for index in range(3))
    run_counts = []
    for _ in range(2):
        job_id = bulk_harness.start_job("/list.txt", sender={"machine": "laptop", "kind": "list"})
        client_uploads.accept_listing(
            bulk_harness.backends, bulk_harness.caller, job_id, io.BytesIO(listing.encode())
        )
        job = bulk_harness.run_until_idle(job_id)
        run_counts.append((job.counts.succeeded, len(job.bulk.scan.notes)))
    bulk_harness.run_cleanup()
    assert run_counts == [(2, 1), (1, 0)]
    assert list(bulk_harness.backends.storage.list_objects("listings")) == []


def test_list_rescan_is_incremental_by_row_and_preserves_order(bulk_harness):
    lines = ["url,id,context", "http://h.example/1,a,", "http://h.example/1,a,", "htp:/x,b,"]
    list_path = bulk_harness.write_file("list.csv", "\n".join([*lines, "http://h.example/2,c,Mug"]))
    assert bulk_harness.run_job(list_path).counts.failed == 1
    assert bulk_harness.inferred_names == ["1", "2"]

    lines.insert(1, "http://h.example/3,d,")
    bulk_harness.write_file("list.csv", "\n".join([*lines, "http://h.example/2,c,Cup"]))
    job = bulk_harness.run_job(list_path)
    assert (bulk_harness.inferred_names, job.counts.failed) == (["3", "2"], 0)
    assert [(item.index, item.custom_id) for item in bulk_harness.list_source_items(job)] == [
        *enumerate("daabc")
    ]


def test_row_options_override_job_options_and_changes_recaption(bulk_harness):
    def write_list(options):
        rows = [{"url": "http://h.example/1", "options": options}, {"url": "http://h.example/2"}]
        return bulk_harness.write_file("list.jsonl", "\n".join(map(json.dumps, rows)))

    job_options = {"style": "alt-text"}
    bulk_harness.run_job(write_list({"style": "caption", "max_tokens": 9}), options=job_options)
    with bulk_harness.backends.begin_read() as tx:
        options_keys = tx.execute(sa.select(tables.items.c.options).order_by("position")).scalars()
        assert list(map(json.loads, options_keys)) == [{"max_tokens": 9}, job_options]
    bulk_harness.run_job(write_list({"style": "caption", "max_tokens": 10}), options=job_options)
    assert bulk_harness.inferred_names == ["1"]
    job = bulk_harness.run_job(write_list({"model": "other"}), options=job_options)
    assert (job.error.code, "options.model" in job.error.message) == ("invalid_list", True)


def test_repeatedly_crashing_step_fails_only_its_job(bulk_harness):
    bulk_harness.write_file("crashing/a.jpg")
    bulk_harness.write_file("healthy/a.jpg")
    crashing_job_id, healthy_job_id = (
        bulk_harness.start_job(bulk_harness.directory / name) for name in ("crashing", "healthy")
    )

    def expire_step_leases():
        with bulk_harness.backends.begin_write() as tx:
            update = sa.update(tables.jobs).where(tables.jobs.c.step_token.is_not(None))
            tx.execute(update.values(step_due_at=tables.jobs.c.created_at))

    for attempt_index in range(MAX_STEP_CRASHES):
        steps = [Step.claim_next_step(bulk_harness.backends, lambda: False) for _ in range(2)]
        job_ids = [step.job.id for step in steps if step]
        assert job_ids == (
            [crashing_job_id, healthy_job_id] if attempt_index < 2 else [crashing_job_id]
        )
        expire_step_leases()
    assert bulk_harness.run_until_idle(crashing_job_id).error.code == "worker_crashed"
    assert bulk_harness.get_job(healthy_job_id).counts.succeeded == 1


def test_outage_during_step_does_not_count_as_crash(bulk_harness, monkeypatch):
    job_id = bulk_harness.start_job("/list.txt", sender={"machine": "laptop", "kind": "list"})
    listing = io.BytesIO(b'{"source": "http://h.example/1"}')
    client_uploads.accept_listing(bulk_harness.backends, bulk_harness.caller, job_id, listing)
    with monkeypatch.context() as patch:
        patch.setattr(bulk_harness.backends.storage, "get", Mock(side_effect=StorageError("Down")))
        for _ in range(MAX_STEP_CRASHES + 1):
            with pytest.raises(StorageError):
                bulk_harness.run_step()
            with bulk_harness.backends.begin_write() as tx:
                tx.execute(sa.update(tables.jobs).values(step_due_at=tx.now))
    assert bulk_harness.run_until_idle(job_id).counts.succeeded == 1


def test_maximum_length_context_is_stored(bulk_harness):
    bulk_harness.write_file("a.jpg")
    context = "".join(map(chr, random.Random(0).sample(range(0x20000, 0x2A000), 1000)))
    assert bulk_harness.run_job(options={"context": context}).counts.succeeded == 1


def test_admin_bulk_job_is_exempt_from_item_limit_and_quota(bulk_harness):
    bulk_harness.update_settings(max_job_items=2, max_pending_items=2)
    for index in range(5):
        bulk_harness.write_file(f"{index}.jpg")
    job_id = bulk_harness.start_job()
    bulk_harness.run_step()
    bulk_harness.submit_job(["http://h.example/a"])
    assert bulk_harness.run_until_idle(job_id).counts.succeeded == 5


def test_deleting_source_removes_all_its_rows(bulk_harness):
    bulk_harness.write_file("a.jpg")
    bulk_harness.run_job()
    bulk_harness.write_file("a.jpg", "changed")
    sources.delete_source(
        bulk_harness.backends, bulk_harness.caller, bulk_harness.run_job().bulk.source_id
    )
    source_tables = (tables.sources, tables.files, tables.jobs, tables.captions, tables.images)
    assert [bulk_harness.count_rows(table) for table in source_tables] == [0] * 5


FILE_NAMES = st.sampled_from(["a.jpg", "b.jpg", "c/d.jpg", "c/e.jpg"])


class IncrementalScanMachine(RuleBasedStateMachine):
    """After any file changes and interrupted runs, one complete run yields correct results."""

    def __init__(self, harness):
        super().__init__()
        harness.restore_snapshot()
        harness.write_file("permanent.jpg")
        self.harness = harness
        self.job_ids = []

    @rule(name=FILE_NAMES, content=st.sampled_from("xyz"))
    def write_file(self, name, content):
        self.harness.write_file(name, content)

    @rule(name=FILE_NAMES)
    def delete_file(self, name):
        (self.harness.directory / name).unlink(missing_ok=True)

    @rule(prune=st.booleans(), restart=st.booleans())
    def start_job(self, prune, restart):
        self.job_ids.append(self.harness.start_job(prune=prune, restart=restart, sidecars=True))

    @rule(stop_index=st.integers(0, 12))
    def run_step(self, stop_index):
        check_indices = count()
        self.harness.run_step(lambda: next(check_indices) >= stop_index)

    @rule()
    def fetch_batch(self):
        self.harness.fetch_batch()

    @rule()
    def caption_batch(self):
        self.harness.caption_batch()

    @rule()
    def crash_worker(self):
        if not self.harness.claim_fetch():
            self.harness.claim_caption()
        self.harness.advance_time()

    @precondition(lambda self: self.job_ids)
    @rule(action=st.sampled_from(["cancel", "retry", "delete"]))
    def apply_action(self, action):
        latest_job_id = self.job_ids[-1]
        try:
            self.harness.apply_action(action, latest_job_id)
        except CaptiondError as error:
            assert error.code is ErrorCode.SOURCE_BUSY  # noqa: PT017
        if action == "delete":
            self.job_ids = [job_id for job_id in self.job_ids if job_id != latest_job_id]

    @invariant()
    def check_counters(self):
        for job_id in set(self.job_ids):
            items = self.harness.list_items(job_id)
            job_counts = Counter(vars(self.harness.get_job(job_id).counts) | {"skipped": 0})
            assert Counter(item.status for item in items) + Counter(total=len(items)) == job_counts

    def teardown(self):
        job = self.harness.run_job(sidecars=True, restart=True)
        paths = list(self.harness.directory.rglob("*.jpg"))
        expected = {path: get_expected_caption(path.read_text()) for path in paths}
        for items in (self.harness.list_source_items(job), self.harness.search_items()):
            assert {Path(item.source): item.caption for item in items} == expected
        assert {path: path.with_suffix(".txt").read_text() for path in paths} == expected
        assert self.harness.run_job().counts.total == 0


def test_complete_run_is_correct_after_any_changes_and_interruptions(tmp_path):
    with closing(BulkHarness(tmp_path.resolve())) as harness:
        harness.save_snapshot()
        run_state_machine_as_test(
            lambda: IncrementalScanMachine(harness),
            settings=settings(max_examples=40, stateful_step_count=30),
        )
