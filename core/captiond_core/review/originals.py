"""The queue of reviewed images whose originals must be archived for the training set."""

import secrets
from dataclasses import dataclass
from datetime import timedelta

import sqlalchemy as sa

from captiond_core import broker, storage_gc
from captiond_core.backends import ORIGINALS_PREFIX
from captiond_core.db.claims import has_due_rows, lock_due_rows
from captiond_core.db.connection import Transaction
from captiond_core.db.tables import (
    captions,
    files,
    images,
    items,
    jobs,
    originals,
    results,
    sources,
)
from captiond_core.errors import MAX_FETCH_ATTEMPTS, CaptiondError
from captiond_core.retry_policy import RetryPolicy

_MAX_ATTEMPTS = 5
_MAX_LOCATIONS = 5
_CLAIM_DURATION = timedelta(minutes=10)
_RETRY_POLICY = RetryPolicy(initial_delay_s=60, multiplier=4)


@dataclass(frozen=True)
class ImageLocation:
    source: str
    upload_key: str | None = None
    roots: list[str] | None = None  # the allowed roots for a file; None for a URL


@dataclass(frozen=True)
class PendingOriginal:
    image_id: int
    sha256: str
    attempt_count: int
    locations: list[ImageLocation]

    def generate_object_key(self) -> str:
        return f"{ORIGINALS_PREFIX}/{self.image_id}-{secrets.token_hex(6)}"


def has_due_originals(tx: Transaction) -> bool:
    return has_due_rows(tx, originals.c.due_at)


def claim_pending_original(tx: Transaction) -> PendingOriginal | None:
    due_rows = lock_due_rows(tx, sa.select(originals), originals.c.due_at, limit=1)
    if not due_rows:
        return None
    [row] = due_rows
    update_statement = sa.update(originals).filter_by(image_id=row.image_id)
    tx.execute(update_statement.values(due_at=tx.now + _CLAIM_DURATION, attempts=row.attempts + 1))
    tx.pending_notifications.add(broker.ARCHIVE_ORIGINAL)
    sha256 = tx.fetch_scalar(sa.select(images.c.sha256).filter_by(id=row.image_id))
    return PendingOriginal(
        row.image_id, sha256, row.attempts + 1, _list_locations(tx, row.image_id)
    )


def record_archived_original(
    tx: Transaction, original: PendingOriginal, object_key: str, *, suffix: str
) -> None:
    update_statement = sa.update(originals).filter_by(image_id=original.image_id, object_key=None)
    if not tx.execute(
        update_statement.values(object_key=object_key, suffix=suffix, due_at=None)
    ).rowcount:
        storage_gc.schedule_deletion(tx, [object_key])


def record_archive_failure(
    tx: Transaction, original: PendingOriginal, error: CaptiondError
) -> None:
    is_retryable = error.code in MAX_FETCH_ATTEMPTS and original.attempt_count < _MAX_ATTEMPTS
    due_at = tx.now + _RETRY_POLICY.get_delay(original.attempt_count - 1) if is_retryable else None
    update_statement = sa.update(originals).filter_by(image_id=original.image_id, object_key=None)
    tx.execute(update_statement.values(due_at=due_at, last_error=error.message))


def _list_locations(tx: Transaction, image_id: int) -> list[ImageLocation]:
    """Return the locations to try. Uploads come first, because they cannot have changed."""
    upload_key = sa.case((items.c.host.is_(None), items.c.object_key))
    rows = tx.fetch_all(
        sa.select(
            sa.func.coalesce(files.c.source, items.c.source).label("source"),
            upload_key.label("upload_key"),
            sources.c.hostname,
            jobs.c.spec,
        )
        .select_from(
            captions.join(results)
            .outerjoin(items, items.c.id == results.c.item_id)
            .outerjoin(jobs, jobs.c.id == items.c.job_id)
            .outerjoin(files, files.c.id == results.c.file_id)
            .outerjoin(sources, sources.c.id == files.c.source_id)
        )
        .where(captions.c.image_id == image_id)
        .order_by(upload_key.is_(None), results.c.hidden, results.c.id.desc())
        .limit(_MAX_LOCATIONS)
    )
    locations = []
    for row in rows:
        if row.upload_key or not row.source.startswith(("/", "s3://")):
            locations.append(ImageLocation(row.source, row.upload_key))
        elif not row.hostname:  # a path on a client's host cannot be read here
            locations.append(ImageLocation(row.source, roots=row.spec["roots"] if row.spec else []))
    return locations
