"""Backoff delays for work whose next attempt is scheduled in the database."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """Exponential backoff, or the explicit schedule `delays_s` if that is not empty."""

    initial_delay_s: int = 1
    multiplier: int = 2
    max_delay_s: float = math.inf
    delays_s: Sequence[float] = ()
    max_retry_after_s: float = 0  # the upper bound on a server's `Retry-After`
    jitter: float = 0  # each delay is multiplied by a random factor in [1, 1 + jitter]

    def get_delay(self, retry_index: int, *, retry_after_s: float | None = None) -> timedelta:
        """Return the delay before the retry with the zero-based index `retry_index`."""
        if self.delays_s:
            delay_s = self.delays_s[retry_index]
        else:
            delay_s = min(self.initial_delay_s * self.multiplier**retry_index, self.max_delay_s)
        delay_s = max(delay_s, min(retry_after_s or 0, self.max_retry_after_s))
        return timedelta(seconds=delay_s * random.uniform(1, 1 + self.jitter))
