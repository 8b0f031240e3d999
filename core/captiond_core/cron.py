"""Cron expressions and daily time windows, evaluated in a named time zone."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
}
_TIME_PATTERN = r"\s*([01]?[0-9]|2[0-3]|24(?![:.](?!00)))(?:[:.]([0-5][0-9]))?\s*"
_MINUTE = timedelta(minutes=1)
# Backward clock steps up to this size are ignored: due work is delayed instead of repeated.
MAX_IGNORED_CLOCK_STEP = timedelta(minutes=5)


def parse_timezone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not an IANA time zone name, such as Europe/Berlin") from None


def validate_cron(expression: str) -> None:
    get_next_occurrence(expression, "UTC", after=datetime.now(UTC))


def get_next_occurrence(expression: str, timezone: str, *, after: datetime) -> datetime:
    """Return the first UTC time later than `after` that matches `expression`.

    As in Debian's cron, a fixed time that a DST transition skips or repeats occurs exactly once.
    """
    expression = _CRON_ALIASES.get(expression.strip().lower(), expression)
    if len(expression.split()) != 5:
        raise ValueError("A cron expression must have five fields, such as `0 2 * * *` for 02:00")
    try:
        local_times = CronSim(expression, after.astimezone(parse_timezone(timezone)))
        occurrences = (local_time.astimezone(UTC) for local_time in local_times)
        # In a repeated hour, CronSim can yield times before `after`.
        return next(occurrence for occurrence in occurrences if occurrence > after)
    except CronSimError as error:
        raise ValueError(f"Invalid cron expression {expression!r}: {error}") from None
    except StopIteration:
        raise ValueError(
            f"The cron expression {expression!r} has no occurrence after {after.isoformat()}"
        ) from None


@dataclass(frozen=True)
class TimeWindow:
    start: time
    end: time
    timezone: ZoneInfo

    @classmethod
    def parse(cls, text: str, timezone: str = "UTC") -> "TimeWindow":
        if match := re.fullmatch(f"{_TIME_PATTERN}[-\u2013]{_TIME_PATTERN}", text):
            start_hour, start_minute, end_hour, end_minute = map(int, match.groups("0"))
            start_time = time(start_hour % 24, start_minute)
            end_time = time(end_hour % 24, end_minute)
            if start_time != end_time:
                return cls(start_time, end_time, parse_timezone(timezone))
        raise ValueError("A window must be two different times of day, such as 01:00-06:00")

    def is_open(self, timestamp: datetime) -> bool:
        local_time = timestamp.astimezone(self.timezone).time()
        if self.start < self.end:
            return self.start <= local_time < self.end
        return local_time >= self.start or local_time < self.end

    def get_next_transition(self, start_time: datetime) -> datetime:
        """Return when the window next opens or closes. Stepping by minutes handles DST changes."""
        is_initially_open = self.is_open(start_time)
        timestamp = start_time.astimezone(UTC).replace(second=0, microsecond=0) + _MINUTE
        while self.is_open(timestamp) == is_initially_open:
            timestamp += _MINUTE
        return timestamp
