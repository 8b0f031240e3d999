"""Dashboard sessions, CSRF protection, and isolation between owners on dashboard pages."""

import re

import httpx
import pytest

from tests.support.sample_images import make_noise_image

PAGE_PATHS = ["/", "/results", "/review", "/jobs", "/webhooks", "/schedules", "/keys", "/try"]


@pytest.fixture
def session_client(service):
    with httpx.Client(base_url=service.url, trust_env=False) as client:
        yield client


def create_key(service, owner):
    return service.http.post("/v1/keys", json={"owner": owner}).json()


def get_csrf_headers(session_client):
    return {
        "X-CSRF-Token": re.search(r'csrf-token" content="(\w+)', session_client.get("/try").text)[1]
    }


def test_session_requires_csrf_token_and_ends_when_key_is_revoked(service, session_client):
    key = create_key(service, "session-owner")
    assert {session_client.get(path).headers["location"][:8] for path in PAGE_PATHS} == {"/sign-in"}
    assert session_client.post("/sign-in", data={"key": "invalid"}).status_code == 401
    cookie = session_client.post("/sign-in", data={"key": key["key"]}).headers["set-cookie"]
    assert all(attribute in cookie for attribute in ("HttpOnly", "SameSite=lax"))
    assert key["key"] not in cookie

    job_request = {"images": ["no URL"]}
    for headers, expected_status in (
        ({}, 403),
        ({"X-CSRF-Token": "0" * 32}, 403),
        (get_csrf_headers(session_client), 202),
    ):
        assert (
            session_client.post("/v1/jobs", json=job_request, headers=headers).status_code
            == expected_status
        )
    response = session_client.post(
        "/v1/keys", json={"owner": "a"}, headers=get_csrf_headers(session_client)
    )
    assert response.status_code == 403
    assert "script-src 'self';" in session_client.get("/").headers["content-security-policy"]
    service.http.delete(f"/v1/keys/{key['id']}")
    assert session_client.get("/").status_code == 303
    assert session_client.get("/v1/jobs").status_code == 401


def test_session_cookie_is_invalid_after_sign_out(service, session_client):
    session_client.post("/sign-in", data={"key": service.key})
    cookie_headers = {"Cookie": f"captiond_session={session_client.cookies['captiond_session']}"}
    response = session_client.post("/sign-out", headers=get_csrf_headers(session_client))
    assert response.status_code == 204
    assert session_client.get("/v1/jobs", headers=cookie_headers).status_code == 401


def test_sign_in_rejects_cross_origin_requests_and_external_redirects(service, session_client):
    def sign_in(next_url="/", **headers):
        form_data = {"key": service.key}
        return session_client.post(
            "/sign-in", params={"next": next_url}, data=form_data, headers=headers
        )

    assert sign_in(origin="http://other.example").status_code == 403
    assert sign_in(**{"sec-fetch-site": "same-site"}).status_code == 403
    assert sign_in("/results?q=a").headers["location"] == "/results?q=a"
    external_urls = (
        "//other.example",
        "/\\other.example",
        "https://other.example",
        "/\t/other.example",
    )
    assert {sign_in(next_url).headers["location"] for next_url in external_urls} == {"/"}


def test_pages_show_no_resources_of_other_owners(service, session_client, origin):
    with service.create_client("resource-owner") as owner_client:
        url = origin.add_route(make_noise_image("secret"), path="/secret-name.png")
        job = owner_client.wait(owner_client.submit([url], webhook_url=origin.add_route(200)).id)
    private_paths = [
        f"/jobs/{job.id}",
        f"/review?item={job.id}.0",
        f"/v1/items/{job.id}.0/thumbnail",
    ]
    session_client.post("/sign-in", data={"key": create_key(service, "other-owner")["key"]})

    html = "".join(
        session_client.get(page_path).raise_for_status().text for page_path in PAGE_PATHS
    )
    assert not [
        private_value for private_value in (job.id, "secret", origin.url) if private_value in html
    ]
    assert [session_client.get(page_path).status_code for page_path in private_paths] == [404] * 3
    assert [service.http.get(page_path).status_code for page_path in private_paths] == [200] * 3


@pytest.mark.parametrize(
    "page",
    ["/results?since=soon", "/results?cursor=-1", "/review?after=x", "/jobs?status=x", "/?hours=0"],
)
def test_invalid_query_renders_error_page(service, page):
    response = service.http.get(page)
    assert response.status_code == 422
    assert "This page cannot be shown" in response.text
