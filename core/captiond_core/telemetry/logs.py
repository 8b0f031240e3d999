"""Structured logs on stderr: readable on a terminal, JSON lines anywhere else."""

import logging
import sys

import structlog
from structlog.typing import Processor

from captiond_core.settings import Settings
from captiond_core.urls import mask_nested_url_passwords


def configure_logging(settings: Settings) -> None:
    is_text_format = settings.log_format == "text" or (
        settings.log_format == "auto" and sys.stderr.isatty()
    )
    processors: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(
            fmt="%H:%M:%S" if is_text_format else "iso", utc=not is_text_format
        ),
        structlog.processors.format_exc_info,  # omits locals, which may contain keys and URLs
        lambda _logger, _level, event: mask_nested_url_passwords(event),
    ]
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
        )
        if is_text_format
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[*processors, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=lambda *_: logging.getLogger("captiond"),
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=processors)
    )
    handlers: list[logging.Handler] = [handler]
    if settings.sentry_dsn is not None:
        from captiond_core.telemetry.sentry import SentryHandler  # the SDK is slow to import

        handlers.append(SentryHandler(settings.sentry_dsn.get_secret_value()))
    # Library loggers ignore CAPTIOND_LOG_LEVEL, because they log full URLs below WARNING.
    logging.basicConfig(handlers=handlers, level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("captiond").setLevel(logging.DEBUG)
