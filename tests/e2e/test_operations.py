"""Metrics, limits, CORS, Sentry and `captiond doctor`."""

import gzip
import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest

from captiond import ApiError, Client
from captiond_core.errors import CaptiondError
from tests.support.http_server import make_responder
from tests.support.sample_images import make_noise_image
from tests.support.servers import CREDENTIALS
from tests.support.service import run_command, wait_until


@pytest.mark.heavy
def test_metrics_aggregate_all_processes_and_persist_after_exit(
    create_service, create_backends, origin
):
    settings = {"model": "m", "api_key": "admin", "metrics_token": "reader", **create_backends()}
    service = create_service(faults="stub_inference", **settings).start()
    if "database_url" not in settings:
        settings["database_url"] = f"sqlite:///{service.home}/captiond.db"
        settings["storage_url"] = service.home / "objects"
    second_api = create_service(subcommand="api", **settings).start(warm=False)
    webhook_url = origin.add_route(410)
    service.run_job(
        [origin.add_route(make_noise_image(0)), origin.add_route(404), "x"], webhook_url=webhook_url
    )
    service.run_job([make_noise_image(0), make_noise_image(1)])
    assert service.http.get("/v1/jobs/unknown").status_code == 404
    wait_until(lambda: second_api.get_metrics()["webhooks_given_up_total"])
    wait_until(lambda: second_api.get_metrics()["workers beat"])
    running_metrics = second_api.get_metrics()
    assert service.stop() == 0
    second_api.client.submit([make_noise_image(2), make_noise_image(3)])
    time.sleep(1)
    stopped_metrics = second_api.get_metrics()

    expected_counters = {
        "jobs_total completed": 2,
        "items_total m succeeded": 3,
        "items_total m failed": 2,
        "cache_hits_total m": 1,
        "item_errors_total http_error": 1,
        "item_errors_total invalid_url": 1,
        "stage_seconds_count inference": 2,
        "stage_seconds_count fetch": 2,
        "stage_seconds_bucket +Inf total": 4,
        "webhook_attempts_total failed": 1,
        "requests_total POST /v1/jobs 202": 3,
        "request_seconds_count POST /v1/jobs": 3,
        "requests_total GET /v1/jobs/{job_id} 404": 1,
        "request_errors_total not_found": 1,
    }
    assert {name: stopped_metrics[name] for name in expected_counters} == expected_counters
    gauge_names = (
        "workers model",
        "workers io",
        "workers beat",
        "warm_workers m",
        "backlog_items m",
    )
    assert [running_metrics[name] for name in gauge_names] == [1, 1, 1, 1, 0]
    assert [stopped_metrics[name] for name in gauge_names] == [0, 0, 0, 0, 2]
    assert running_metrics["backlog_age_seconds m"] == 0
    assert min(stopped_metrics["backlog_age_seconds m"], stopped_metrics["beat_age_seconds"]) >= 1

    def get_status_code(key, path):
        return second_api.http.get(path, headers={"Authorization": f"Bearer {key}"}).status_code

    user_key = second_api.run_cli("keys", "create", "user").stdout.strip()
    assert [get_status_code("reader", "/metrics"), get_status_code("reader", "/v1/jobs")] == [
        200,
        401,
    ]
    assert [get_status_code(user_key, "/metrics"), get_status_code("wrong", "/metrics")] == [
        403,
        401,
    ]


def test_rate_limit_applies_per_key(create_service, create_backends):
    settings = {
        "subcommand": "api",
        "api_key": "admin",
        "max_requests_per_minute": 5,
        **create_backends(),
    }
    apis = [create_service(**settings).start(warm=False)]
    if "broker_url" in settings:  # API processes share the count through Redis
        apis.append(create_service(**settings).start(warm=False))
    responses = [apis[index % len(apis)].http.get("/v1/jobs") for index in range(7)]

    assert [response.status_code for response in responses] == [200] * 5 + [429] * 2
    assert responses[-1].json()["code"] == "rate_limited"
    assert 1 <= int(responses[-1].headers["Retry-After"]) <= 60
    with Client(
        apis[0].url, apis[0].run_cli("keys", "create", "other").stdout.strip()
    ) as other_client:
        assert not list(other_client.jobs())


def test_pending_item_quota_applies_per_owner(create_service, create_backends):
    api = create_service(subcommand="api", max_pending_items=5, **create_backends()).start(
        warm=False
    )
    images = [make_noise_image(index) for index in range(6)]
    first_job = api.client.submit(images[:4], idempotency_key="first")
    with pytest.raises(ApiError, match="CAPTIOND_MAX_PENDING_ITEMS") as quota_exc_info:
        api.client.submit(images[4:])
    with pytest.raises(ApiError, match="CAPTIOND_MAX_PENDING_ITEMS") as size_exc_info:
        api.client.submit(images)

    assert (quota_exc_info.value.status, quota_exc_info.value.retry_after_s) == (429, 60)
    assert size_exc_info.value.status == 413
    assert len(api.list_objects()) == 4
    assert api.client.submit(images[:4], idempotency_key="first").id == first_job.id
    with api.create_client("other") as other_client:
        assert other_client.submit(images[:5]).counts.pending == 5
    api.client.cancel(first_job.id)
    assert api.client.submit(images[4:]).counts.pending == 2


def test_concurrent_submissions_and_retries_respect_quota(job_harness):
    job_harness.backends.settings = job_harness.settings = job_harness.settings.model_copy(
        update={"max_pending_items": 10}
    )
    failed_job_id = job_harness.submit_job(["a", "b"])
    job_harness.finish_caption(job_harness.claim_caption(), fail=True)
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(job_harness.submit_job, ["c", "d", "e"]) for _ in range(8)]
    assert sum(future.exception() is None for future in futures) == 3
    with pytest.raises(CaptiondError, match=r"\b10\b") as exc_info:
        job_harness.apply_action("retry", failed_job_id)
    assert exc_info.value.code == "quota_exceeded"
    assert job_harness.get_job(failed_job_id).counts.failed == 2


def test_cors_allows_only_configured_origins(create_service, service):
    def is_origin_allowed(api, origin):
        preflight_headers = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization,prefer",
        }
        response = httpx.options(
            f"{api.url}/v1/jobs", headers={"Origin": origin, **preflight_headers}, trust_env=False
        )
        return response.is_success and response.headers["Access-Control-Allow-Origin"] == origin

    api = create_service(
        subcommand="api", cors_origins="https://Shop.example/, http://localhost:3000"
    )
    api.start(warm=False)
    origins = ("https://shop.example", "http://localhost:3000", "https://other.example")
    assert [is_origin_allowed(api, origin) for origin in origins] == [True, True, False]
    assert not is_origin_allowed(service, origins[0])
    response = api.http.get("/v1/jobs/unknown", headers={"Origin": origins[0]})
    assert "Retry-After" in response.headers["Access-Control-Expose-Headers"]


def test_crash_is_reported_to_sentry_with_request_id_and_without_secrets(create_service, origin):
    origin.add_route(200, path="/api/7/envelope/")
    dsn = origin.url.replace("//", "//public@") + "/7"
    api = create_service(subcommand="api", sentry_dsn=dsn).start(warm=False)
    job = api.client.submit(
        ["http://127.0.0.1:9/a.jpg?token=hunter2"], metadata={"note": "hunter2"}
    )
    assert not origin.requests
    api.execute_sql("UPDATE jobs SET status = 'corrupt'")
    response = api.http.get(f"/v1/jobs/{job.id}")

    [request] = wait_until(lambda: origin.requests)
    envelope = gzip.decompress(request.body).decode()
    event = json.loads(envelope.splitlines()[2])
    assert response.status_code == 500
    assert event["tags"]["request_id"] == response.json()["request_id"]
    assert event["exception"]["values"][-1]["type"] == "ValidationError"
    assert "hunter2" not in envelope
    assert api.key not in envelope


def parse_doctor_output(result):
    return {
        name.strip(): status for status, name in re.findall(r"^(\w+) +(.{10})", result.stdout, re.M)
    }


def test_doctor_checks_pass_for_healthy_service(service):
    wait_until(
        lambda: (
            service.get_metrics()["sweep_age_seconds"] < 20
            and service.get_metrics()["workers beat"]
        )
    )
    result = service.run_cli("doctor")
    assert result.returncode == 0
    assert list(parse_doctor_output(result).values()) == ["ok"] * 9


def test_doctor_reports_wrong_key(service):
    assert parse_doctor_output(service.run_cli("doctor", api_key="another"))["admin key"] == "FAIL"


@pytest.mark.heavy
def test_doctor_reports_missing_bucket_and_storage_mismatch(create_service, servers):
    service = create_service(faults="stub_inference", **servers.create_backend_settings()).start()
    run_with_other_bucket = partial(service.run_cli, storage_url="s3://elsewhere")
    assert "The bucket elsewhere does not exist" in run_with_other_bucket("doctor").stdout
    assert run_with_other_bucket("migrate", "--create-bucket").returncode == 0
    assert (
        f"uses {service.settings['storage_url']}, not s3://elsewhere"
        in run_with_other_bucket("doctor").stdout
    )


def test_client_retries_rate_limited_read_after_delay(origin):
    error_body = json.dumps({"detail": "Wait.", "code": "rate_limited", "request_id": "r"}).encode()
    origin.add_route(
        make_responder(429, error_body, Retry_After=1), b'{"models": []}', path="/v1/models"
    )
    with Client(origin.url, "key") as client:
        assert client.models() == []
    assert origin.requests[1].received_at - origin.requests[0].received_at >= 1


def test_doctor_reports_missing_processes(create_service):
    api = create_service(subcommand="api").start(warm=False)
    result = api.run_cli("doctor")
    failed_checks = [
        name for name, status in parse_doctor_output(result).items() if status == "FAIL"
    ]
    assert (result.returncode, failed_checks) == (1, ["model", "io worker", "beat"])
    assert "captiond worker --role model" in result.stdout
    assert api.run_cli("doctor", "--only", "beat").returncode == 1


def test_doctor_reports_unreachable_servers_without_passwords(tmp_path, monkeypatch):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        for name, value in (CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://{address}"}).items():
            monkeypatch.setenv(name, value)
        result = run_command(
            "doctor",
            home=tmp_path,
            url=f"http://{address}",
            database_url=f"postgresql://me:hunter2@{address}/captiond",
            broker_url=f"redis://:hunter2@{address}",
            storage_url="s3://bucket",
        )
    failed_checks = [
        name for name, status in parse_doctor_output(result).items() if status == "FAIL"
    ]
    assert failed_checks == ["database", "storage", "broker", "api"]
    for setting in ("DATABASE_URL", "STORAGE_URL", "BROKER_URL", "URL"):
        assert f"CAPTIOND_{setting}" in result.stdout
    assert "hunter2" not in result.stdout + result.stderr
