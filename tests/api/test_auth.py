"""API keys and isolation between owners."""

import re
import stat

import httpx
import pytest

from captiond import ApiError, Client
from captiond_core.ids import generate_id
from tests.support.sample_images import make_noise_image
from tests.support.service import wait_until


def test_all_routes_except_probes_and_docs_require_key(service):
    with httpx.Client(base_url=service.url, trust_env=False) as anonymous_client:
        paths = anonymous_client.get("/openapi.json").json()["paths"]
        statuses = {
            (method, path): anonymous_client.request(method, path).status_code
            for path, methods in paths.items()
            for method in methods
        }
        docs_html = anonymous_client.get("/docs").text
        assets = re.findall(r'(?:src|href)="([^"]+)"', docs_html)
        local_assets = [asset for asset in assets if asset[0] == "/"]
        assert {anonymous_client.get(asset).status_code for asset in local_assets} == {200}

    assert local_assets == assets
    assert statuses.pop(("get", "/healthz")) == statuses.pop(("get", "/readyz")) == 200
    assert set(statuses.values()) == {401}


def test_other_owners_resources_are_indistinguishable_from_missing_on_all_routes(service, origin):
    admin_key = service.run_cli("keys", "create", "private-owner", "--admin").stdout.strip()
    directory = service.settings["folder_roots"] / "private"
    directory.mkdir()
    (directory / "a.png").write_bytes(make_noise_image("private"))
    with (
        Client(service.url, admin_key) as admin_client,
        service.create_client("private-owner") as owner_client,
    ):
        source_id = owner_client.wait(admin_client.submit_source(directory).id).bulk.source_id
        schedule = admin_client.schedules.add(directory, cron="0 0 29 2 *")
        endpoint = owner_client.webhooks.add_endpoint(origin.add_route(200))
        job = owner_client.wait(owner_client.submit([make_noise_image("private"), b"x"]).id)
        [delivery] = wait_until(lambda: list(owner_client.webhooks.deliveries(status="delivered")))
        secret = owner_client.webhooks.secret()
        existing_ids = {"job_id": job.id, "endpoint_id": endpoint.id, "delivery_id": delivery.id}
        existing_ids |= {"source_id": source_id, "schedule_id": schedule.id}
        existing_ids["key_id"] = re.search(
            r"(key_\w+) +private-owner", service.run_cli("keys", "list").stdout
        )[1]
        missing_ids = {
            name: generate_id(resource_id.partition("_")[0])
            for name, resource_id in existing_ids.items()
        }
        existing_ids["item_id"] = f"{job.id}.0"
        missing_ids["item_id"] = f"{missing_ids['job_id']}.0"
        other_owner_key = service.run_cli("keys", "create", "outsider").stdout.strip()

        def collect_responses(method, path, resource_ids):
            """Send `resource_ids` in the path, then each id in the query string and the body."""
            request_variants = [{"json": {"caption": "Overwritten."}}, {}]
            for name, resource_id in resource_ids.items():
                request_variants += [
                    {"params": {name: resource_id}},
                    {"params": {"cursor": resource_id}},
                    {"json": {name: resource_id}},
                ]
                request_variants += [{"json": {name: resource_id, "since": "2000-01-01T00:00:00Z"}}]
            headers = {"Authorization": f"Bearer {other_owner_key}", "X-Request-Id": "fixed"}
            responses = (
                service.http.request(
                    method, path.format(**resource_ids), headers=headers, **variant
                )
                for variant in request_variants
            )
            return [(response.status_code, response.text) for response in responses]

        paths = service.http.get("/openapi.json").json()["paths"]
        operations = [(path, method) for path in paths for method in paths[path]]
        for path, method in operations:
            actual = collect_responses(method, path, existing_ids)
            if not path.endswith(("/rotate", "/training-set")):  # these responses have timestamps
                assert actual == collect_responses(method, path, missing_ids), (method, path)
            for private_value in (
                *existing_ids.values(),
                secret.secret,
                origin.url,
                str(directory),
            ):
                assert private_value not in str(actual), (method, path)
            if "{" in path:
                assert actual[0][0] == 404

        assert (owner_client.schedules.list(), len(owner_client.sources())) == ([schedule], 1)
        assert (owner_client.job(job.id), owner_client.webhooks.secret()) == (job, secret)
        assert list(owner_client.webhooks.deliveries()) == [delivery]
        assert owner_client.webhooks.endpoints() == [endpoint]


def test_owners_share_no_idempotency_keys_or_cache_and_admin_lists_all_jobs(service):
    with (
        service.create_client("first") as first_client,
        service.create_client("second") as second_client,
    ):
        first_job = first_client.wait(
            first_client.submit([make_noise_image("shared")], idempotency_key="fixed").id
        )
        second_job = second_client.wait(
            second_client.submit([make_noise_image("shared")], idempotency_key="fixed").id
        )
        assert not next(second_client.items(second_job.id)).cached
    assert {first_job.id, second_job.id} <= {listed_job.id for listed_job in service.client.jobs()}


def test_key_rotation_preserves_jobs(service):
    old_key = service.run_cli("keys", "create", "rotating").stdout
    assert re.fullmatch(r"cpd_\w{48}\n", old_key)
    with (
        Client(service.url, old_key.strip()) as old_client,
        service.create_client("rotating") as new_client,
    ):
        job = old_client.submit(["x"])
        old_key_id = re.search(r"(key_\w+) +rotating", service.run_cli("keys", "list").stdout)[1]
        assert service.run_cli("keys", "revoke", old_key_id).returncode == 0
        with pytest.raises(ApiError, match="revoked"):
            old_client.job(job.id)
        assert new_client.job(job.id).id == job.id
    assert service.run_cli("keys", "revoke", "key_unknown").returncode == 1


def test_initial_key_is_logged_once_and_stored_in_one_private_file(service):
    assert stat.S_IMODE((service.home / "admin-key").stat().st_mode) == 0o600
    assert stat.S_IMODE(service.home.stat().st_mode) == 0o700
    assert service.read_log().count(service.key) == 1
    files = [path for path in service.home.iterdir() if path.is_file()]
    assert [path.name for path in files if service.key.encode() in path.read_bytes()] == [
        "admin-key"
    ]


def test_local_admin_key_is_not_sent_to_other_servers(service, origin):
    assert service.run_cli("jobs", url=origin.url).returncode == 1
    assert "Authorization" not in origin.requests[0].headers


@pytest.mark.heavy
def test_changing_api_key_setting_revokes_previous_key(create_service, tiny_model):
    service = create_service(model=tiny_model, api_key="first-secret").start(warm=False)
    job = service.client.submit(["x"])
    service.settings["api_key"] = "second-secret"
    service.start(warm=False)

    assert service.client.job(job.id).id == job.id
    with (
        Client(service.url, "first-secret") as old_client,
        pytest.raises(ApiError, match="revoked"),
    ):
        old_client.job(job.id)
    service.settings["api_key"] = "first-secret"
    assert service.start(warm=False).client.job(job.id).id == job.id
    assert "-secret" not in service.read_log()
    assert not (service.home / "admin-key").exists()
