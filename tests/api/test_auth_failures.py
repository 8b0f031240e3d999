"""Minimum key length on non-loopback addresses, and brute-force limits on every key check."""

import httpx
import pytest

from captiond_api import auth_failures
from captiond_api.auth_failures import (
    MAX_FAILURES_PER_ADDRESS,
    MAX_GUESSES,
    MAX_GUESSES_PER_ADDRESS,
    AuthFailureLimiter,
)
from captiond_core.accounts.keys import generate_key
from captiond_core.errors import CaptiondError
from tests.support.service import run_command

SHORT_KEY = "sixteen-char-key"


def get_status(limiter, key, *, is_valid=False, address="a"):
    try:
        limiter.check_attempt({"client": (address, 1)}, key, is_valid=is_valid)
    except CaptiondError as error:
        return error.code.http_status
    return 200 if is_valid else 401


@pytest.fixture
def limiter():
    return AuthFailureLimiter(is_loopback=True)


def test_guessing_blocks_one_address_until_window_ends(limiter, monkeypatch):
    statuses = [get_status(limiter, f"guess-{index}") for index in range(30)]
    assert statuses == [401] * MAX_GUESSES_PER_ADDRESS + [429] * (30 - MAX_GUESSES_PER_ADDRESS)
    assert get_status(limiter, SHORT_KEY, is_valid=True) == 429
    assert get_status(limiter, SHORT_KEY, is_valid=True, address="b") == 200

    window_end_time = auth_failures.time.monotonic() + 60
    monkeypatch.setattr(auth_failures.time, "monotonic", lambda: window_end_time)
    assert get_status(limiter, SHORT_KEY, is_valid=True) == 200


def test_changing_address_does_not_bypass_global_limit(limiter):
    statuses = [get_status(limiter, f"guess-{index}", address=str(index)) for index in range(1000)]
    assert statuses.count(401) == MAX_GUESSES
    assert get_status(limiter, SHORT_KEY, is_valid=True, address="b") == 429
    assert get_status(limiter, generate_key(), is_valid=True, address="0") == 200


def test_repeated_revoked_key_is_limited_without_blocking_valid_keys(limiter):
    revoked_key = generate_key()
    statuses = [get_status(limiter, revoked_key) for _ in range(MAX_FAILURES_PER_ADDRESS + 1)]
    assert statuses == [401] * MAX_FAILURES_PER_ADDRESS + [429]
    assert get_status(limiter, SHORT_KEY, is_valid=True) == 200
    assert get_status(limiter, generate_key(), is_valid=True) == 200


def test_stored_short_key_is_rejected_on_non_loopback_address():
    limiter = AuthFailureLimiter(is_loopback=False)
    assert get_status(limiter, SHORT_KEY[:-1], is_valid=True) == 401
    assert get_status(limiter, SHORT_KEY, is_valid=True) == 200


@pytest.mark.parametrize(("command", "setting"), [("serve", "api_key"), ("api", "metrics_token")])
def test_short_key_fails_startup_on_non_loopback_address(tmp_path, command, setting):
    result = run_command(
        command, "--host", "0.0.0.0", "--port", 0, home=tmp_path, **{setting: "hunter2"}
    )
    assert result.returncode == 1
    assert f"CAPTIOND_{setting.upper()} must have at least 16 characters" in result.stderr
    assert "hunter2" not in result.stderr


def test_every_authenticating_route_counts_and_limits_failures(create_service):
    api = create_service(subcommand="api", api_key=SHORT_KEY, metrics_token="token").start(
        warm=False
    )
    generated_key = api.http.post("/v1/keys", json={"owner": "a", "admin": True}).json()["key"]
    job = api.client.submit(["x"])

    def send_key(path, key, address):
        headers = {"X-Forwarded-For": address}  # simulates a reverse proxy on loopback
        if path == "/sign-in":
            return client.post(path, data={"key": key}, headers=headers)
        return client.get(path, headers=headers | {"Authorization": f"Bearer {key}"})

    paths = ["/v1/jobs", f"/v1/jobs/{job.id}", "/metrics", "/sign-in"]
    with httpx.Client(base_url=api.url, trust_env=False) as client:
        for index, path in enumerate(paths):
            address = f"client-{index}"
            valid_key = "token" if path == "/metrics" else SHORT_KEY
            assert not send_key(path, valid_key, address).is_error
            for guess_index in range(MAX_GUESSES_PER_ADDRESS):
                assert send_key(path, f"guess-{guess_index}", address).status_code == 401
            for key in ("another-guess", valid_key):
                response = send_key(path, key, address)
                assert response.status_code == 429
                assert 1 <= int(response.headers["Retry-After"]) <= 60
            assert not send_key(path, generated_key, address).is_error
