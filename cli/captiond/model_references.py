"""Finds the models that unfinished jobs and schedules reference, which must not be removed."""

from collections.abc import Iterator
from contextlib import suppress

from captiond.client import ApiError, Client
from captiond.context import find_server_client, has_database
from captiond_core.backends import BACKEND_ERRORS, format_error
from captiond_core.db.connection import Database
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.monitoring.pending_work import iter_model_references
from captiond_core.settings import Settings
from captiond_migrations import get_schema_state


def find_model_references(settings: Settings) -> dict[str, str]:
    """Return, by model name, the id of one job or schedule that needs the model.

    The database covers all owners and needs no server. A running server is also queried, because
    CAPTIOND_DATABASE_URL may be set only in the server's environment.
    """
    references: dict[str | None, str] = {}
    can_query_database = has_database(settings)
    if can_query_database:
        references.update(_query_database(settings))
    with suppress(ApiError):
        if client := find_server_client(settings, retry_for_s=0):
            with client:
                references.update(_query_server(client, include_items=not can_query_database))
    return {model: reference_id for model, reference_id in references.items() if model}


def _query_database(settings: Settings) -> dict[str | None, str]:
    try:
        with Database(settings).begin_read() as tx:
            return {} if get_schema_state(tx) == "empty" else dict(iter_model_references(tx))
    except BACKEND_ERRORS as error:
        raise CaptiondError(
            ErrorCode.SERVICE_UNAVAILABLE,
            f"Cannot query the database for jobs that use the model: {format_error(error)}. "
            "See `captiond doctor`.",
        ) from error


def _query_server(client: Client, *, include_items: bool) -> Iterator[tuple[str | None, str]]:
    """`include_items` also finds per-image `options.model` values, but listing items is slow."""
    for schedule in client.schedules.list():
        yield schedule.options.model, schedule.id
    for status in ("queued", "running", "paused"):
        for job in client.jobs(status=status):
            yield job.options.model, job.id
            if include_items:
                for item in client.items(job.id, status="pending"):
                    yield item.model, job.id
