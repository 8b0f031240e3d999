"""Sentry reports: the message, the traceback and ids, but no request, local variable or URL."""

import logging
import sys

import sentry_sdk
from sentry_sdk.integrations.atexit import AtexitIntegration
from sentry_sdk.integrations.excepthook import ExcepthookIntegration
from sentry_sdk.utils import BadDsn

from captiond_core import __version__
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.urls import mask_nested_url_passwords

_TAGS = ("request_id", "job_id", "job_ids")


class SentryHandler(logging.Handler):
    def __init__(self, dsn: str) -> None:
        super().__init__(logging.ERROR)
        try:
            sentry_sdk.init(
                dsn,
                release=f"captiond@{__version__}",
                # Other integrations record requests, queries and arguments, and add headers.
                default_integrations=False,
                auto_enabling_integrations=False,
                integrations=[ExcepthookIntegration(), AtexitIntegration(lambda *_: None)],
                data_collection={"stack_frame_variables": False, "user_info": False},
                before_send=lambda event, _hint: mask_nested_url_passwords(event),
                auto_session_tracking=False,
                send_client_reports=False,
                # The SDK would otherwise use brotli, which aiohttp needs for downloads.
                _experiments={"transport_compression_algo": "gzip"},  # type: ignore[typeddict-item]
            )
        except (BadDsn, ValueError):
            raise CaptiondError(
                ErrorCode.BAD_CONFIGURATION, "CAPTIOND_SENTRY_DSN must be https://KEY@HOST/PROJECT."
            ) from None

    def emit(self, record: logging.LogRecord) -> None:
        fields = record.msg if isinstance(record.msg, dict) else {"event": record.getMessage()}
        error = record.exc_info[1] if record.exc_info else sys.exception()
        with sentry_sdk.new_scope() as scope:
            scope.set_tags({name: str(fields[name]) for name in _TAGS if name in fields})
            if error is None:
                scope.capture_message(fields["event"], "error")
            else:
                scope.set_extra("message", fields["event"])
                scope.capture_exception(error)
