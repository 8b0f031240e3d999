"""A shared memory limit for all in-flight request bodies. Use on the event loop only."""

from collections import Counter

from fastapi import Request
from starlette.types import Scope

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.settings import Settings

SMALL_BODY_BYTES = 2**20
_HEADROOM_BYTES = 16 * 2**20
_RETRY_AFTER_S = 5


class BodyBudget:
    """Counts bytes as they arrive, so a `Content-Length` header alone reserves nothing."""

    def __init__(self, settings: Settings) -> None:
        self._key_limit_bytes = settings.max_json_bytes + _HEADROOM_BYTES
        self._total_limit_bytes = 2 * self._key_limit_bytes
        self._bytes_by_key: Counter[str] = Counter()

    def reserve_bytes(self, request: Request, body_bytes: int) -> None:
        """Record that `request` now holds `body_bytes`, or raise if that exceeds a limit."""
        if body_bytes > self._key_limit_bytes:
            raise CaptiondError(
                ErrorCode.REQUEST_TOO_LARGE,
                f"The form fields exceed {self._key_limit_bytes:,} bytes "
                "(CAPTIOND_MAX_JSON_BYTES).",
                field="body",
            )
        state = request.scope["state"]
        key_id = state["key_id"]
        added_bytes = body_bytes - state.get("body_bytes", 0)
        key_bytes = self._bytes_by_key[key_id] + added_bytes
        # The headroom and each key's first MiB are reserved for small bodies, so that stalled
        # large bodies cannot block them.
        headroom_bytes = _HEADROOM_BYTES if body_bytes <= SMALL_BODY_BYTES else 0
        is_over_limit = (
            key_bytes > self._key_limit_bytes + headroom_bytes
            or self._bytes_by_key.total() + added_bytes > self._total_limit_bytes + headroom_bytes
        )
        if is_over_limit and added_bytes > 0 and key_bytes > SMALL_BODY_BYTES:
            raise CaptiondError(
                ErrorCode.RATE_LIMITED,
                "In-flight request bodies have reached the memory limit. "
                "Send fewer large requests concurrently.",
                field="body",
                retry_after_s=_RETRY_AFTER_S,
            )
        self._bytes_by_key[key_id] = key_bytes
        state["body_bytes"] = body_bytes

    def release_bytes(self, scope: Scope) -> None:
        state = scope["state"]
        if body_bytes := state.pop("body_bytes", 0):
            self._bytes_by_key -= Counter({state["key_id"]: body_bytes})
