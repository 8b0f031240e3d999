"""Requests generated from the OpenAPI schema get no 5xx, and responses conform to the schema."""

import re
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import schemathesis
from hypothesis import HealthCheck, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from captiond_api.app import create_app
from tests.support.http_server import StubHttpServer
from tests.support.job_harness import JobHarness
from tests.support.sample_images import make_noise_image
from tests.support.service import Service

pytestmark = pytest.mark.heavy

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
]
URL_FIELDS = {"url", "webhook_url", "images"}


def replace_urls(value, url, field_name=None):
    """Replace generated URLs with the loopback `url`, so the service contacts no other host."""
    if isinstance(value, dict):
        return {key: replace_urls(element, url, key) for key, element in value.items()}
    if isinstance(value, list):
        return [replace_urls(element, url, field_name) for element in value]
    if isinstance(value, str | bytes) and field_name in URL_FIELDS:
        return "no URL" if len(value) % 4 == 1 else url
    return value


@pytest.fixture(scope="module")
def api(tmp_path_factory, create_backends):
    directory = tmp_path_factory.mktemp("schema")
    source_directory = directory / "photos"
    source_directory.mkdir()
    (source_directory / "a.png").write_bytes(make_noise_image(0))
    settings = {
        "folder_roots": source_directory,
        "faults": "stub_inference",
        "max_requests_per_minute": 10**6,
        **create_backends(),
    }
    with Service(directory, **settings) as service, StubHttpServer() as origin:
        service.image_url = origin.add_route(make_noise_image(0))
        yield service
        assert "Traceback" not in service.read_log()


@pytest.fixture
def existing_ids(api):
    endpoint = api.client.webhooks.add_endpoint(api.image_url)
    job, _ = api.run_job([api.image_url, "x"])
    [delivery] = api.client.webhooks.deliveries(job_id=job.id, endpoint_id=endpoint.id)
    source_directory = api.settings["folder_roots"]
    bulk_job = api.client.wait(api.client.submit_source(source_directory).id)
    yield {
        "job_id": job.id,
        "endpoint_id": endpoint.id,
        "delivery_id": delivery.id,
        "item_id": f"{job.id}.0",
        "key_id": api.http.post("/v1/keys", json={"owner": "generated"}).json()["id"],
        "source_id": bulk_job.bulk.source_id,
        "schedule_id": api.client.schedules.add(source_directory, cron="0 0 29 2 *").id,
    }
    for endpoint in api.client.webhooks.endpoints():
        api.client.webhooks.remove_endpoint(endpoint.id)


def load_schema():
    """Build the schema in-process, because no service is running during test collection."""
    with tempfile.TemporaryDirectory() as home, closing(JobHarness(Path(home))) as job_harness:
        document = create_app(job_harness.backends, is_stopping=lambda: False).openapi()
    return schemathesis.openapi.from_dict(document, config=schemathesis.Config(seed=0))


def test_every_schema_reference_resolves(api):
    response = api.http.get("/openapi.json")
    referenced_names = set(re.findall(r"#/components/schemas/([\w-]+)", response.text))
    assert referenced_names <= response.json()["components"]["schemas"].keys()


@load_schema().parametrize()
@settings(max_examples=25, suppress_health_check=list(HealthCheck))
def test_every_operation_conforms_to_schema(case, api, existing_ids):
    def send_request():
        # Generated framing headers produce invalid HTTP, which never reaches the application.
        for name in ("content-length", "transfer-encoding"):
            case.headers.pop(name, None)
        case.call_and_validate(
            base_url=api.url, headers={"Authorization": f"Bearer {api.key}"}, checks=CHECKS
        )

    case.body = replace_urls(case.body, api.image_url)
    if case.path.endswith("/listing"):
        case.body = "no listing"
    send_request()
    if case.path.endswith(("/listing", "/files", "/unreadable")):
        sender = {"machine": "laptop", "kind": "folder"}
        existing_ids["job_id"] = api.client.submit_source("/sent", sender=sender).id
    # Generated ids and images are invalid, so repeat with valid values to cover success responses.
    if case.path_parameters:
        case.path_parameters = {name: existing_ids[name] for name in case.path_parameters}
        send_request()
    elif isinstance(case.body, dict) and "image" in case.body:
        case.body = {"image": make_noise_image(0)}
        send_request()
    elif isinstance(case.body, dict) and "source" in case.body:
        case.body |= {"source": str(api.settings["folder_roots"])}
        send_request()
