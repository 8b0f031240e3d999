"""Queries that return results as items, limited to the caller's owner unless it is an admin."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from captiond_core.accounts.keys import Caller
from captiond_core.backends import Backends
from captiond_core.db.connection import Row, Transaction
from captiond_core.db.tables import (
    AWAITS_REVIEW,
    captions,
    corrections,
    files,
    images,
    items,
    jobs,
    results,
    sources,
)
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.ids import is_id
from captiond_core.jobs.queries import get_items_by_position
from captiond_core.results.serializers import build_item, get_item_columns
from captiond_core.schemas.items import Item, ItemPage, ItemStatus
from captiond_core.schemas.search import ItemFilter
from captiond_core.search import fulltext

ReviewCursor = tuple[float, int]  # a result's confidence and id

_EXPORT_PAGE_SIZE = 2000
_ITEMS_QUERY = sa.select(
    *items.c["job_id", "position"],
    files.c.source_id,
    results.c.file_id,
    captions.c.id,
    *get_item_columns(
        model=results.c.model,
        **{
            name: sa.func.coalesce(files.c[name], items.c[name])
            for name in ("source", "custom_id", "final_url", "error_code", "error_message")
        },
    ),
).select_from(
    results.outerjoin(items, items.c.id == results.c.item_id)
    .outerjoin(files, files.c.id == results.c.file_id)
    .outerjoin(captions, captions.c.id == results.c.caption_id)
    .outerjoin(corrections, corrections.c.id == results.c.correction_id)
)


def list_results(
    tx: Transaction, caller: Caller, filters: ItemFilter, *, limit: int, before_id: int | None
) -> ItemPage:
    result_ids = fulltext.find_result_ids(tx, caller, filters, limit=limit + 1, before_id=before_id)
    next_cursor = str(result_ids[limit - 1]) if len(result_ids) > limit else None
    return ItemPage(items=load_items(tx, result_ids[:limit]), next_cursor=next_cursor)


def iter_result_pages(
    backends: Backends, caller: Caller, filters: ItemFilter
) -> Iterator[list[Item]]:
    before_id = None
    while True:
        with backends.begin_read() as tx:  # a transaction per page, closed before the `yield`
            page = list_results(tx, caller, filters, limit=_EXPORT_PAGE_SIZE, before_id=before_id)
        yield page.items
        if page.next_cursor is None:
            return
        before_id = int(page.next_cursor)


def get_next_review_item(
    tx: Transaction, caller: Caller, *, job_id: str | None, cursor: ReviewCursor | None
) -> tuple[Item, ReviewCursor] | None:
    """Return the unreviewed item with the lowest confidence after `cursor`, and its cursor."""
    sort_columns = (results.c.confidence, results.c.id)
    query = sa.select(*sort_columns).where(
        AWAITS_REVIEW, caller.build_owner_filter(results.c.owner_id)
    )
    if job_id is not None:
        query = query.where(results.c.job_id == job_id)
    if cursor is not None:
        query = query.where(sa.tuple_(*sort_columns) > cursor)
    row = tx.fetch_one(query.order_by(*sort_columns).limit(1))
    return None if row is None else (load_items(tx, [row.id])[0], (row.confidence, row.id))


def load_items(tx: Transaction, result_ids: Sequence[int]) -> list[Item]:
    query = _ITEMS_QUERY.where(results.c.id.in_(result_ids)).order_by(results.c.id.desc())
    return list(map(_build_result_item, tx.fetch_all(query)))


@dataclass(frozen=True)
class CaptionedItem:
    """A job's item or a source's file that has a caption."""

    owner_id: int
    image_id: int
    pixel_digest: str | None
    prompt_digest: str
    model_caption: str
    options: str
    file_id: int | None
    correction_id: int | None


def find_captioned_item(tx: Transaction, caller: Caller, item_id: str) -> CaptionedItem:
    """Look up `JOB_ID.POSITION` or `SOURCE_ID.FILE_ID`. Raise `not_found` or `not_captioned`."""
    row = _find_item_row(tx, caller, item_id)
    if row is None:
        raise CaptiondError(ErrorCode.NOT_FOUND, "The item does not exist.")
    columns = (*images.c["owner_id", "id", "pixel_digest"], *captions.c["prompt_digest", "text"])
    caption_query = sa.select(*columns).join_from(captions, images)
    caption_row = tx.fetch_one(caption_query.where(captions.c.id == row.caption_id))
    if caption_row is None:
        raise CaptiondError(
            ErrorCode.NOT_CAPTIONED, "The item has failed or has not been captioned."
        )
    return CaptionedItem(*caption_row, *row[1:])


def get_item(tx: Transaction, caller: Caller, item_id: str) -> Item:
    """Return the item with `item_id`. Raise unless `caller` can access it and it has a caption."""
    find_captioned_item(tx, caller, item_id)
    parent_id, _, id_suffix = item_id.partition(".")
    if parent_id.startswith("job_"):
        return get_items_by_position(tx, parent_id, [int(id_suffix)])[0]
    result_id = tx.fetch_scalar(sa.select(results.c.id).where(results.c.file_id == int(id_suffix)))
    return load_items(tx, [result_id])[0].model_copy(update={"id": item_id})


def get_thumbnail(tx: Transaction, caller: Caller, item_id: str) -> bytes:
    image_id = find_captioned_item(tx, caller, item_id).image_id
    return bytes(tx.fetch_scalar(sa.select(images.c.thumbnail).where(images.c.id == image_id)))


def _find_item_row(tx: Transaction, caller: Caller, item_id: str) -> Row | None:
    """Return the caption id, options, file id and correction id of an item or a file."""
    parent_id, _, id_suffix = item_id.partition(".")
    if not re.fullmatch("[0-9]{1,9}", id_suffix):
        return None
    if is_id(parent_id, "job"):
        query = sa.select(*items.c["caption_id", "options", "file_id", "correction_id"]).join(jobs)
        query = query.where(items.c.job_id == parent_id, items.c.position == int(id_suffix))
        return tx.fetch_one(query.where(caller.build_owner_filter(jobs.c.owner_id)))
    if is_id(parent_id, "src"):
        query = sa.select(*files.c["caption_id", "options", "id", "correction_id"]).join(sources)
        query = query.where(files.c.source_id == parent_id, files.c.id == int(id_suffix))
        return tx.fetch_one(query.where(caller.build_owner_filter(sources.c.owner_id)))
    return None


def _build_result_item(row: Row) -> Item:
    job_id, position, source_id, file_id, caption_id = row[:5]
    # `job_id` is None for a file's result whose job was deleted.
    item_id = f"{job_id}.{position}" if job_id else f"{source_id}.{file_id}"
    status = ItemStatus.FAILED if caption_id is None else ItemStatus.SUCCEEDED
    return build_item(row, item_id=item_id, index=position or 0, status=status)
