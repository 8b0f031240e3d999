"""Events, delivered to receivers on loopback."""

import json
import os
import re
import sys
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from captiond import Client
from captiond_core.webhooks import attempts
from tests.support.docs import extract_section_examples
from tests.support.http_server import make_responder
from tests.support.processes import Process, find_free_ports
from tests.support.sample_images import make_noise_image
from tests.support.service import wait_until

BOTH_EVENTS = ["items.settled", "job.completed"]


def wait_for_events(service, origin, url, min_count):
    wait_until(lambda: len(origin.get_requests(url)) >= min_count)
    verifier = Webhook(service.client.webhooks.secret().secret)
    return [verifier.verify(request.body, request.headers) for request in origin.get_requests(url)]


def test_small_job_event_includes_items_and_retry_sends_new_event(service, origin):
    webhook_url = origin.add_route(204)
    job, items = service.run_job(
        [origin.add_route(404, make_noise_image("hook"))], webhook_url=webhook_url
    )
    [event] = wait_for_events(service, origin, webhook_url, 1)
    assert event["type"] == "job.completed"
    assert event["data"] == {
        "job": job.model_dump(mode="json"),
        "items": [items[0].model_dump(mode="json")],
        "items_url": f"{service.url}/v1/jobs/{job.id}/items",
    }

    service.client.retry(job.id)
    assert wait_for_events(service, origin, webhook_url, 2)[1]["data"]["items"][0]["caption"]
    assert len({request.headers["webhook-id"] for request in origin.get_requests(webhook_url)}) == 2


def test_large_cancelled_job_event_has_counts_without_items(service, origin):
    webhook_url = origin.add_route(200)
    service.client.cancel(
        service.client.submit(["x"] * 100 + [origin.add_route(500)], webhook_url=webhook_url).id
    )
    [event] = wait_for_events(service, origin, webhook_url, 1)
    assert (event["type"], event["data"]["items"]) == ("job.cancelled", None)
    assert event["data"]["job"]["counts"]["cancelled"] == 1


def test_redirect_is_not_followed_and_delivery_is_retried_with_same_id(service, origin):
    redirect_url = origin.add_route(200)
    webhook_url = origin.add_route(make_responder(307, Location=redirect_url), 200)
    service.client.submit(["x"], webhook_url=webhook_url)
    first_event, second_event = wait_for_events(service, origin, webhook_url, 2)
    assert first_event == second_event
    assert len({request.headers["webhook-id"] for request in origin.get_requests(webhook_url)}) == 1
    assert not origin.get_requests(redirect_url)


def test_item_events_have_at_most_100_items_and_large_job_event_has_items_url(service, origin):
    webhook_url = origin.add_route(200)
    release_event = threading.Event()
    blocking_url = origin.add_route(
        lambda handler: release_event.wait(30) and handler.send_reply(200, make_noise_image("flow"))
    )
    images = [{"url": "not-a-url", "custom_id": f"bad-{index}"} for index in range(250)]
    job = service.client.submit(
        [*images, {"url": blocking_url, "custom_id": "valid"}],
        webhook_url=webhook_url,
        webhook_events=["items.settled", "job.completed"],
        metadata={"shop": "north"},
    )
    initial_events = wait_for_events(service, origin, webhook_url, 3)
    release_event.set()
    assert sorted(len(event["data"]["items"]) for event in initial_events) == [50, 100, 100]
    assert {event["data"]["job"]["metadata"]["shop"] for event in initial_events} == {"north"}

    events = wait_for_events(service, origin, webhook_url, 5)
    [completion_payload] = [event["data"] for event in events if event["type"] == "job.completed"]
    delivered_items = [item for event in events for item in event["data"]["items"] or []]
    listed_items = service.http.get(completion_payload["items_url"], params={"limit": 1000}).json()[
        "items"
    ]
    assert sorted(delivered_items, key=lambda item: item["index"]) == listed_items
    assert (completion_payload["items"], completion_payload["job"]["id"]) == (None, job.id)
    assert (listed_items[0]["custom_id"], listed_items[0]["error"]["code"]) == (
        "bad-0",
        "invalid_url",
    )


@pytest.mark.parametrize(
    "events",
    ["items.settled, job.completed", '["items.settled", "job.completed"]', BOTH_EVENTS],
)
def test_multipart_webhook_events_accept_csv_json_or_repeated_fields(service, origin, events):
    webhook_url = origin.add_route(200)
    form_fields = {"webhook_url": webhook_url, "webhook_events": events}
    service.http.post("/v1/jobs", files={"files": b"no image"}, data=form_fields).raise_for_status()
    assert (
        sorted(event["type"] for event in wait_for_events(service, origin, webhook_url, 2))
        == BOTH_EVENTS
    )


def test_endpoint_receives_only_owner_events_with_custom_headers(service, origin):
    webhook_url = origin.add_route(200)
    with service.create_client("endpoint-owner") as owner:
        endpoint = owner.webhooks.add_endpoint(
            webhook_url, headers={"Authorization": "Bearer secret-value"}
        )
        service.client.submit(["another owner's"])
        owner.caption(make_noise_image("synchronous request"))
        jobs = [owner.submit(["x"]), owner.submit(["x"], webhook_url=webhook_url)]
        wait_until(lambda: len(list(owner.webhooks.deliveries(status="delivered"))) == 2)
        assert [delivery.job_id for delivery in owner.webhooks.deliveries()] == [
            jobs[1].id,
            jobs[0].id,
        ]
        assert [request.headers["Authorization"] for request in origin.requests] == [
            "Bearer secret-value"
        ] * 2
        assert owner.webhooks.endpoints() == [endpoint]
        assert endpoint.header_names == ["Authorization"]
        assert "secret-value" not in endpoint.model_dump_json() + service.read_log()

        assert (
            owner.webhooks.add_endpoint(webhook_url, headers={"Authorization": "new"}) == endpoint
        )
        owner.webhooks.test(url=webhook_url)
        assert origin.requests[-1].headers["Authorization"] == "new"

        owner.webhooks.remove_endpoint(endpoint.id)
        owner.submit(["x"])
        assert [delivery.job_id for delivery in owner.webhooks.deliveries()] == [jobs[1].id]


def test_410_response_disables_endpoint_until_test_delivery_succeeds(service, origin):
    webhook_url = origin.add_route(410, 200)
    with service.create_client("disabled-endpoint") as owner:
        start_time = datetime.now(UTC)
        endpoint = owner.webhooks.add_endpoint(webhook_url)
        owner.submit(["x"])
        wait_until(lambda: owner.webhooks.endpoints()[0].disabled)
        owner.submit(["x"])
        summaries = [
            (delivery.status, len(delivery.attempts)) for delivery in owner.webhooks.deliveries()
        ]
        assert summaries == [("failed", 0), ("failed", 1)]

        assert owner.webhooks.test(endpoint_id=endpoint.id).status == "delivered"
        assert not owner.webhooks.endpoints()[0].disabled
        assert owner.webhooks.redeliver_since(start_time, status="failed") == 2
        wait_until(lambda: len(origin.requests) == 4)


def test_url_password_is_sent_as_basic_auth_and_masked_in_responses(service, origin):
    with service.create_client("basic") as owner:
        endpoint = owner.webhooks.add_endpoint(
            origin.add_route(200).replace("//", "//me:secret-value@")
        )
        delivery = owner.webhooks.test(endpoint_id=endpoint.id)
    assert origin.requests[0].headers["Authorization"] == "Basic bWU6c2VjcmV0LXZhbHVl"
    assert endpoint.url == delivery.url == f"{origin.url}/0.jpg".replace("//", "//me:***@")


def test_a_non_ascii_password_in_a_webhook_url_is_sent_as_utf8(service, origin):
    url = origin.add_route(200)
    delivery = service.client.webhooks.test(url=url.replace("//", "//me:schön€@"))
    assert origin.requests[0].headers["Authorization"] == "Basic bWU6c2Now7Zu4oKs"
    assert (delivery.status, delivery.url) == ("delivered", url.replace("//", "//me:***@"))


def test_requests_are_signed_with_both_secrets_during_rotation_overlap(service, origin):
    def verify_last_request(secret):
        with suppress(WebhookVerificationError):
            return bool(
                Webhook(secret).verify(origin.requests[-1].body, origin.requests[-1].headers)
            )
        return False

    webhook_url = origin.add_route(200)
    with service.create_client("rotating-owner") as owner:
        first_secret = owner.webhooks.secret().secret
        second_rotation = owner.webhooks.rotate_secret()
        assert owner.webhooks.secret() == second_rotation
        assert second_rotation.previous_expires_at > datetime.now(UTC) + timedelta(hours=23)
        owner.webhooks.test(url=webhook_url)
        assert verify_last_request(first_secret)
        assert verify_last_request(second_rotation.secret)
        assert not verify_last_request(service.client.webhooks.secret().secret)

        third_rotation = owner.webhooks.rotate_secret(overlap_seconds=0)
        owner.webhooks.test(url=webhook_url)
        assert list(
            map(verify_last_request, (first_secret, second_rotation.secret, third_rotation.secret))
        ) == [False, False, True]


def test_cli_sends_test_event_lists_deliveries_and_redelivers(service, origin):
    key = service.run_cli("keys", "create", "cli-owner").stdout.strip()
    run_webhooks_command = partial(service.run_cli, "webhooks", api_key=key)
    webhook_url = origin.add_route(503, 200)
    add_result = run_webhooks_command("endpoints", "add", webhook_url, "--header", "X-Token:  a: b")
    failure_result, success_result = (
        run_webhooks_command("test", add_result.stdout.strip()) for _ in range(2)
    )
    assert (
        failure_result.returncode,
        "answered 503" in failure_result.stderr,
        success_result.returncode,
    ) == (1, True, 0)
    assert origin.requests[0].headers["X-Token"] == "a: b"

    with Client(service.url, key) as owner:
        job = owner.submit(["x"])
        [delivery] = wait_until(
            lambda: list(owner.webhooks.deliveries(status="delivered", job_id=job.id))
        )
    assert re.search(rf"{delivery.id} +job.completed +delivered +1 ", run_webhooks_command().stdout)
    assert run_webhooks_command("redeliver", delivery.id).returncode == 0
    wait_until(lambda: len(origin.requests) == 4)
    assert (
        run_webhooks_command("redeliver", "--since", "2999-01-01").stderr
        == "0 queued for redelivery.\n"
    )
    assert run_webhooks_command("redeliver", "--since", "1h").stderr == "1 queued for redelivery.\n"
    wait_until(lambda: len(origin.requests) == 5)
    assert {(request.headers["webhook-id"], request.body) for request in origin.requests[2:]} == {
        (delivery.id, origin.requests[2].body)
    }
    assert len(json.loads(run_webhooks_command("show", delivery.id).stdout)["attempts"]) == 3
    assert (
        run_webhooks_command("rotate", "--overlap", "0").stdout
        == run_webhooks_command("secret").stdout
    )


def test_hanging_receiver_blocks_neither_captioning_nor_other_receivers(service, origin):
    release_event = threading.Event()
    hanging_url = origin.add_route(
        lambda handler: release_event.wait(60) and handler.send_reply(200)
    )
    healthy_url = origin.add_route(200)
    service.run_job([make_noise_image("warm-up")])
    try:
        blocked_jobs = [service.client.submit(["x"], webhook_url=hanging_url) for _ in range(20)]
        service.run_job([make_noise_image("not blocked")], webhook_url=healthy_url)
        wait_for_events(service, origin, healthy_url, 1)
        [oldest_delivery] = service.client.webhooks.deliveries(job_id=blocked_jobs[0].id)
        assert [attempt.duration_ms for attempt in oldest_delivery.attempts] == [
            None
        ]  # still in flight
        assert len(origin.get_requests(hanging_url)) == attempts.CONCURRENCY_LIMITS["path_key"]
    finally:
        release_event.set()
    wait_for_events(service, origin, hanging_url, 20)


@pytest.mark.parametrize(
    ("path", "body", "expected_message"),
    [
        ("jobs", {"images": ["x"], "webhook_events": ["items.settled"]}, "requires `webhook_url`"),
        (
            "jobs",
            {"images": ["x"], "webhook_url": "HOOK", "webhook_events": ["job.done"]},
            "items.settled",
        ),
        ("webhooks/endpoints", {"url": "http://127.0.0.2:9/"}, "CAPTIOND_ALLOW_NETWORKS"),
        ("webhooks/endpoints", {"url": "HOOK", "headers": {"Webhook-Id": "x"}}, "cannot be set"),
        (
            "webhooks/endpoints",
            {"url": "HOOK", "headers": {"A": "secret-value\r\nB: c"}},
            "headers.A: ",
        ),
        ("webhooks/test", {"url": "http://127.0.0.2:9/"}, "CAPTIOND_ALLOW_NETWORKS"),
        ("webhooks/test", {}, "exactly one of `url` and `endpoint_id`"),
        ("webhooks/redeliver", {}, "since: "),
        ("webhooks/redeliver", {"since": "0001-01-01T00:00:00+02:00"}, "since: "),
    ],
)
def test_invalid_webhook_request_returns_422_with_reason(
    service, origin, path, body, expected_message
):
    response = service.http.post(
        f"/v1/{path}", content=json.dumps(body).replace("HOOK", origin.url)
    )
    assert (response.status_code, expected_message in response.json()["detail"]) == (422, True)
    assert "secret-value" not in response.text


@pytest.mark.heavy
def test_address_policy_is_enforced_again_at_delivery(create_service, origin):
    service = create_service(faults="stub_inference").start(warm=False)
    service.client.webhooks.add_endpoint(origin.add_route(200))
    service.settings |= {"allow_networks": "", "public_url": "https://captions.example/api/"}
    job = service.start(warm=False).client.submit(["x"])

    [pending_delivery] = service.client.webhooks.deliveries()
    get_delivery = partial(service.client.webhooks.delivery, pending_delivery.id)
    wait_until(lambda: any(attempt.error for attempt in get_delivery().attempts))
    assert "not a public address" in get_delivery().attempts[0].error
    assert not origin.requests
    items_url = get_delivery().event["data"]["items_url"]
    assert items_url == f"https://captions.example/api/v1/jobs/{job.id}/items"


def test_documented_receiver_accepts_valid_signature_and_rejects_invalid_one(service, tmp_path):
    [port] = find_free_ports(1)
    secret = service.client.webhooks.secret().secret
    source_code, _ = extract_section_examples("webhooks.md", "A receiver")
    assert len([line for line in source_code.splitlines() if line]) <= 10
    (tmp_path / "receiver.py").write_text(source_code)
    command = [sys.executable, "-u", "-m", "uvicorn", "receiver:app", "--port", port]
    environment = os.environ | {"WEBHOOK_SECRET": secret}
    with closing(
        Process(command, log_file=tmp_path / "log", cwd=tmp_path, env=environment)
    ) as receiver:
        receiver.start()
        wait_until(lambda: "Uvicorn running" in receiver.read_log())
        url = f"http://127.0.0.1:{port}/"
        _, [item] = service.run_job([make_noise_image("documented")], webhook_url=url)
        wait_until(lambda: item.caption in receiver.read_log())
        assert service.client.webhooks.test(url=url).status == "delivered"
        with service.create_client("other-owner") as other_owner:
            assert other_owner.webhooks.test(url=url).status == "failed"
