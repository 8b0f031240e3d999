"""An invalid request gets a 4xx response that names the field."""

import httpx
import pytest

from tests.support.sample_images import make_noise_image, make_png_with_declared_size

IMAGE_BYTES = make_noise_image("request")


def assert_error_response(response, expected_status, expected_detail):
    body = response.json()
    assert response.status_code == expected_status, body
    assert expected_detail in body["detail"]
    assert set(body) == {"detail", "code", "field", "request_id"}
    assert body["request_id"] == response.headers["x-request-id"]


@pytest.mark.parametrize(
    ("body", "status", "expected_detail"),
    [
        (b"", 400, "body: Invalid JSON"),
        (b"{'images': []}", 400, "body: Invalid JSON"),
        (b'{"images": ["\xff"]}', 400, "body: Invalid JSON"),
        (b'{"images": ["\\ud800"]}', 400, "body: Invalid JSON"),
        (b'{"images": ["x"], "metadata": {"a": NaN}}', 400, "body: Invalid JSON"),
        (b'{"images": ["x"], "metadata": {"a": 1e999}}', 422, "metadata"),
        (b"[" * 100_000, 400, "body: Invalid JSON"),
        (
            b'{"images": ["x"], "metadata": {"a": ' + b"[" * 150 + b"]" * 150 + b"}}",
            422,
            "metadata",
        ),
        (b'["http://example.com/a.jpg"]', 422, "body: Expected a JSON object"),
        (b"{}", 422, "images: Field required"),
        (b'{"images": []}', 422, "images: "),
        (b'{"images": "x"}', 422, "images: "),
        (b'{"images": ["x", null]}', 422, "images[1]: "),
        (b'{"images": [{"uri": "x"}]}', 422, "images[0].uri: Unknown field"),
        (b'{"images": ["x"], "options": {"modle": "m"}}', 422, "options.modle"),
        (b'{"images": ["x"], "options": {"model": "absent"}}', 422, "options.model"),
        (b'{"images": ["x"], "options": {"model": "\\u0000"}}', 422, "options.model"),
        (b'{"images": ["x"], "options": {"max_tokens": 0}}', 422, "options.max_tokens"),
        (b'{"images": ["x"], "metadata": []}', 422, "metadata"),
        (
            b'{"images": ["x"], "metadata": {"a": "' + b"x" * 20_000 + b'"}}',
            422,
            "MAX_METADATA_BYTES",
        ),
        (b'{"images": ["x"], "webhook_url": "ftp://a"}', 422, "webhook_url"),
        (b'{"images": [' + b'"x",' * 100_000 + b'"x"]}', 413, "CAPTIOND_MAX_JOB_ITEMS"),
        (b'{"images": [' + b"[]," * 2_000_000 + b"[]]}", 413, "CAPTIOND_MAX_JOB_ITEMS"),
        (b" " * (2**24 + 1), 413, "CAPTIOND_MAX_JSON_BYTES"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_invalid_json_job_is_rejected(service, body, status, expected_detail):
    assert_error_response(service.http.post("/v1/jobs", content=body), status, expected_detail)


@pytest.mark.parametrize(
    ("body", "expected_field"),
    [
        (b"{", "body"),
        (b'{"images": [{"url": "x", "uri": "x"}]}', "images[0].uri"),
        (b'{"images": ["x"], "options": {"max_tokens": 0}, "metadata": []}', "options.max_tokens"),
    ],
)
def test_error_response_names_first_invalid_field(service, body, expected_field):
    error = service.http.post("/v1/jobs", content=body).json()
    assert error["field"] == expected_field
    assert error["detail"].startswith(f"{expected_field}: ")


def test_error_response_has_null_field_for_missing_resource(service):
    assert service.http.get("/v1/jobs/unknown").json()["field"] is None


def test_chunked_body_is_size_limited(service):
    chunks = (b" " * 2**20 for _ in range(17))
    assert_error_response(
        service.http.post("/v1/jobs", content=chunks), 413, "CAPTIOND_MAX_JSON_BYTES"
    )


def test_json_with_bom_and_crlf_is_accepted(service):
    body = '\ufeff{"images": [{"url": "x", "custom_id": 7}], "options": null, "metadata": null}\r\n'
    job_id = service.http.post("/v1/jobs", content=body.encode()).json()["id"]
    assert next(service.client.items(job_id)).custom_id == "7"


@pytest.mark.parametrize(
    ("fields", "expected_detail"),
    [
        ({"options": "{"}, "options: "),
        ({"options": '{"modle": 1}'}, "options.modle"),
        ({"metadata": "x" * 100_000}, "metadata: "),
        ({"file": "x"}, "file: Unknown field. Send images in `files`"),
    ],
)
def test_invalid_form_stores_no_uploads(service, fields, expected_detail):
    initial_keys = {key for key in service.list_objects() if key.startswith("uploads/")}
    parts = [
        ("files", ("a.png", IMAGE_BYTES)),
        *((name, (None, text)) for name, text in fields.items()),
    ]
    assert_error_response(service.http.post("/v1/jobs", files=parts), 422, expected_detail)
    assert {key for key in service.list_objects() if key.startswith("uploads/")} == initial_keys


def test_truncated_or_malformed_form_is_rejected(service):
    request = httpx.Request(
        "POST", service.url, files=[("files", IMAGE_BYTES), ("files", IMAGE_BYTES)]
    )
    headers = {"Content-Type": request.headers["Content-Type"]}
    assert_error_response(
        service.http.post("/v1/jobs", content=request.read()[:-99], headers=headers), 400, "body"
    )
    assert_error_response(
        service.http.post("/v1/jobs", content=b"invalid", headers=headers), 400, "body"
    )


def test_oversized_upload_fails_only_its_item(service):
    _, items = service.run_job([IMAGE_BYTES + bytes(2**21), IMAGE_BYTES])
    assert [item.error and item.error.code for item in items] == ["file_too_large", None]


@pytest.mark.parametrize(
    ("files", "status", "expected_detail"),
    [
        ({"image": b""}, 400, "empty"),
        ({"image": IMAGE_BYTES + bytes(2**21)}, 413, "CAPTIOND_MAX_IMAGE_BYTES"),
        ({"image": IMAGE_BYTES + bytes(2**23)}, 413, "CAPTIOND_MAX_IMAGE_BYTES"),
        ({"image": make_png_with_declared_size(11_000, 10_000)}, 413, "CAPTIOND_MAX_MEGAPIXELS"),
        ({"image": b"<html></html>"}, 415, "HTML page"),
        ({"image": IMAGE_BYTES[:200]}, 422, "corrupt or truncated"),
        ({"file": IMAGE_BYTES}, 422, "`image`"),
        ({"options": (None, "{}")}, 422, "image: No file"),
        ([("image", IMAGE_BYTES), ("image", IMAGE_BYTES)], 422, "image: Send one file"),
        (None, 415, "multipart/form-data"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_caption_request_creates_no_job(service, files, status, expected_detail):
    latest_job = next(service.client.jobs(), None)
    assert_error_response(service.http.post("/v1/captions", files=files), status, expected_detail)
    assert getattr(next(service.client.jobs(), None), "id", None) == getattr(latest_job, "id", None)


@pytest.mark.parametrize(
    ("path", "status", "expected_detail"),
    [
        ("/v1/jobs?limit=0", 422, "limit: "),
        ("/v1/jobs?cursor=%00", 422, "cursor: "),
        ("/v1/jobs?limt=5", 422, "limt: "),
        ("/v1/jobs/x/items?cursor=99999999999999999999", 422, "cursor: "),
        ("/v1/jobs/x/export?format=xml", 422, "format: "),
        ("/v1/jobs/%00/export", 404, "no such job"),
        ("/v1/captions", 405, "Method Not Allowed"),
        ("/nonexistent", 404, "/docs"),
    ],
)
def test_invalid_path_or_query_is_rejected(service, path, status, expected_detail):
    assert_error_response(service.http.get(path), status, expected_detail)
