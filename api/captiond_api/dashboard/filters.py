"""Jinja filters that format numbers, names and error codes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from captiond_core.errors import ErrorCode
from captiond_core.formatting import format_duration

_ERROR_LABELS = {
    ErrorCode.EMPTY_FILE: "The file was empty",
    ErrorCode.FILE_TOO_LARGE: "The file was too large",
    ErrorCode.TOO_MANY_PIXELS: "The image had too many pixels",
    ErrorCode.UNSUPPORTED_FORMAT: "The image format was not supported",
    ErrorCode.UNDECODABLE_IMAGE: "The image was corrupt",
    ErrorCode.UNREADABLE_FILE: "The file could not be read",
    ErrorCode.WORKER_CRASHED: "The image crashed a worker",
    ErrorCode.INVALID_URL: "The URL was not valid",
    ErrorCode.ADDRESS_NOT_ALLOWED: "The address was not public",
    ErrorCode.HOST_NOT_FOUND: "The host was not found",
    ErrorCode.TLS_ERROR: "The secure connection failed",
    ErrorCode.TOO_MANY_REDIRECTS: "There were too many redirects",
    ErrorCode.HTTP_ERROR: "The host returned an HTTP error",
    ErrorCode.HOST_BUSY: "The host was busy",
    ErrorCode.HOST_ERROR: "The host returned a server error",
    ErrorCode.CONNECTION_FAILED: "The connection failed",
    ErrorCode.TIMED_OUT: "The download timed out",
    ErrorCode.FORBIDDEN: "The path was outside the allowed directories",
}


def get_basename(source: str) -> str:
    """Return the last path segment of `source`. Drop a URL's query, which may hold a signature."""
    path = source.partition("?")[0] if "://" in source else source
    return path.rstrip("/").rpartition("/")[2] or source


def round_axis_max(value: float) -> int:
    """Round `value` up to 2, 4, 10, 20, 40…, so that the axis midpoint is an integer."""
    magnitude = 10 ** math.floor(math.log10(max(value, 1)))
    return int(
        next(multiplier * magnitude for multiplier in (2, 4, 10) if multiplier * magnitude >= value)
    )


FILTERS: dict[str, Callable[..., Any]] = {
    "basename": get_basename,
    "format_count": "{:,}".format,
    "format_duration": partial(format_duration, compact=True),
    "format_error_code": lambda code: _ERROR_LABELS.get(code, code),
    "format_percent": "{:.0%}".format,
    "log10": lambda value: math.log10(max(value, 1)),
    "round_axis_max": round_axis_max,
}
