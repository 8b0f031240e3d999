"""Jobs end to end, through a running service."""

import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from captiond import ApiError
from captiond_core.settings import DEFAULT_MODEL
from tests.support.sample_images import make_noise_image
from tests.support.service import wait_until


def test_url_job_is_captioned_by_default_model(real_service, origin, photos):
    images = [
        {"url": origin.add_route(image_bytes), "custom_id": subject}
        for subject, image_bytes in photos.items()
    ]
    with real_service.create_client("first-time") as client:
        submitted_job = client.submit(images, metadata={"album": ["é", 1]})
        job = client.wait(submitted_job.id, timeout_s=120)
        items = list(client.items(job.id))

    assert submitted_job.status in {"queued", "running"}
    assert submitted_job.eta_seconds > 0
    assert (job.status, job.metadata, job.owner) == ("completed", {"album": ["é", 1]}, "first-time")
    assert (job.counts.total, job.counts.succeeded, job.counts.pending) == (4, 4, 0)
    assert job.created_at <= job.started_at <= job.finished_at
    for index, (image, item) in enumerate(zip(images, items, strict=True)):
        assert (item.index, item.source, item.custom_id) == (index, *image.values())
        assert (item.status, item.model, item.cached) == ("succeeded", DEFAULT_MODEL, False)
        assert item.custom_id in item.caption.lower()
        assert 0 < item.confidence <= 1
        timings = item.timings_ms
        assert (
            0
            < timings.queue + timings.fetch + timings.decode + timings.inference
            <= timings.total + 1
        )


def test_uploads_are_captioned_and_stored_until_job_is_deleted(real_service, photos, tmp_path):
    path = tmp_path / 'Mañana "1"; a.JPG'
    path.write_bytes(photos["cat"])
    job, items = real_service.run_job([path, b"", b"%PDF-1.7", photos["cat"][:9000]])

    assert items[0].source == path.name
    assert "cat" in items[0].caption
    error_codes = [item.error.code for item in items[1:]]
    assert error_codes == ["empty_file", "unsupported_format", "undecodable_image"]
    assert f"uploads/{job.id}/0" in real_service.list_objects()

    real_service.client.delete(job.id)
    assert not [key for key in real_service.list_objects() if job.id in key]
    with pytest.raises(ApiError) as exc_info:
        real_service.client.job(job.id)
    assert (exc_info.value.status, exc_info.value.code) == (404, "not_found")


def test_identical_images_are_cached_until_last_job_is_deleted(service, origin):
    image = make_noise_image("cached")
    url = origin.add_route(image)
    first_job, items = service.run_job([url, url])
    second_job, [uploaded_item] = service.run_job([image])
    assert sorted(item.cached for item in items) == [False, True]
    assert uploaded_item.cached
    assert items[0].caption == items[1].caption == uploaded_item.caption

    service.client.delete(first_job.id)
    third_job, [fetched_item] = service.run_job([url])
    assert fetched_item.cached

    service.client.delete(second_job.id)
    service.client.delete(third_job.id)
    assert not service.run_job([url])[1][0].cached
    wait_until(lambda: not [key for key in service.list_objects() if key.startswith("work/")])


def test_image_options_override_job_options(real_service, origin, photos):
    url = origin.add_route(photos["woman"])
    images = [url, {"url": url, "options": {"max_tokens": 48}}]
    _, (truncated_item, complete_item) = real_service.run_job(images, options={"max_tokens": 4})
    assert (truncated_item.truncated, complete_item.truncated) == (True, False)
    assert complete_item.caption.startswith(f"{truncated_item.caption} ")


def test_prefer_wait_returns_finished_job_from_submission(service, origin):
    body = {"images": [origin.add_route(make_noise_image("wait"))]}
    response = service.http.post(
        "/v1/jobs", json=body, headers={"Prefer": "respond-async, wait=60"}
    )
    assert (response.status_code, response.json()["status"]) == (202, "completed")
    assert service.http.get(response.headers["location"]).json() == response.json()


def test_cancel_keeps_finished_items(service, origin):
    job = service.client.submit([origin.add_route(make_noise_image("kept")), origin.add_route(500)])
    wait_until(lambda: service.client.job(job.id).counts.succeeded)
    cancelled_job = service.client.cancel(job.id)

    assert (cancelled_job.status, cancelled_job.counts.cancelled, cancelled_job.counts.pending) == (
        "cancelled",
        1,
        0,
    )
    assert [item.status for item in service.client.items(job.id)] == ["succeeded", "cancelled"]
    assert service.client.cancel(job.id) == cancelled_job


def test_retry_reruns_only_failed_items(service, origin):
    valid_url = origin.add_route(make_noise_image("good"))
    flaky_url = origin.add_route(404, make_noise_image("late"))
    job, _ = service.run_job([valid_url, flaky_url, "not a URL"])
    assert job.counts.failed == 2

    assert service.client.retry(job.id).counts.pending == 1
    job = service.client.wait(job.id, timeout_s=60)
    error_codes = [item.error and item.error.code for item in service.client.items(job.id)]
    assert error_codes == [None, None, "invalid_url"]
    assert (job.counts.succeeded, job.counts.failed) == (2, 1)
    assert len(origin.get_requests(valid_url)) == 1


def test_concurrent_requests_with_one_idempotency_key_create_one_job(service):
    def submit_job(images):
        return service.client.submit(images, idempotency_key="once").id

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(submit_job, [["x"]] * 7 + [[{"url": "x"}]]))) == 1
    with pytest.raises(ApiError, match="Idempotency-Key") as exc_info:
        submit_job(["y"])
    assert exc_info.value.status == 409


def test_repeated_upload_is_stored_once(service):
    first_job, _ = service.run_job([make_noise_image("repeat")], idempotency_key="upload")
    initial_keys = [key for key in service.list_objects() if key.startswith("uploads/")]
    assert (
        service.client.submit([make_noise_image("repeat")], idempotency_key="upload").id
        == first_job.id
    )
    with pytest.raises(ApiError, match="different request"):
        service.client.submit([make_noise_image("other")], idempotency_key="upload")
    assert [key for key in service.list_objects() if key.startswith("uploads/")] == initial_keys


def test_listings_paginate_and_exports_contain_every_item(service):
    sources = [f"invalid {index}" for index in range(2500)]
    job, items = service.run_job(sources)
    assert [item.source for item in items] == sources

    page = service.http.get(f"/v1/jobs/{job.id}/items", params={"limit": 2, "cursor": 2498}).json()
    assert ([item["index"] for item in page["items"]], page["next_cursor"]) == ([2498, 2499], None)
    assert not list(service.client.items(job.id, status="succeeded"))
    exported_lines = b"".join(service.client.export(job.id)).splitlines()
    assert [json.loads(line) for line in exported_lines] == [
        item.model_dump(mode="json") for item in items
    ]

    newer_job = service.client.submit(["x"])
    page = service.http.get("/v1/jobs", params={"limit": 1}).json()
    next_page = service.http.get(
        "/v1/jobs", params={"limit": 1, "cursor": page["next_cursor"]}
    ).json()
    assert [page["jobs"][0]["id"], next_page["jobs"][0]["id"]] == [newer_job.id, job.id]


def test_user_text_round_trips_and_csv_escapes_formulas(service):
    custom_ids = ["=1+1", "@SUM(A1)", "<script>", "nul\0\uffff0", 'a,"b"\nc', "'; DROP TABLE jobs"]
    job, items = service.run_job(
        [{"url": "-x\0", "custom_id": custom_id} for custom_id in custom_ids], metadata={"\0": "\0"}
    )
    assert [item.custom_id for item in items] == custom_ids
    assert job.metadata == {"\0": "\0"}

    csv_text = b"".join(service.client.export(job.id, "csv")).decode()
    rows = list(csv.DictReader(io.StringIO(csv_text, newline="")))
    assert [row["custom_id"] for row in rows] == [
        "'=1+1",
        "'@SUM(A1)",
        custom_ids[2],
        "nul\ufffd\uffff0",
        *custom_ids[4:],
    ]
    assert (rows[0]["source"], rows[0]["error_code"]) == ("'-x\ufffd", "invalid_url")


def test_caption_route_responds_synchronously(real_service, photos):
    response = real_service.client.caption(photos["coffee"])
    health = real_service.client.health()
    [model] = real_service.client.models()

    assert "coffee" in response.caption
    assert response.model_version == health.model_version == model.version
    assert (model.name, model.default, model.status, model.workers) == (
        DEFAULT_MODEL,
        True,
        "ready",
        1,
    )
    assert response.latency_ms > 0


def test_cli_manages_jobs(service, origin):
    job = service.client.submit([origin.add_route(404, make_noise_image("cli"))])
    assert service.run_cli("jobs", "wait", job.id).returncode == 1
    assert service.run_cli("jobs", "retry", job.id).returncode == 0
    assert service.run_cli("jobs", "wait", job.id).returncode == 0
    assert job.id in service.run_cli("jobs").stdout
    assert json.loads(service.run_cli("jobs", "show", job.id).stdout)["counts"]["succeeded"] == 1
    assert json.loads(service.run_cli("jobs", "export", job.id).stdout)["caption"]
    assert "completed" in service.run_cli("jobs", "cancel", job.id).stderr
    assert service.run_cli("jobs", "delete", job.id).returncode == 0
    result = service.run_cli("jobs", "show", job.id)
    assert (result.returncode, result.stderr) == (1, "Error: There is no such job.\n")


def test_log_lines_are_json_with_request_and_job_ids(service):
    response = service.http.post(
        "/v1/jobs", json={"images": ["x"]}, headers={"x-request-id": "request-1"}
    )
    assert response.headers["x-request-id"] == "request-1"
    lines = [json.loads(line) for line in service.read_log().splitlines() if "request-1" in line]
    assert {"event": "Job accepted", "job_id": response.json()["id"]}.items() <= next(
        line for line in lines if line["event"] == "Job accepted"
    ).items()
