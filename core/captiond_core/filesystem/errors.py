"""Errors for files, directories and S3 objects."""

from collections.abc import Iterator
from contextlib import contextmanager

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.urls import mask_url_password


class LocationError(CaptiondError):
    """An error whose message is `location` followed by `detail`, such as "cannot be listed."."""

    def __init__(self, code: ErrorCode, location: str, detail: str) -> None:
        super().__init__(code, f"{location} {detail}")
        self.location = location
        self.detail = mask_url_password(detail)


def build_read_error(file_type: str, error: OSError) -> CaptiondError:
    return CaptiondError(
        ErrorCode.UNREADABLE_FILE, f"The {file_type} cannot be read: {error.strerror}."
    )


@contextmanager
def translate_write_errors(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LocationError(
            ErrorCode.UNWRITABLE_OUTPUT, location, f"cannot be written: {error.strerror}."
        ) from error
