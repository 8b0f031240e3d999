"""Brute-force protection for API keys, per client address and globally."""

import threading
import time
from collections import Counter

from starlette.types import Scope

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.settings import Settings

MIN_KEY_CHARS = 16  # on an address other than loopback
_UNGUESSABLE_KEY_CHARS = 32
_WINDOW_S = 60
# Limits per window. A guess is a distinct invalid key. The failure limit is higher, because a
# misconfigured client repeats one key, which does not advance a brute-force search.
MAX_GUESSES_PER_ADDRESS = 20
MAX_FAILURES_PER_ADDRESS = 200
MAX_GUESSES = 100


def is_guessable(key: str) -> bool:
    return len(key) < _UNGUESSABLE_KEY_CHARS


def check_key_lengths(settings: Settings) -> None:
    """Raise if a configured key is too short for an address other than loopback."""
    keys = {"CAPTIOND_API_KEY": settings.api_key, "CAPTIOND_METRICS_TOKEN": settings.metrics_token}
    for variable_name, key in keys.items():
        if key is not None and len(key) < MIN_KEY_CHARS:
            raise CaptiondError(
                ErrorCode.BAD_CONFIGURATION,
                f"{variable_name} must have at least {MIN_KEY_CHARS} characters to listen on "
                f"{settings.host}. Generate one with `openssl rand -hex 24`.",
            )


class _FailureWindow:
    """Authentication failures in one fixed window. `MAX_GUESSES` also bounds memory use."""

    def __init__(self) -> None:
        self.ends_at = time.monotonic() + _WINDOW_S
        self._guess_count = 0
        self._failures_by_address: dict[str, Counter[int]] = {}

    def is_blocked(self, address: str) -> bool:
        failure_counts = self._failures_by_address.get(address) or Counter()
        return (
            self._guess_count >= MAX_GUESSES
            or len(failure_counts) >= MAX_GUESSES_PER_ADDRESS
            or failure_counts.total() >= MAX_FAILURES_PER_ADDRESS
        )

    def add_failure(self, address: str, key: str) -> None:
        failure_counts = self._failures_by_address.setdefault(address, Counter())
        if hash(key) not in failure_counts:
            self._guess_count += 1
        failure_counts[hash(key)] += 1


class AuthFailureLimiter:
    """Once a failure limit is reached, even a valid guessable key gets 429: 200 would confirm it.

    A valid key that is too long to guess is never rejected, so an attacker cannot lock it out.
    """

    def __init__(self, *, is_loopback: bool) -> None:
        self._min_key_chars = 0 if is_loopback else MIN_KEY_CHARS
        self._lock = threading.Lock()
        # Keyed by `is_guessable`, so that a revoked generated key does not block short keys.
        self._windows: dict[bool, _FailureWindow] = {}

    def check_attempt(self, scope: Scope, key: str, *, is_valid: bool) -> None:
        """Count an attempt with `key`. Raise if it must be rejected regardless of `is_valid`."""
        if is_valid and not is_guessable(key):
            return
        # A key under `MIN_KEY_CHARS` may have been stored while the API listened on loopback.
        is_too_short = len(key) < self._min_key_chars
        address = scope["client"][0] if scope.get("client") else ""
        with self._lock:
            window = self._windows.get(is_guessable(key))
            if window is None or window.ends_at <= time.monotonic():
                window = self._windows[is_guessable(key)] = _FailureWindow()
            if window.is_blocked(address):
                raise CaptiondError(
                    ErrorCode.RATE_LIMITED,
                    "Too many requests had an unknown or revoked API key. Check the key, "
                    "and try again in a minute.",
                    retry_after_s=max(1, window.ends_at - time.monotonic()),
                )
            if is_too_short or not is_valid:
                window.add_failure(address, key)
        if is_too_short:
            raise CaptiondError(
                ErrorCode.UNAUTHORIZED, f"An API key must have at least {MIN_KEY_CHARS} characters."
            )
