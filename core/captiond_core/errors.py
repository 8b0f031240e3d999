"""The error codes of requests and items, and the exception that carries one."""

from enum import StrEnum

from captiond_core.urls import mask_url_password


class ErrorCode(StrEnum):
    """An error's stable name, with the HTTP status of a request that fails with it."""

    http_status: int

    def __new__(cls, name: str, http_status: int = 422) -> "ErrorCode":
        code = str.__new__(cls, name)
        code._value_ = name
        code.http_status = http_status
        return code

    # Requests
    MALFORMED_REQUEST = "malformed_request", 400
    UNAUTHORIZED = "unauthorized", 401
    FORBIDDEN = "forbidden", 403
    NOT_FOUND = "not_found", 404
    METHOD_NOT_ALLOWED = "method_not_allowed", 405
    IDEMPOTENCY_CONFLICT = "idempotency_conflict", 409
    NOT_CAPTIONED = "not_captioned", 409
    CAPTION_CONFLICT = "caption_conflict", 409
    HAS_CORRECTIONS = "has_corrections", 409
    SOURCE_BUSY = "source_busy", 409
    REQUEST_TOO_LARGE = "request_too_large", 413
    UNSUPPORTED_MEDIA_TYPE = "unsupported_media_type", 415
    INVALID_REQUEST = "invalid_request", 422
    UNSUPPORTED_OPTION = "unsupported_option", 422
    RATE_LIMITED = "rate_limited", 429
    QUOTA_EXCEEDED = "quota_exceeded", 429
    INTERNAL_ERROR = "internal_error", 500
    MODEL_UNAVAILABLE = "model_unavailable", 503
    SERVICE_UNAVAILABLE = "service_unavailable", 503

    # Images
    EMPTY_FILE = "empty_file", 400
    FILE_TOO_LARGE = "file_too_large", 413
    TOO_MANY_PIXELS = "too_many_pixels", 413
    UNSUPPORTED_FORMAT = "unsupported_format", 415
    UNDECODABLE_IMAGE = "undecodable_image"
    UNREADABLE_FILE = "unreadable_file"
    WORKER_CRASHED = "worker_crashed"
    OUT_OF_MEMORY = "out_of_memory"

    # URLs
    INVALID_URL = "invalid_url"
    ADDRESS_NOT_ALLOWED = "address_not_allowed"
    HOST_NOT_FOUND = "host_not_found"
    TLS_ERROR = "tls_error"
    TOO_MANY_REDIRECTS = "too_many_redirects"
    HTTP_ERROR = "http_error"
    HOST_BUSY = "host_busy"
    HOST_ERROR = "host_error"
    CONNECTION_FAILED = "connection_failed"
    TIMED_OUT = "timed_out"

    # Bulk jobs
    SOURCE_UNAVAILABLE = "source_unavailable"
    SOURCE_EMPTY = "source_empty"
    INVALID_LIST = "invalid_list"
    UNWRITABLE_OUTPUT = "unwritable_output"

    # The command line
    BAD_CONFIGURATION = "bad_configuration", 500
    INVALID_DATASET = "invalid_dataset"


# The maximum number of attempts for a URL, by error code. Other codes are not retried.
MAX_FETCH_ATTEMPTS = {
    ErrorCode.HOST_BUSY: 8,
    ErrorCode.HOST_ERROR: 4,
    ErrorCode.CONNECTION_FAILED: 4,
    ErrorCode.TIMED_OUT: 2,
}


class CaptiondError(Exception):
    """An error that the user can act on.

    `field` names the invalid request field. `message` is `reason` prefixed with that name.
    """

    def __init__(
        self,
        code: ErrorCode,
        reason: str,
        *,
        field: str | None = None,
        retry_after_s: float | None = None,
    ) -> None:
        self.code = code
        self.field = field and mask_url_password(field)  # an unknown field's name is user input
        self.reason = mask_url_password(reason)
        self.message = self.reason if field is None else f"{self.field}: {self.reason}"
        self.retry_after_s = retry_after_s
        super().__init__(self.message)
