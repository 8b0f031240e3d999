"""The `results` table, with one row per finalized item or file, for search and review."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

import sqlalchemy as sa
from more_itertools import chunked

from captiond_core.db.batch import MAX_ROWS_PER_STATEMENT
from captiond_core.db.connection import Transaction
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import (
    IS_AT_POSITIONS,
    IS_REVIEWED,
    ItemState,
    captions,
    corrections,
    files,
    item_counts_by_minute,
    items,
    results,
)

DISPLAYED_TEXT = sa.func.coalesce(corrections.c.text, captions.c.text)
# The jobs whose deletion would delete a reviewed result. A file's result outlives its job.
REVIEWED_JOB_IDS = sa.select(results.c.job_id).where(IS_REVIEWED, results.c.file_id.is_(None))

_RESULT_VALUES = {
    "owner_id": sa.bindparam("owner", type_=results.c.owner_id.type),
    "settled_at": sa.bindparam("now", type_=results.c.settled_at.type),
    "item_id": items.c.id,
    **{name: items.c[name] for name in ("job_id", "model", "caption_id", "correction_id")},
    "confidence": captions.c.confidence,
    "text": DISPLAYED_TEXT,
    "reviewed": corrections.c.text.is_not(None),
}
_ITEMS_WITH_CAPTIONS = items.outerjoin(captions).outerjoin(
    corrections, corrections.c.id == items.c.correction_id
)
_INSERT_ITEM_RESULTS = sa.insert(results).from_select(
    list(_RESULT_VALUES),
    sa.select(*_RESULT_VALUES.values())
    .select_from(_ITEMS_WITH_CAPTIONS)
    .where(IS_AT_POSITIONS)
    .order_by(items.c.position),
)
_IS_ITEM_FILE = files.c.id == items.c.file_id
# If the file has a stored caption, that stays its result, and a failure belongs only to the item.
_IS_FILE_RESULT = items.c.caption_id.is_not(None) | files.c.caption_id.is_(None)
_INSERT_FILE_RESULTS = sa.insert(results).from_select(
    [*_RESULT_VALUES, "file_id"],
    sa.select(*_RESULT_VALUES.values(), sa.case((_IS_FILE_RESULT, files.c.id)))
    .select_from(_ITEMS_WITH_CAPTIONS.join(files, _IS_ITEM_FILE))
    .where(IS_AT_POSITIONS)
    .order_by(items.c.position),
)
_DELETE_FILE_RESULTS = sa.delete(results).where(
    results.c.file_id.in_(
        sa.select(files.c.id)
        .join_from(items, files, _IS_ITEM_FILE)
        .where(IS_AT_POSITIONS, _IS_FILE_RESULT)
    )
)


def build_failure_deletion(file_ids: Sequence[int] | sa.Select[int]) -> sa.Delete:
    """Build a DELETE for `results` rows with a null `file_id` and a failed item of `file_ids`."""
    attempt_items = items.alias("attempts")
    failed_item_ids = sa.select(attempt_items.c.id).where(
        attempt_items.c.file_id.in_(file_ids), attempt_items.c.caption_id.is_(None)
    )
    # COALESCE keeps the planner from preferring the index on file_id to the one on item_id.
    has_no_file = sa.func.coalesce(results.c.file_id, 0) == 0
    return sa.delete(results).where(results.c.item_id.in_(failed_item_ids), has_no_file)


_DELETE_FAILURES = build_failure_deletion(sa.select(items.c.file_id).where(IS_AT_POSITIONS))


def add_results(tx: Transaction, job: JobRecord, positions: Sequence[int]) -> None:
    """Index finalized items. A file is indexed with its latest caption and any later failure."""
    for chunk in chunked(positions, MAX_ROWS_PER_STATEMENT):
        parameters = {"job": job.id, "positions": chunk}
        if job.bulk:
            tx.connection.execute(_DELETE_FAILURES, parameters)
            tx.connection.execute(_DELETE_FILE_RESULTS, parameters)
        insert = _INSERT_FILE_RESULTS if job.bulk else _INSERT_ITEM_RESULTS
        tx.connection.execute(insert, parameters | {"owner": job.owner_id, "now": tx.now})


def set_results_hidden(tx: Transaction, file_ids: Sequence[int], *, hidden: bool) -> None:
    tx.execute(sa.update(results).where(results.c.file_id.in_(file_ids)).values(hidden=hidden))


def delete_pending_item_results(tx: Transaction, job_id: str) -> None:
    """Delete the results of the job's items that a retry has made pending again."""
    pending_item_ids = sa.select(items.c.id).where(
        items.c.job_id == job_id, items.c.state.in_([ItemState.WAITING, ItemState.READY])
    )
    deletion = sa.delete(results).filter_by(job_id=job_id)
    tx.execute(deletion.where(results.c.item_id.in_(pending_item_ids)))


def delete_job_results(tx: Transaction, job_id: str) -> None:
    """Delete the job's results, except those that belong to a file."""
    tx.execute(sa.delete(results).where(results.c.job_id == job_id, results.c.file_id.is_(None)))


def increment_item_counts(
    tx: Transaction, job: JobRecord, error_codes: Iterable[str | None]
) -> None:
    """Increment `item_counts_by_minute`. Rows are per job, so the job lock avoids contention."""
    common_values = {"minute": _to_epoch_minute(tx.now), "job_id": job.id, "owner_id": job.owner_id}
    rows = [
        common_values | {"error_code": error_code or "", "count": item_count}
        for error_code, item_count in Counter(error_codes).items()
    ]
    insert = tx.build_insert(item_counts_by_minute)
    upsert = insert.on_conflict_do_update(
        index_elements=["minute", "job_id", "error_code"],
        set_={"count": item_counts_by_minute.c.count + insert.excluded.count},
    )
    tx.execute(upsert, rows)


def prune_item_counts(tx: Transaction, *, retention: timedelta) -> None:
    is_expired = item_counts_by_minute.c.minute < _to_epoch_minute(tx.now - retention)
    tx.execute(sa.delete(item_counts_by_minute).where(is_expired))


def _to_epoch_minute(timestamp: datetime) -> int:
    return int(timestamp.timestamp() // 60)
