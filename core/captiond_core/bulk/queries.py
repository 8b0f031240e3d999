"""The current files of a bulk job's source, with their results from any job."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import sqlalchemy as sa

from captiond_core.db.connection import Row
from captiond_core.db.pagination import TransactionFactory, iter_pages
from captiond_core.db.records import BulkRecord, JobRecord
from captiond_core.db.tables import ItemState, captions, corrections, files, items
from captiond_core.results.index import DISPLAYED_TEXT
from captiond_core.results.serializers import build_item, get_item_columns
from captiond_core.schemas.items import Item, ItemStatus

_PAGE_SIZE = 2000
_IS_FILE_CORRECTION = corrections.c.id == files.c.correction_id


class FileCaption(NamedTuple):
    source: str
    caption: str
    model_caption: str


def iter_item_pages(begin_transaction: TransactionFactory, job: JobRecord) -> Iterator[list[Item]]:
    """Yield one item per file. With a `limit`, omit the files that have no item or result."""
    bulk = job.require_bulk()
    [job_model] = job.models
    has_caption = files.c.model.is_not(None)  # a failed attempt keeps the stored caption
    is_cached = items.c.cached | items.c.state.is_distinct_from(ItemState.SUCCEEDED.value)
    file_column_names = ("source", "custom_id", "final_url", "error_code", "error_message")
    query = sa.select(
        *files.c["id", "rank", "is_result_current"],
        has_caption,
        items.c.state,
        *get_item_columns(
            **{name: files.c[name] for name in file_column_names},
            model=sa.func.coalesce(files.c.model, job_model),
            cached=has_caption & is_cached,
        ),
    ).select_from(
        files.outerjoin(captions)
        .outerjoin(corrections, _IS_FILE_CORRECTION)
        .outerjoin(items, (items.c.file_id == files.c.id) & (items.c.job_id == job.id))
    )
    if bulk.spec.limit is not None:
        query = query.where(files.c.is_result_current | items.c.id.is_not(None))
    indices = count()
    for rows in _iter_file_pages(begin_transaction, bulk, query):
        yield [_to_item(row, bulk.source_id, job_model, next(indices)) for row in rows]


def iter_captions(begin_transaction: TransactionFactory, bulk: BulkRecord) -> Iterator[FileCaption]:
    """Yield the captions of the files whose result is current."""
    query = (
        sa.select(files.c.source, DISPLAYED_TEXT, captions.c.text, files.c.id, files.c.rank)
        .select_from(files.join(captions).outerjoin(corrections, _IS_FILE_CORRECTION))
        .where(files.c.is_result_current)
    )
    for rows in _iter_file_pages(begin_transaction, bulk, query):
        yield from (FileCaption._make(row[:3]) for row in rows)


def _iter_file_pages(
    begin_transaction: TransactionFactory, bulk: BulkRecord, query: sa.Select[*tuple[Any, ...]]
) -> Iterator[list[Row]]:
    """Yield the files that match the job's globs, ordered by `rank` for a list, else by `id`."""
    order_by = [files.c.rank, files.c.id] if bulk.spec.source_type == "list" else [files.c.id]
    glob_filter = bulk.spec.glob_filter
    source_index = query.selected_columns.keys().index("source")
    query = query.where(files.c.source_id == bulk.source_id, ~files.c.is_missing)
    for rows in iter_pages(begin_transaction, query, order_by=order_by, page_size=_PAGE_SIZE):
        yield [row for row in rows if glob_filter.matches(row[source_index])]


def _to_item(row: Row, source_id: str, job_model: str, index: int) -> Item:
    file_id, _, is_result_current, has_caption, item_state = row[:5]
    status = ItemStatus.SUCCEEDED if has_caption else ItemStatus.FAILED
    item = build_item(row, item_id=f"{source_id}.{file_id}", index=index, status=status)
    if is_result_current:
        return item
    # Any stored result is for an earlier version of the file, so it is omitted.
    return Item(
        id=item.id,
        index=index,
        custom_id=item.custom_id,
        source=item.source,
        status=ItemStatus.CANCELLED if item_state == ItemState.CANCELLED else ItemStatus.PENDING,
        model=job_model,
        timings_ms=item.timings_ms,
    )
