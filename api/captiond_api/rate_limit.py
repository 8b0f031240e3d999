"""The per-key request rate limit, shared between API processes if the broker is Redis."""

import time
from contextlib import suppress

from limits import RateLimitItemPerMinute
from limits.errors import StorageError
from limits.storage import MemoryStorage, RedisStorage
from limits.strategies import FixedWindowRateLimiter

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.settings import Settings

_REDIS_TIMEOUT_S = 0.5
_REDIS_RETRY_DELAY_S = 5


class RateLimiter:
    def __init__(self, settings: Settings) -> None:
        self._limit = RateLimitItemPerMinute(settings.max_requests_per_minute)
        self._memory_limiter = FixedWindowRateLimiter(MemoryStorage())
        self._redis_limiter = None
        self._redis_retry_at = 0.0
        if settings.broker_url:
            # Slow to import, and only needed with Redis.
            from captiond_core.broker.redis_transport import KEY_PREFIX, create_connection_pool

            pool = create_connection_pool(settings.broker_url, timeout_s=_REDIS_TIMEOUT_S)
            redis_storage = RedisStorage(
                settings.broker_url,
                connection_pool=pool,
                key_prefix=f"{KEY_PREFIX}rate",
                wrap_exceptions=True,
            )
            self._redis_limiter = FixedWindowRateLimiter(redis_storage)

    def enforce_limit(self, key_id: str) -> None:
        """Count a request, and raise if it exceeds the limit. Count in memory if Redis is down."""
        if self._redis_limiter and time.monotonic() >= self._redis_retry_at:
            with suppress(StorageError):
                return self._count_request(self._redis_limiter, key_id)
            self._redis_retry_at = time.monotonic() + _REDIS_RETRY_DELAY_S
        return self._count_request(self._memory_limiter, key_id)

    def _count_request(self, limiter: FixedWindowRateLimiter, key_id: str) -> None:
        if not limiter.hit(self._limit, key_id):
            reset_at = limiter.get_window_stats(self._limit, key_id).reset_time
            raise CaptiondError(
                ErrorCode.RATE_LIMITED,
                f"Rate limit exceeded: {self._limit.amount:,} requests per minute per key "
                "(CAPTIOND_MAX_REQUESTS_PER_MINUTE). To poll less often, send `Prefer: wait=30`.",
                retry_after_s=min(max(1, reset_at - time.time() + 1), 60),
            )
