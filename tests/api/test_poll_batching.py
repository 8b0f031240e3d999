"""Batched polls get the same responses as polls that the route handles."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from captiond import Client
from captiond_core.ids import generate_id
from tests.support.http_server import make_responder
from tests.support.sample_images import make_noise_image
from tests.support.service import wait_until


def test_batched_poll_responses_match_route_responses(service, origin):
    keys = [service.create_key(f"poller {index}") for index in range(3)]
    busy_url = origin.add_route(make_responder(429, Retry_After=900))
    job_ids = [generate_id("job"), "job_%00"]
    with (
        Client(service.url, keys[0]) as first_client,
        Client(service.url, keys[1]) as second_client,
    ):
        job_ids += [
            client.wait(client.submit([make_noise_image("poll")]).id).id
            for client in (first_client, second_client)
        ]
        pending_job_id = first_client.submit([busy_url]).id
        job_ids.append(pending_job_id)
        wait_until(lambda: "is busy" in (first_client.job(pending_job_id).waiting_reason or ""))

    def send_poll(key, job_id, scheme="Bearer"):
        headers = {"Authorization": f"{scheme} {key}", "X-Request-Id": "fixed"}
        response = service.http.get(f"/v1/jobs/{job_id}", headers=headers)
        return response.status_code, response.headers["Content-Type"], response.text

    polls = [(key, job_id) for key in (*keys, service.key, "cpd_unknown") for job_id in job_ids]
    # The middleware matches only "Bearer", so the lowercase scheme reaches the route.
    route_responses = {poll: send_poll(*poll, scheme="bearer") for poll in polls}
    sampled_polls = random.Random(0).choices(polls, k=200)
    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(lambda poll: send_poll(*poll), sampled_polls))
    assert responses == [route_responses[poll] for poll in sampled_polls]
    assert [status for status, *_ in route_responses.values()].count(200) == 6
    service.client.cancel(pending_job_id)


def test_batched_poll_reflects_preceding_writes(service, origin):
    busy_url = origin.add_route(make_responder(429, Retry_After=900))

    def poll_after_writes(index):
        key = service.http.post("/v1/keys", json={"owner": f"writer {index}"}).json()
        with Client(service.url, key["key"]) as client:
            job = client.submit([busy_url])
            assert not client.job(job.id).is_finished
            client.cancel(job.id)
            assert client.job(job.id).is_finished
        service.http.delete(f"/v1/keys/{key['id']}").raise_for_status()
        headers = {"Authorization": f"Bearer {key['key']}"}
        return service.http.get(f"/v1/jobs/{job.id}", headers=headers).status_code

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(poll_after_writes, range(16))) == {401}


def test_batched_polls_are_counted_logged_and_rate_limited(create_service):
    api = create_service(subcommand="api", max_requests_per_minute=10).start(warm=False)
    headers = {"Authorization": f"Bearer {api.create_key('rate-limited')}"}
    job = api.http.post("/v1/jobs", files={"files": make_noise_image(0)}, headers=headers).json()
    path = f"/v1/jobs/{job['id']}"
    statuses = [api.http.get(path, headers=headers).status_code for _ in range(11)]

    assert statuses == [200] * 9 + [429] * 2
    assert api.get_metrics()["requests_total GET /v1/jobs/{job_id} 200"] == 9
    assert api.read_log().count(f'"job_id": "{job["id"]}"') >= 11


def test_invalid_job_row_fails_only_polls_of_that_job(create_service):
    api = create_service(subcommand="api").start(warm=False)
    valid_job_id, invalid_job_id = (api.client.submit(["x"]).id for _ in range(2))
    api.execute_sql(f"UPDATE jobs SET status = 'invalid' WHERE id = '{invalid_job_id}'")

    def get_status(job_id):
        return api.http.get(f"/v1/jobs/{job_id}").status_code

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(get_status, [valid_job_id, invalid_job_id] * 8)) == [200, 500] * 8


@pytest.mark.heavy
def test_keep_alive_timeout_exceeds_five_second_client_timeout(service):
    with closing(HTTPConnection(service.url.removeprefix("http://"))) as connection:
        for idle_s in (0, 6):
            time.sleep(idle_s)
            connection.request("GET", "/healthz")
            assert connection.getresponse().read()
