"""Deferred deletion of objects. A key is queued by the transaction that frees it."""

from collections.abc import Iterable, Iterator, Sequence

import sqlalchemy as sa
import structlog
from more_itertools import chunked

from captiond_core.backends import Backends
from captiond_core.db import batch as db_batch
from captiond_core.db.connection import Transaction
from captiond_core.db.object_references import find_unreferenced_keys
from captiond_core.db.tables import pending_deletions
from captiond_core.storage import StorageError

log = structlog.get_logger()

BATCH_SIZE = 1000


def schedule_deletion(tx: Transaction, keys: Iterable[str]) -> None:
    """Queue `keys` for deletion. Cleanup skips a key that a row still references."""
    db_batch.insert_rows(
        tx, pending_deletions, [{"key": key} for key in set(keys)], common_values={}
    )


def delete_unreferenced_objects(backends: Backends, keys: Sequence[str]) -> None:
    """Delete objects that no row has referenced. Queue them if storage is unavailable."""
    try:
        backends.storage.delete(keys)
    except StorageError:
        with backends.begin_write() as tx:
            schedule_deletion(tx, keys)


def has_pending_deletions(tx: Transaction) -> bool:
    return tx.fetch_one(sa.select(pending_deletions.c.id).limit(1)) is not None


def delete_pending_batch(backends: Backends) -> bool:
    """Delete one batch of queued objects. Return whether more may be queued."""
    with backends.begin_read() as tx:
        rows = tx.fetch_all(
            sa.select(pending_deletions).order_by(pending_deletions.c.id).limit(BATCH_SIZE)
        )
        keys = find_unreferenced_keys(tx, {row.key for row in rows})
    if rows:
        _try_delete_objects(backends, keys)
        with backends.begin_write() as tx:
            row_ids = [row.id for row in rows]
            tx.execute(sa.delete(pending_deletions).where(pending_deletions.c.id.in_(row_ids)))
    return len(rows) == BATCH_SIZE


def purge_deleted_versions(backends: Backends, directory: str) -> Iterator[None]:
    """Delete the versions that earlier deletions left in a bucket. Yields after each batch."""
    deleted_keys = backends.storage.list_deleted_keys(directory)
    for batch in chunked(deleted_keys, BATCH_SIZE):
        with backends.begin_read() as tx:
            # Retain the versions of referenced keys, so that they can be restored.
            keys = find_unreferenced_keys(tx, batch)
        backends.storage.purge_versions(keys)
        yield


def _try_delete_objects(backends: Backends, keys: Sequence[str]) -> None:
    """Delete `keys`. Raise `StorageError` only in an outage; other failures leave orphans."""
    for _ in range(2):  # an outage may end between the failed deletion and the probe
        try:
            backends.storage.delete(keys)
            return
        except StorageError as error:
            backends.probe_storage()
            log.warning("Some objects cannot be deleted", error=str(error))
