"""Writing, editing and reverting a correction. See also `results/corrections.py`."""

from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

import sqlalchemy as sa

from captiond_core import broker
from captiond_core.accounts.keys import Caller
from captiond_core.db.connection import Transaction
from captiond_core.db.tables import captions, corrections, files, images, items, originals, results
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.jobs import references
from captiond_core.jobs import state as job_state
from captiond_core.jobs.events import emit_item_updated_events
from captiond_core.results import cache
from captiond_core.schemas.items import Item
from captiond_core.schemas.options import Options
from captiond_core.search import queries as search_queries

_MAX_NOTIFIED_ITEMS = 1000  # a placeholder image can be shared by any number of items


@dataclass(frozen=True)
class _Review:
    """The item under review, and the scope of a change to its caption."""

    item: search_queries.CaptionedItem
    displayed_text: str
    task_key: str
    editable_correction_id: int | None  # the displayed correction, unless another file owns it
    prompt_digests: set[str]  # one for each context that the item's file has had

    def build_filter(self, table: sa.Table) -> sa.ColumnElement[bool]:
        """Return a condition for the affected rows of `items`, `files` or `results`."""
        if self.editable_correction_id is not None:
            return table.c.correction_id == self.editable_correction_id
        is_affected: sa.ColumnElement[bool] = sa.false()
        if self.item.correction_id is None:
            is_shared = table.c.caption_id.in_(self._select_caption_ids({self.item.prompt_digest}))
            is_affected = is_shared & table.c.correction_id.is_(None)
        if self.item.file_id is not None:
            file_id = table.c.id if table is files else table.c.file_id
            is_affected |= file_id == self.item.file_id
        caption_ids = self._select_caption_ids(self.prompt_digests)
        return table.c.caption_id.in_(caption_ids) & is_affected

    def _select_caption_ids(self, prompt_digests: set[str]) -> sa.Select[int]:
        return _select_image_captions(self.item).where(captions.c.prompt_digest.in_(prompt_digests))


def _select_image_captions(item: search_queries.CaptionedItem) -> sa.Select[int]:
    is_same_image = images.c.id == item.image_id
    if item.pixel_digest is not None:
        is_owned = images.c.owner_id + 0 == item.owner_id  # `+ 0` forces the digest index
        is_same_image = is_owned & (images.c.pixel_digest == item.pixel_digest)
    return sa.select(captions.c.id).join(images).where(is_same_image)


def apply_correction(
    tx: Transaction,
    caller: Caller,
    item_id: str,
    text: str | None,
    *,
    expected_caption: str | None = None,
) -> Item:
    """Store `text` as the item's caption. None reverts to the model's caption.

    Passing the model's caption as `text` marks the item as reviewed.
    """
    review = _load_review(tx, caller, item_id)
    locked_jobs = job_state.lock_jobs(
        tx, (row.job_id for row in tx.fetch_all(_select_newest_results(review)))
    )
    # The lock prevents finalizing an item with the old text, and deleting the image.
    cache.lock_owners(tx, {review.item.owner_id}, shared=False)
    review = _load_review(tx, caller, item_id)

    new_text = review.item.model_caption if text is None else text
    is_retry = review.displayed_text == new_text
    if expected_caption not in {None, review.displayed_text} and not is_retry:
        raise CaptiondError(
            ErrorCode.CAPTION_CONFLICT,
            f'The caption has changed to "{review.displayed_text}"',
            field="expected_caption",
        )

    changed_rows = [
        row for row in tx.fetch_all(_select_newest_results(review)) if row.text != new_text
    ]
    if text is None:
        _revert_correction(tx, review)
    else:
        _save_correction(tx, review, text)

    get_job_id = attrgetter("job_id")
    for job_id, rows in groupby(sorted(changed_rows, key=get_job_id), get_job_id):
        updated_items = search_queries.load_items(tx, [row.id for row in rows])
        emit_item_updated_events(tx, review.item.owner_id, locked_jobs.get(job_id), updated_items)
    return search_queries.get_item(tx, caller, item_id)


def _load_review(tx: Transaction, caller: Caller, item_id: str) -> _Review:
    item = search_queries.find_captioned_item(tx, caller, item_id)
    task_key = Options.model_validate_json(item.options).get_task_key()

    prompt_digests = {item.prompt_digest}
    if item.file_id is not None:
        options_history = sa.union(
            sa.select(items.c.options).where(items.c.file_id == item.file_id),
            sa.select(files.c.options).where(files.c.id == item.file_id),
        )
        for options_json in filter(None, tx.execute(options_history).scalars()):
            options = Options.model_validate_json(options_json)
            if options.get_task_key() == task_key:
                prompt_digests.add(options.get_prompt_digest())

    if item.correction_id is None:
        return _Review(item, item.model_caption, task_key, None, prompt_digests)
    file_has_image = sa.and_(
        files.c.id == corrections.c.file_id,
        ~files.c.is_missing,
        (files.c.correction_id == corrections.c.id)
        | files.c.caption_id.in_(_select_image_captions(item)),
    )
    query = sa.select(corrections.c.text, files.c.id).outerjoin_from(
        corrections, files, file_has_image
    )
    text, reviewed_file_id = tx.execute(query.where(corrections.c.id == item.correction_id)).one()
    is_editable = item.file_id is None or reviewed_file_id in {None, item.file_id}
    editable_correction_id = item.correction_id if is_editable else None
    return _Review(item, text, task_key, editable_correction_id, prompt_digests)


def _select_newest_results(review: _Review) -> sa.Select[int, str, str]:
    query = sa.select(results.c.id, results.c.job_id, results.c.text)
    query = query.where(review.build_filter(results))
    return query.order_by(results.c.id.desc()).limit(_MAX_NOTIFIED_ITEMS)


def _save_correction(tx: Transaction, review: _Review, text: str) -> None:
    item = review.item
    values = {"text": text, "reviewed_at": tx.now}
    if item.file_id is not None:
        values["file_id"] = item.file_id
    if item.pixel_digest is not None:
        values["pixel_digest"] = item.pixel_digest
    correction_id = review.editable_correction_id
    if correction_id is None:
        values |= {
            "image_id": item.image_id,
            "prompt_digest": item.prompt_digest,
            "task": review.task_key,
        }
        insert_statement = sa.insert(corrections).values(values)
        correction_id = tx.fetch_scalar(insert_statement.returning(corrections.c.id))
        _request_original(tx, item.image_id)
    else:
        query = sa.select(corrections.c.image_id, originals.c.object_key).outerjoin(
            originals, originals.c.image_id == corrections.c.image_id
        )
        image_id, original_key = tx.execute(query.where(corrections.c.id == correction_id)).one()
        if original_key is None:  # not archived, and only `item.image_id` can still be fetched
            values["image_id"] = item.image_id
            _request_original(tx, item.image_id)
        tx.execute(sa.update(corrections).filter_by(id=correction_id).values(values))
        cache.delete_unreferenced_images(tx, [image_id])
    _set_displayed_correction(tx, review, correction_id, text)


def _revert_correction(tx: Transaction, review: _Review) -> None:
    if review.item.correction_id is None:
        return
    model_caption_query = sa.select(captions.c.text).where(captions.c.id == results.c.caption_id)
    _set_displayed_correction(tx, review, None, model_caption_query.scalar_subquery())
    delete_statement = sa.delete(corrections).filter_by(id=review.editable_correction_id)
    cache.delete_unreferenced_images(
        tx, tx.execute(delete_statement.returning(corrections.c.image_id)).scalars().all()
    )


def _set_displayed_correction(
    tx: Transaction, review: _Review, correction_id: int | None, text: str | sa.ScalarSelect[str]
) -> None:
    references.set_item_correction(tx, review.build_filter(items), correction_id)
    update_statement = sa.update(files).where(review.build_filter(files))
    tx.execute(update_statement.values(correction_id=correction_id))
    tx.execute(
        sa.update(results)
        .where(review.build_filter(results))
        .values(correction_id=correction_id, text=text, reviewed=correction_id is not None)
    )


def _request_original(tx: Transaction, image_id: int) -> None:
    values = {"due_at": tx.now, "attempts": 0}
    insert_statement = tx.build_insert(originals).values(image_id=image_id, **values)
    is_missing = originals.c.object_key.is_(None)
    tx.execute(
        insert_statement.on_conflict_do_update(
            index_elements=["image_id"], set_=values, where=is_missing
        )
    )
    tx.pending_notifications.add(broker.ARCHIVE_ORIGINAL)
