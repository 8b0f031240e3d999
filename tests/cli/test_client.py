"""`captiond.Client`."""

import json
import threading

import pytest

from captiond import ApiError, Client, verify_webhook
from tests.support.http_server import StubHttpServer, make_responder
from tests.support.sample_images import make_noise_image
from tests.support.service import wait_until

UNAVAILABLE_BODY = json.dumps(
    {"detail": "Unavailable.", "code": "service_unavailable", "request_id": "r"}
).encode()


def test_mixed_inputs_form_one_job_and_results_stream_in_order(
    create_service, create_backends, tiny_model, origin, tmp_path
):
    # The shared service's fetch timeout is shorter than two inferences on a slow CPU.
    service = create_service(model=tiny_model, **create_backends()).start()
    (path := tmp_path / 'a "b".png').write_bytes(make_noise_image("path"))
    release_event = threading.Event()

    def send_image_after_release(handler):
        release_event.wait(30)
        handler.send_reply(200, make_noise_image("held"))

    images = [
        path,
        make_noise_image("bytes"),
        {"url": origin.add_route(send_image_after_release), "custom_id": "x"},
        "no URL",
    ]
    job = service.client.submit(images, options={"max_tokens": 4})
    results = service.client.results(job.id)
    first_item = next(results)
    is_unfinished = not service.client.job(job.id).is_finished
    release_event.set()

    assert (first_item.source, first_item.status, is_unfinished) == (path.name, "succeeded", True)
    assert [(item.index, item.custom_id, item.status) for item in results] == [
        (1, None, "succeeded"),
        (2, "x", "succeeded"),
        (3, None, "failed"),
    ]


@pytest.mark.parametrize(
    "image", ["no URL", make_noise_image("retried")], ids=["JSON", "multipart"]
)
def test_submit_retry_after_lost_response_creates_one_job(service, image):
    def forward_request(handler):
        body = handler.body
        if "Transfer-Encoding" in handler.headers:
            while chunk_size := int(handler.rfile.readline(), 16):
                body += handler.rfile.read(chunk_size + 2)[:-2]
        headers = {name: handler.headers[name] for name in ("Content-Type", "Idempotency-Key")}
        responses.append(service.http.post("/v1/jobs", content=body, headers=headers))
        handler.close_connection = True
        if len(responses) > 2:
            handler.send_reply(202, responses[-1].content)

    responses = []
    with StubHttpServer() as proxy, Client(proxy.url, "key") as client:
        proxy.add_route(forward_request, path="/v1/jobs")
        job = client.submit([image])
    assert [response.json()["id"] for response in responses] == [job.id] * 3


def test_only_idempotent_requests_are_retried_during_outage(origin):
    origin.add_route(
        make_responder(503, UNAVAILABLE_BODY), 502, b'{"models": []}', path="/v1/models"
    )
    origin.add_route(make_responder(503, UNAVAILABLE_BODY), path="/v1/jobs/a/retry")
    origin.add_route(make_responder(503, UNAVAILABLE_BODY, Retry_After=5), path="/v1/jobs/a")
    with (
        Client(origin.url, "key") as default_client,
        Client(origin.url, "key", retry_for_s=4) as short_retry_client,
    ):
        assert default_client.models() == []
        with pytest.raises(ApiError, match="Unavailable"):
            default_client.retry("a")
        with pytest.raises(ApiError, match="Unavailable"):
            short_retry_client.job("a")
    assert len(origin.requests) == 5


def test_verify_webhook_accepts_valid_and_rejects_tampered_requests(service, origin):
    job = service.client.submit(["no URL"], webhook_url=origin.add_route(200))
    [request] = wait_until(lambda: origin.requests)
    secret = service.client.webhooks.secret().secret

    assert verify_webhook(request.body, request.headers, secret).data.job.id == job.id
    for body, headers in ((request.body + b" ", request.headers), (request.body, {})):
        with pytest.raises(ValueError, match="verification failed"):
            verify_webhook(body, headers, secret)


def test_api_error_exposes_field_and_reason(origin):
    body = {"detail": "source: Denied.", "code": "forbidden", "field": "source", "request_id": "r"}
    origin.add_route(make_responder(403, json.dumps(body).encode()), path="/v1/jobs")
    with Client(origin.url, "key") as client, pytest.raises(ApiError) as exc_info:
        client.submit_source("/images")
    assert (exc_info.value.field, exc_info.value.reason) == ("source", "Denied.")
