"""A URL's password is sent to its host, and is masked in every output."""

import gzip
import json
import subprocess
import sys

import httpx

from tests.support.http_server import StubHttpServer, make_responder
from tests.support.sample_images import make_noise_image
from tests.support.service import build_environment, wait_until

PASSWORD = "hunter2"


def add_url_password(url):
    return url.replace("//", f"//ann:{PASSWORD}@", 1)


def test_password_appears_in_no_response_export_webhook_page_or_log(service, origin, tmp_path):
    image_url = origin.add_route(make_noise_image("credentials"))
    missing_url = origin.add_route(404)
    urls = [
        add_url_password(origin.add_route(make_responder(302, Location=image_url))),
        add_url_password(origin.add_route(make_responder(302, Location=missing_url))),
        image_url.replace("//", f"//{PASSWORD}@"),
        image_url.replace("//", f"//ann:x/{PASSWORD}#@"),
        f"ftp://ann:{PASSWORD}@a.example/a.jpg",
    ]
    key = service.create_key("url credentials")
    headers = {"Authorization": f"Bearer {key}"}
    with (
        StubHttpServer() as receiver,
        httpx.Client(base_url=service.url, headers=headers, trust_env=False, timeout=90) as client,
    ):
        payload = {
            "images": urls,
            "webhook_url": add_url_password(receiver.add_route(200)),
            "webhook_events": ["items.settled", "job.completed"],
        }
        job = client.post("/v1/jobs", json=payload, headers={"Prefer": "wait=60"}).json()
        job_path = f"/v1/jobs/{job['id']}"
        items = client.get(f"{job_path}/items").json()["items"]
        client.patch(f"/v1/items/{items[0]['id']}", json={"caption": "A test."}).raise_for_status()
        wait_until(lambda: any(b"job.completed" in request.body for request in receiver.requests))
        client.post(
            "/v1/webhooks/endpoints", json={"url": add_url_password(receiver.add_route(200))}
        )
        deliveries = client.get("/v1/webhooks/deliveries").json()["deliveries"]

        paths = ["/", "/results", "/review", "/jobs", "/webhooks", f"/jobs/{job['id']}"]
        paths += ["/v1/jobs", job_path, f"{job_path}/items", "/v1/items", "/v1/webhooks/endpoints"]
        paths += [f"{job_path}/export?format={name}" for name in ("jsonl", "csv")]
        paths += [f"/v1/webhooks/deliveries/{delivery['id']}" for delivery in deliveries]
        outputs = {path: client.get(path).raise_for_status().text for path in paths}
        outputs["webhooks"] = b"".join(request.body for request in receiver.requests).decode()
        for name, invalid_payload in {
            "field name": {"images": ["x"], urls[0]: 1},
            "webhook_url": {"images": ["x"], "webhook_url": urls[3]},
            "images": {"images": urls[0]},
        }.items():
            response = client.post("/v1/jobs", json=invalid_payload)
            assert response.status_code == 422
            outputs[name] = response.text
        search_results = client.get("/v1/items", params={"q": PASSWORD}).json()["items"]

    list_file = tmp_path / "urls.txt"
    output_file = tmp_path / "captions.csv"
    list_file.write_text("\n".join(urls))
    result = service.run_cli("bulk", list_file, "--output", output_file, api_key=key)
    outputs |= {"bulk": result.stdout + result.stderr, "bulk output": output_file.read_text()}
    outputs["log"] = service.read_log()

    assert [name for name, text in outputs.items() if PASSWORD in text] == []
    assert all("ann:***@" in outputs[name] for name in ("bulk", "bulk output", "webhooks"))
    assert search_results == []
    assert [item["final_url"] for item in items[:3]] == [image_url, missing_url, None]
    assert all("Authorization" in request.headers for request in origin.requests)


def test_logs_and_sentry_events_mask_url_password_in_any_field(origin):
    origin.add_route(200, path="/api/7/envelope/")
    script = """
import logging, sys, structlog
from captiond_core.telemetry.logs import configure_logging
from captiond_core.settings import Settings

configure_logging(Settings())
url = sys.argv[1]
logging.getLogger("library").warning("Cannot connect to %s", url)
try:
    raise ValueError(url)
except ValueError as error:
    structlog.get_logger().exception(f"Failed at {url}", urls=[url], error=error)
"""
    result = subprocess.run(
        [sys.executable, "-c", script, add_url_password("redis://cache:6379/0")],
        env=build_environment(sentry_dsn=origin.url.replace("//", "//public@") + "/7"),
        capture_output=True,
        text=True,
        check=True,
    )
    envelope = gzip.decompress(origin.requests[0].body).decode()
    assert len([json.loads(line) for line in result.stderr.splitlines()]) == 2
    assert result.stderr.count("redis://ann:***@cache:6379/0") == 5
    assert "redis://ann:***@cache:6379/0" in envelope
    assert PASSWORD not in result.stderr + envelope
