"""Corrections and stored results across edits, renames, failures, reruns and deletions."""

import io
import json
import tempfile
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest
import sqlalchemy as sa
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from captiond import ApiError
from captiond_core.bulk import client_uploads, sources
from captiond_core.db import tables
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.search import queries as search_queries
from tests.support.bulk_harness import BulkHarness, get_expected_caption
from tests.support.sample_images import make_noise_image
from tests.support.service import wait_until

NOT_FOUND_ERROR = CaptiondError(ErrorCode.HTTP_ERROR, "The host returned 404.")


def correct_file(bulk_harness, job, name, text, **options):
    [item] = [
        item for item in bulk_harness.list_source_items(job) if item.source.endswith(f"/{name}")
    ]
    return bulk_harness.correct_caption(item.id, text, **options)


def run_image_job(bulk_harness, *images):
    job_id = bulk_harness.submit_job(list(images))
    bulk_harness.run_until_idle(job_id)
    return job_id


def write_url_list(bulk_harness, *rows):
    lines = ["url,id,context", *(f"http://h.example/{row}" for row in rows)]
    return bulk_harness.write_file("list.csv", "\n".join(lines))


def list_captions(bulk_harness, job):
    return [item.caption for item in bulk_harness.list_source_items(job)]


def list_corrections(bulk_harness):
    with bulk_harness.backends.begin_read() as tx:
        return set(tx.execute(sa.select(tables.corrections.c.text)).scalars())


def test_correction_is_preserved_after_metadata_edit_rename_and_new_context(bulk_harness):
    path = bulk_harness.write_file("a.jpg", "cat")
    correct_file(bulk_harness, bulk_harness.run_job(sidecars=True), "a.jpg", "Felix.")
    path.unlink()
    bulk_harness.write_file("b.jpg", "cat#rating=5")
    job = bulk_harness.run_job(sidecars=True, prune=True, options={"context": "Pets"})

    assert bulk_harness.get_captions(job) == {"b.jpg": "Felix."}
    assert (bulk_harness.directory / "b.txt").read_text() == "Felix."
    assert (job.bulk.pruned, job.bulk.corrections.kept, job.bulk.corrections.outdated) == (1, 0, 0)
    assert [item.caption for item in bulk_harness.list_items(job.id)] == ["Felix."]
    assert [Path(item.source).name for item in bulk_harness.search_items("felix")] == ["b.jpg"]


def test_correction_is_hidden_for_another_task_and_restored_for_its_task(bulk_harness):
    bulk_harness.write_file("a.jpg", "cat")
    correct_file(bulk_harness, bulk_harness.run_job(), "a.jpg", "Felix.")
    prompt_job = bulk_harness.run_job(options={"prompt": "How many?"})
    assert list_captions(bulk_harness, prompt_job) == [get_expected_caption("cat")]
    assert prompt_job.bulk.corrections.outdated == 0
    context_job = bulk_harness.run_job(options={"context": "Pets"})
    assert list_captions(bulk_harness, context_job) == ["Felix."]


def test_correction_is_kept_and_reported_as_outdated_when_pixels_change(bulk_harness):
    bulk_harness.write_file("a.jpg", "cat")
    correct_file(bulk_harness, bulk_harness.run_job(), "a.jpg", "Felix.")
    bulk_harness.write_file("a.jpg", "dog")
    job = bulk_harness.run_job(prune=True)
    report = job.bulk.corrections
    assert (list_captions(bulk_harness, job), report.outdated) == ([get_expected_caption("dog")], 1)
    assert report.notes[0].startswith(f"{bulk_harness.directory}/a.jpg: ")
    assert "Felix." in report.notes[0]

    bulk_harness.write_file("a.jpg", "cat#rating=1")
    assert list_captions(bulk_harness, bulk_harness.run_job()) == ["Felix."]


def test_rows_with_the_same_image_keep_separate_corrections(bulk_harness):
    path = write_url_list(bulk_harness, "1,s,Small", "1,m,Medium", "1,l,Large")
    small_item, medium_item, _ = bulk_harness.list_source_items(bulk_harness.run_job(path))
    bulk_harness.correct_caption(small_item.id, "Small shirt.")
    bulk_harness.correct_caption(medium_item.id, "Medium shirt.")
    write_url_list(bulk_harness, "1,s,Medium", "1,m,Small", "1,l,Big")
    assert list_captions(bulk_harness, bulk_harness.run_job(path)) == [
        "Small shirt.",
        "Medium shirt.",
        get_expected_caption("http://h.example/1"),
    ]


def test_correcting_a_copy_does_not_change_the_first_files_correction(bulk_harness):
    for name in ("a.jpg", "b.jpg"):
        bulk_harness.write_file(name, "cat")
    job = bulk_harness.run_job()
    correct_file(bulk_harness, job, "a.jpg", "First.")
    assert bulk_harness.get_captions(job) == {"a.jpg": "First.", "b.jpg": "First."}
    correct_file(bulk_harness, job, "b.jpg", "Second.")
    for old_name, new_name in (("a.jpg", "c.jpg"), ("b.jpg", "d.jpg")):
        (bulk_harness.directory / old_name).rename(bulk_harness.directory / new_name)
    job = bulk_harness.run_job()
    assert bulk_harness.get_captions(job) == {"c.jpg": "First.", "d.jpg": "Second."}
    correct_file(bulk_harness, job, "d.jpg", None)
    assert bulk_harness.get_captions(job) == {
        "c.jpg": "First.",
        "d.jpg": get_expected_caption("cat"),
    }


def test_correction_stays_with_its_pixels_when_two_files_swap_names(bulk_harness):
    bulk_harness.write_file("a.jpg", "cat")
    bulk_harness.write_file("b.jpg", "dog")
    correct_file(bulk_harness, bulk_harness.run_job(), "a.jpg", "Felix.")
    bulk_harness.write_file("a.jpg", "dog")
    bulk_harness.write_file("b.jpg", "cat")
    job = bulk_harness.run_job(options={"context": "Pets"})
    assert bulk_harness.get_captions(job) == {
        "a.jpg": get_expected_caption("dog"),
        "b.jpg": "Felix.",
    }
    correct_file(bulk_harness, job, "b.jpg", "Felix, asleep.")
    assert list_corrections(bulk_harness) == {"Felix, asleep."}


def test_correction_through_an_earlier_job_applies_to_the_file(bulk_harness):
    bulk_harness.write_file("a.jpg", "cat")
    first_job = bulk_harness.run_job()
    bulk_harness.write_file("a.jpg", "cat#rating=5")
    second_job = bulk_harness.run_job(options={"context": "Pets"})
    bulk_harness.correct_caption(f"{first_job.id}.0", "Felix.")
    assert list_captions(bulk_harness, second_job) == ["Felix."]


def test_correction_applies_to_earlier_items_so_conflicts_are_detected(bulk_harness):
    bulk_harness.write_file("a.jpg", "cat")
    first_job = bulk_harness.run_job()
    second_job = bulk_harness.run_job(options={"context": "Pets"})
    bulk_harness.correct_caption(f"{second_job.id}.0", "Felix.")
    with pytest.raises(CaptiondError, match="Felix"):
        bulk_harness.correct_caption(
            f"{first_job.id}.0",
            get_expected_caption("cat"),
            expected_caption=get_expected_caption("cat"),
        )


@pytest.mark.parametrize("text", ["The copy's.", None])
def test_reviewing_a_copy_preserves_the_originals_hidden_correction(bulk_harness, text):
    original_directory = bulk_harness.write_file("x/a.jpg", "cat").parent
    correct_file(bulk_harness, bulk_harness.run_job(original_directory), "a.jpg", "Felix.")
    copy_job = bulk_harness.run_job(bulk_harness.write_file("y/b.jpg", "cat").parent)
    bulk_harness.run_job(original_directory, options={"style": "alt-text"})
    correct_file(bulk_harness, copy_job, "b.jpg", text)
    assert list_captions(bulk_harness, bulk_harness.run_job(original_directory)) == ["Felix."]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["moved,,Size 9", "moved,,Size 12"], ["Nine.", "Twelve."]),
        (["1,,Size 12"], ["Twelve."]),
        (["1,,Size 12", "1,,Size 9"], ["Twelve.", "Nine."]),
        (["moved,,Another product"], [None]),
    ],
)
def test_rows_without_ids_are_distinguished_by_context(bulk_harness, rows, expected):
    bulk_harness.url_contents = {"http://h.example/1": "shoe", "http://h.example/moved": "shoe"}
    path = write_url_list(bulk_harness, "1,,Size 9", "1,,Size 12")
    for item, text in zip(
        bulk_harness.list_source_items(bulk_harness.run_job(path)),
        ["Nine.", "Twelve."],
        strict=True,
    ):
        bulk_harness.correct_caption(item.id, text)
    write_url_list(bulk_harness, *rows)
    items = bulk_harness.list_source_items(bulk_harness.run_job(path))
    assert [item.caption if item.reviewed else None for item in items] == expected


def test_identical_copies_in_a_renamed_subdirectory_keep_separate_corrections(bulk_harness):
    (bulk_harness.directory / "old/b.jpg").hardlink_to(bulk_harness.write_file("old/a.jpg", "cat"))
    job = bulk_harness.run_job()
    for name in ("a.jpg", "b.jpg"):
        correct_file(bulk_harness, job, name, name)
    (bulk_harness.directory / "old").rename(bulk_harness.directory / "new")
    assert bulk_harness.get_captions(bulk_harness.run_job()) == {
        "new/a.jpg": "a.jpg",
        "new/b.jpg": "b.jpg",
    }


def test_owners_do_not_share_corrections(bulk_harness):
    job_id = run_image_job(bulk_harness, "http://h.example/a")
    bulk_harness.correct_caption(f"{job_id}.0", "Private.")
    bulk_harness.set_caller("another")
    job_id = run_image_job(bulk_harness, "http://h.example/a")
    assert not bulk_harness.list_items(job_id)[0].reviewed
    bulk_harness.correct_caption(f"{job_id}.0", "Other.")
    assert list_corrections(bulk_harness) == {"Private.", "Other."}


def test_stale_expected_caption_is_rejected_but_a_retry_succeeds(bulk_harness):
    job_id = run_image_job(bulk_harness, "a")
    item_id = f"{job_id}.0"
    model_caption = get_expected_caption("a")
    for _ in range(2):
        bulk_harness.correct_caption(item_id, "Corrected.", expected_caption=model_caption)
    for text in (model_caption, "Concurrent edit.", None):
        with pytest.raises(CaptiondError, match="Corrected") as error_info:
            bulk_harness.correct_caption(item_id, text, expected_caption=model_caption)
        assert error_info.value.code.http_status == 409
    item = bulk_harness.correct_caption(item_id, "Concurrent edit.", expected_caption="Corrected.")
    assert item.caption == "Concurrent edit."


def test_failed_rerun_keeps_the_stored_results_and_reports_the_failure(bulk_harness):
    path = write_url_list(bulk_harness, "1,a,", "2,b,")
    bulk_harness.correct_caption(
        bulk_harness.list_source_items(bulk_harness.run_job(path))[0].id, "Corrected."
    )
    expected = ["Corrected.", get_expected_caption("http://h.example/2")]
    bulk_harness.read_errors = dict.fromkeys("12", NOT_FOUND_ERROR)
    for _ in range(2):
        job = bulk_harness.run_job(path, options={"max_tokens": 30})
        rows = bulk_harness.list_source_items(job)
        assert (job.counts.failed, [row.caption for row in rows]) == (2, expected)
        assert {(row.status, row.error.code) for row in rows} == {("succeeded", "http_error")}
        assert [item.custom_id for item in bulk_harness.search_items("corrected")] == ["a"]
        assert {item.id for item in bulk_harness.search_items(status="failed")} == {
            f"{job.id}.0",
            f"{job.id}.1",
        }

    job = bulk_harness.run_job(path)
    assert (job.bulk.scan.unchanged, job.counts.total) == (2, 0)
    assert [(row.caption, row.error) for row in bulk_harness.list_source_items(job)] == [
        (caption, None) for caption in expected
    ]


def test_changed_file_that_failed_is_retried(bulk_harness):
    bulk_harness.write_file("a.jpg", "cat")
    bulk_harness.run_job()
    bulk_harness.write_file("a.jpg", "dog")
    bulk_harness.read_errors = {"a.jpg": CaptiondError(ErrorCode.UNREADABLE_FILE, "Denied.")}
    for _ in range(2):
        job = bulk_harness.run_job()
        assert job.counts.failed == 1
        assert list_captions(bulk_harness, job) == [get_expected_caption("cat")]
    bulk_harness.read_errors = {}
    assert list_captions(bulk_harness, bulk_harness.run_job()) == [get_expected_caption("dog")]
    assert [item.error for item in bulk_harness.search_items()] == [None]


def test_prune_deletes_corrections_only_with_delete_corrections(bulk_harness):
    path = write_url_list(bulk_harness, "1,a,", "2,b,", "3,c,")
    for item in bulk_harness.list_source_items(bulk_harness.run_job(path))[:2]:
        bulk_harness.correct_caption(item.id, f"Row {item.custom_id}.")
    write_url_list(bulk_harness, "4,a,", "5,b,")
    bulk_harness.read_errors = dict.fromkeys("45", NOT_FOUND_ERROR)
    job = bulk_harness.run_job(path, prune=True)
    assert (job.bulk.pruned, job.bulk.corrections.kept, job.bulk.corrections.deleted) == (1, 2, 0)
    assert list_corrections(bulk_harness) == {"Row a.", "Row b."}

    job = bulk_harness.run_job(path, prune=True, delete_corrections=True)
    assert (job.bulk.pruned, job.bulk.corrections.kept, job.bulk.corrections.deleted) == (2, 0, 2)
    stored_tables = (tables.corrections, tables.originals, tables.images)
    assert [bulk_harness.count_rows(table) for table in stored_tables] == [0, 0, 0]


def test_deleting_the_last_job_of_a_correction_requires_delete_corrections(bulk_harness):
    first_job_id = bulk_harness.submit_job(["a", "b"])
    second_job_id = run_image_job(bulk_harness, "a", "b")
    for index in range(2):
        bulk_harness.correct_caption(f"{first_job_id}.{index}", "Corrected.")
    bulk_harness.apply_action("delete", first_job_id)
    with pytest.raises(CaptiondError, match="2 corrections"):
        bulk_harness.apply_action("delete", second_job_id)
    assert [item.caption for item in bulk_harness.list_items(second_job_id)] == [
        "Corrected.",
        "Corrected.",
    ]
    bulk_harness.apply_action("delete", second_job_id, delete_corrections=True)
    assert bulk_harness.count_rows(tables.corrections) == 0
    assert bulk_harness.count_rows(tables.images) == 0


def test_deleting_a_source_counts_the_corrections_of_changed_files(bulk_harness):
    bulk_harness.write_file("a.jpg", "cat")
    first_job = bulk_harness.run_job()
    correct_file(bulk_harness, first_job, "a.jpg", "Felix.")
    bulk_harness.write_file("a.jpg", "dog")
    job = bulk_harness.run_job()
    bulk_harness.apply_action("delete", first_job.id)
    with pytest.raises(CaptiondError, match=r"1 correction\."):
        sources.delete_source(bulk_harness.backends, bulk_harness.caller, job.bulk.source_id)
    assert len(bulk_harness.list_source_items(job)) == 1
    sources.delete_source(
        bulk_harness.backends, bulk_harness.caller, job.bulk.source_id, delete_corrections=True
    )
    assert bulk_harness.count_rows(tables.corrections) == 0
    assert bulk_harness.count_rows(tables.images) == 0


def test_renamed_directory_is_the_same_source(bulk_harness):
    for name in ("old/a.jpg", "old/inner/b.jpg"):
        bulk_harness.write_file(name)
    old_directory = bulk_harness.directory / "old"
    new_directory = bulk_harness.directory / "new"
    first_job = bulk_harness.run_job(
        old_directory, sidecars=True, output=f"{old_directory}/all.csv"
    )
    item = correct_file(bulk_harness, first_job, "a.jpg", "First.")
    bulk_harness.run_job(old_directory, sidecars=True, output=f"{old_directory}/all.csv")
    bulk_harness.correct_caption(item.id, "Second.")
    old_directory.rename(new_directory)
    job = bulk_harness.run_job(new_directory, sidecars=True, output=f"{new_directory}/all.csv")

    assert (job.error, job.bulk.source_id) == (None, first_job.bulk.source_id)
    assert job.bulk.scan.unchanged == 2
    assert job.counts.total == 0
    assert bulk_harness.count_rows(tables.sources) == 1
    assert (new_directory / "a.txt").read_text() == "Second."
    assert f"{new_directory}/inner/b.jpg" in (new_directory / "all.csv").read_text()
    assert {item.source for item in bulk_harness.search_items()} == {
        f"{new_directory}/a.jpg",
        f"{new_directory}/inner/b.jpg",
    }
    assert bulk_harness.list_source_items(job)[0].id == item.id


@pytest.mark.parametrize("is_original_present", [True, False])
def test_copied_directory_or_small_overlap_is_a_separate_source(bulk_harness, is_original_present):
    paths = [bulk_harness.write_file(f"old/{name}.jpg") for name in "abc"]
    first_job = bulk_harness.run_job(bulk_harness.directory / "old")
    (bulk_harness.directory / "new").mkdir()
    for path in paths if is_original_present else paths[:1]:
        (bulk_harness.directory / "new" / path.name).hardlink_to(path)
    if not is_original_present:
        (bulk_harness.directory / "old").rename(bulk_harness.directory / "unmounted")
    job = bulk_harness.run_job(bulk_harness.directory / "new", prune=True)
    assert job.bulk.source_id != first_job.bulk.source_id
    assert len(bulk_harness.list_source_items(first_job)) == 3


def test_run_that_detects_a_rename_reports_it_and_prunes_nothing(bulk_harness):
    paths = [bulk_harness.write_file(f"old/{name}.jpg") for name in "abc"]
    old_directory = bulk_harness.directory / "old"
    bulk_harness.run_job(old_directory)
    paths[0].unlink()
    job = bulk_harness.run_job(old_directory.rename(bulk_harness.directory / "new"), prune=True)
    assert (job.bulk.renamed_from, job.bulk.scan.gone, job.bulk.pruned) == (
        str(old_directory),
        1,
        0,
    )


def test_renamed_list_on_a_client_host_is_the_same_source(bulk_harness):
    def run_list_job(path, missing_source_ids):
        client_upload = {
            "machine": "laptop",
            "kind": "list",
            "missing_source_ids": missing_source_ids,
        }
        job_id = bulk_harness.start_job(path, sender=client_upload)
        listing = io.BytesIO(b'{"source": "http://h.example/1"}\n')
        client_uploads.accept_listing(bulk_harness.backends, bulk_harness.caller, job_id, listing)
        return bulk_harness.run_until_idle(job_id)

    source_id = run_list_job("/old.csv", []).bulk.source_id
    assert run_list_job("/copy.csv", []).bulk.source_id != source_id
    job = run_list_job("/new.csv", [source_id])
    assert (job.bulk.source_id, job.bulk.scan.unchanged) == (source_id, 1)


def test_correction_is_preserved_after_job_deletion_and_model_change(bulk_harness):
    bulk_harness.write_file("a.jpg")
    first_job = bulk_harness.run_job(sidecars=True)
    item = bulk_harness.correct_caption(f"{first_job.id}.0", "Grandma.")
    assert item.caption == "Grandma."
    assert item.model_caption == get_expected_caption("a.jpg")
    assert item.reviewed

    bulk_harness.apply_action("delete", first_job.id)
    [retained_item] = bulk_harness.search_items("grandma")
    bulk_harness.write_file("copy.jpg", "a.jpg")
    bulk_harness.update_worker(revision="dir-retrained")
    job = bulk_harness.run_job(sidecars=True, options={"max_tokens": 9})
    assert bulk_harness.get_captions(job) == {"a.jpg": "Grandma.", "copy.jpg": "Grandma."}
    assert (bulk_harness.directory / "a.txt").read_text() == "Grandma."
    assert len(bulk_harness.search_items("grandma")) == 2

    assert bulk_harness.correct_caption(retained_item.id, None).caption == get_expected_caption(
        "a.jpg"
    )
    assert bulk_harness.count_rows(tables.originals) == 0
    assert bulk_harness.search_items("grandma") == []
    assert len(bulk_harness.search_items(get_expected_caption("a.jpg"))) == 2


def test_review_queue_is_ordered_by_confidence_and_omits_reviewed_items(bulk_harness):
    job_id = run_image_job(bulk_harness, "a", "b", "c", "bad:")
    with bulk_harness.backends.begin_write() as tx:
        for name, confidence in {"a": 0.9, "b": 0.2, "c": 0.5}.items():
            update_statement = sa.update(tables.results).filter_by(text=get_expected_caption(name))
            tx.execute(update_statement.values(confidence=confidence))
    bulk_harness.correct_caption(f"{job_id}.2", "Reviewed.")
    review_order = []
    cursor = None
    with bulk_harness.backends.begin_read() as tx:
        while next_review := search_queries.get_next_review_item(
            tx, bulk_harness.caller, job_id=None, cursor=cursor
        ):
            item, cursor = next_review
            review_order.append(item.source)
    assert review_order == ["b", "a"]


def test_retention_keeps_a_job_with_a_reviewed_item(bulk_harness):
    reviewed_job_id = run_image_job(bulk_harness, "reviewed")
    bulk_harness.correct_caption(f"{reviewed_job_id}.0", "Corrected.")
    run_image_job(bulk_harness, "other")
    bulk_harness.update_settings(retention_days=1e-9)
    bulk_harness.run_cleanup()
    assert [item.id for item in bulk_harness.search_items()] == [f"{reviewed_job_id}.0"]


def test_retention_keeps_the_correction_of_a_changed_file(bulk_harness):
    bulk_harness.write_file("a.jpg")
    first_job = bulk_harness.run_job()
    bulk_harness.correct_caption(f"{first_job.id}.0", "Corrected.")
    bulk_harness.write_file("a.jpg", "changed")
    bulk_harness.run_job()
    bulk_harness.update_settings(retention_days=1e-9)
    bulk_harness.run_cleanup()
    assert bulk_harness.count_rows(tables.jobs) == 0
    assert bulk_harness.count_rows(tables.corrections) == 1


def test_correction_emits_one_webhook_and_applies_only_to_its_context(service, origin):
    image = make_noise_image("corrected")
    with service.create_client("corrector") as client:
        job = client.wait(client.submit([image, b"x"], webhook_url=origin.add_route(200)).id)
        for _ in range(2):
            client.correct(f"{job.id}.0", " =A <b>person's</b>\0words. ")
        wait_until(lambda: len(origin.requests) == 2)
        event = next(
            json.loads(request.body)
            for request in origin.requests
            if b"item.updated" in request.body
        )

        assert [item["caption"] for item in event["data"]["items"]] == ["=A <b>person's</b> words."]
        assert len(list(client.webhooks.deliveries())) == 2
        assert b"'=A <b>" in b"".join(client.export(job.id, "csv"))
        assert client.caption(image).caption == "=A <b>person's</b> words."
        assert "person's" not in client.caption(image, options={"context": "Mug"}).caption
        for item_id, text, status in ((f"{job.id}.1", "x", 409), (f"{job.id}.0", " ", 422)):
            with pytest.raises(ApiError) as error:
                client.correct(item_id, text)
            assert error.value.status == status


INDEX_STRATEGY = st.integers(0, 3)


class CorrectionMachine(RuleBasedStateMachine):
    """Checks three invariants against a model that tracks each file's pixels and correction.

    1. A correction is displayed for as long as its file has the pixels that were reviewed.
    2. A failed attempt never replaces a stored result.
    3. No correction is deleted without permission, and no user's file is ever modified.
    """

    def __init__(self):
        super().__init__()
        self.temporary_directory = tempfile.TemporaryDirectory()
        self.bulk_harness = BulkHarness(Path(self.temporary_directory.name).resolve())
        self.counter = count()
        self.directory = "d"
        self.pixels_by_name = {f"{index}.jpg": f"image {index}" for index in range(4)}
        for name, pixels in self.pixels_by_name.items():
            self.bulk_harness.write_file(f"d/{name}", pixels)
        self.bulk_harness.write_file("d/0.txt", "A user's text.")
        self.corrections = {}  # keyed by pixel content
        self.run_job(context=None, max_tokens=None, failing_indexes=set(), prune=False, force=False)

    def select_name(self, index):
        return sorted(self.pixels_by_name)[index % len(self.pixels_by_name)]

    def get_path(self, name):
        return self.bulk_harness.directory / self.directory / name

    def list_items(self):
        return {
            Path(item.source).name: item for item in self.bulk_harness.list_source_items(self.job)
        }

    @rule(index=INDEX_STRATEGY)
    def edit_metadata(self, index):
        name = self.select_name(index)
        self.bulk_harness.write_file(
            f"{self.directory}/{name}", f"{self.pixels_by_name[name]}#{next(self.counter)}"
        )

    @rule(index=INDEX_STRATEGY)
    def edit_pixels(self, index):
        name = self.select_name(index)
        self.pixels_by_name[name] = f"edited {next(self.counter)}"
        self.bulk_harness.write_file(f"{self.directory}/{name}", self.pixels_by_name[name])

    @rule(index=INDEX_STRATEGY)
    def rename_file(self, index):
        name = self.select_name(index)
        new_name = f"renamed-{next(self.counter)}.jpg"
        self.get_path(name).rename(self.get_path(new_name))
        self.pixels_by_name[new_name] = self.pixels_by_name.pop(name)

    @rule(first_index=INDEX_STRATEGY, second_index=INDEX_STRATEGY)
    def swap_files(self, first_index, second_index):
        names = [self.select_name(first_index), self.select_name(second_index)]
        file_pixels = [self.pixels_by_name[name] for name in names]
        for name, pixels in zip(names, reversed(file_pixels), strict=True):
            self.pixels_by_name[name] = pixels
            self.bulk_harness.write_file(f"{self.directory}/{name}", pixels)

    @precondition(lambda self: len(self.pixels_by_name) > 2)
    @rule(index=INDEX_STRATEGY)
    def remove_file(self, index):
        name = self.select_name(index)
        self.get_path(name).unlink()
        del self.pixels_by_name[name]

    @rule()
    def rename_directory(self):
        self.run_job(context=None, max_tokens=None, failing_indexes=set(), prune=False, force=False)
        source_id = self.job.bulk.source_id
        old_path = self.get_path("")
        self.directory = f"d{next(self.counter)}"
        old_path.rename(self.get_path(""))
        self.run_job(context=None, max_tokens=None, failing_indexes=set(), prune=False, force=False)
        assert self.job.bulk.source_id == source_id

    @rule()
    def change_model(self):
        self.bulk_harness.update_worker(revision=f"dir-{next(self.counter)}")

    @rule(index=INDEX_STRATEGY)
    def correct_caption(self, index):
        names = sorted(self.captioned_pixels)
        name = names[index % len(names)]
        text = f"Correction {next(self.counter)}."
        if item := self.list_items().get(name):
            self.bulk_harness.correct_caption(item.id, text, expected_caption=item.caption)
            self.corrections[self.captioned_pixels[name]] = text

    @rule()
    def delete_earlier_jobs(self):
        with self.bulk_harness.backends.begin_read() as tx:
            job_ids = tx.execute(sa.select(tables.jobs.c.id)).scalars().all()
        for job_id in set(job_ids) - {self.job.id}:
            self.bulk_harness.apply_action("delete", job_id)

    @rule(
        context=st.sampled_from([None, "A", "B"]),
        max_tokens=st.sampled_from([None, 30]),
        failing_indexes=st.sets(INDEX_STRATEGY, max_size=2),
        prune=st.booleans(),
        force=st.booleans(),
    )
    def run_job(self, context, max_tokens, failing_indexes, prune, force):
        is_first_run = not hasattr(self, "job")
        previous_items = {} if is_first_run else self.list_items()
        error = CaptiondError(ErrorCode.UNREADABLE_FILE, "Denied.")
        self.bulk_harness.read_errors = dict.fromkeys(map(self.select_name, failing_indexes), error)
        options = {"context": context, "max_tokens": max_tokens}
        self.job = self.bulk_harness.run_job(
            self.get_path(""), options=options, prune=prune, force=force, sidecars=True
        )
        if is_first_run:
            self.captioned_pixels = {}
        for name, item in self.list_items().items():
            if item.error is None:
                self.captioned_pixels[name] = self.pixels_by_name[name]
                expected = self.corrections.get(self.pixels_by_name[name])
                assert (item.caption if item.reviewed else None) == expected
                assert name == "0.jpg" or self.read_sidecar(name) == item.caption
            elif name in previous_items:
                assert item.caption == previous_items[name].caption

    def read_sidecar(self, name):
        return self.get_path(name).with_suffix(".txt").read_text()

    @invariant()
    def check_corrections_and_results(self):
        assert list_corrections(self.bulk_harness) == set(self.corrections.values())
        assert self.read_sidecar("0.jpg") == "A user's text."
        expected = {item.source: item.caption for item in self.list_items().values()}
        search_results = self.bulk_harness.search_items(status="succeeded")
        assert sorted((item.source, item.caption) for item in search_results) == sorted(
            (source, caption) for source, caption in expected.items() if caption
        )

    def teardown(self):
        with self.temporary_directory, closing(self.bulk_harness):
            self.run_job(
                context="C", max_tokens=None, failing_indexes=set(), prune=True, force=False
            )
            self.check_corrections_and_results()


TestCorrectionMachine = pytest.mark.heavy(CorrectionMachine.TestCase)
TestCorrectionMachine.settings = settings(max_examples=25, stateful_step_count=20)
