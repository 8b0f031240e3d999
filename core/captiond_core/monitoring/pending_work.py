"""Queries by which commands decide whether a worker or a model is still needed."""

from collections.abc import Iterator

import sqlalchemy as sa

from captiond_core.db.connection import Transaction
from captiond_core.db.tables import captions, jobs, schedules, webhook_deliveries

_IS_UNFINISHED = jobs.c.finished_at.is_(None)
_IS_IN_FLIGHT = webhook_deliveries.c.attempt_id.is_not(None)


def is_idle(tx: Transaction) -> bool:
    """Return whether every job has finished and no webhook attempt is in flight."""
    return not (
        _has_row(tx, jobs, _IS_UNFINISHED) or _has_row(tx, webhook_deliveries, _IS_IN_FLIGHT)
    )


def has_active_deliveries(tx: Transaction) -> bool:
    """Return whether a pending webhook delivery is due or in flight."""
    due_at = webhook_deliveries.c.due_at
    return _has_row(tx, webhook_deliveries, due_at.is_not(None), (due_at <= tx.now) | _IS_IN_FLIGHT)


def has_captions(tx: Transaction) -> bool:
    return _has_row(tx, captions)


def iter_model_references(tx: Transaction) -> Iterator[tuple[str | None, str]]:
    """Yield `(model, id)` for each schedule and unfinished job.

    This runs without a migration, so it must read only columns that every schema version has.
    """
    for schedule_id, request in tx.fetch_all(sa.select(schedules.c.id, schedules.c.request)):
        yield request.get("options", {}).get("model"), schedule_id
    for job_id, models in tx.fetch_all(sa.select(jobs.c.id, jobs.c.models).where(_IS_UNFINISHED)):
        for model in models:
            yield model, job_id


def _has_row(tx: Transaction, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> bool:
    return tx.fetch_one(sa.select(table.c.id).where(*conditions).limit(1)) is not None
