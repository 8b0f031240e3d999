"""Matching corrections to new results, and deleting unreferenced corrections.

A correction belongs to an image (by pixel digest), a task (style, prompt and language) and the file
or list row that was reviewed. Items, files and search results refer to the correction they display.
"""

import posixpath
from collections.abc import Collection, Sequence
from datetime import datetime
from enum import IntEnum

import sqlalchemy as sa
from more_itertools import chunked

from captiond_core.db import batch as db_batch
from captiond_core.db.connection import Row, Transaction
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import (
    IS_AT_POSITIONS,
    captions,
    corrections,
    files,
    images,
    items,
    jobs,
)
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.results import cache
from captiond_core.schemas.options import Options


class _Match(IntEnum):
    """Why a correction of the same image and task applies. The highest value has priority."""

    NONE = 0
    SAME_CONTEXT = 1
    COPY = 2  # a copy of the reviewed file, in the same source
    RENAMED = 3
    RENAMED_WITH_SAME_FINGERPRINT = 4  # distinguishes copies that were renamed together
    DISPLAYED = 5
    REVIEWED_FILE = 6


_reviewed_image = images.alias("reviewed_image")
_reviewed_file = files.alias("reviewed_file")
_IS_SAME_IMAGE = (corrections.c.image_id == images.c.id) | (
    corrections.c.pixel_digest == images.c.pixel_digest
)
_IS_SAME_SOURCE = _reviewed_file.c.source_id == files.c.source_id
_IS_SAME_REQUEST = corrections.c.prompt_digest == captions.c.prompt_digest
_HAS_SAME_CONTEXT = _reviewed_file.c.context.is_not_distinct_from(files.c.context)
# Without a `custom_id`, only `context` distinguishes list rows of the same image.
_HAS_NO_ID = files.c.custom_id.is_(None) & _reviewed_file.c.custom_id.is_(None)
_IS_SAME_ROW = _IS_SAME_SOURCE & (
    (_reviewed_file.c.custom_id == files.c.custom_id) | (_HAS_NO_ID & _HAS_SAME_CONTEXT)
)
_IS_ROW_CONTEXT_MATCH = sa.and_(
    _IS_SAME_SOURCE, _HAS_NO_ID, files.c.context.is_not(None), _IS_SAME_REQUEST
)
_IS_RENAMED = _IS_SAME_ROW & _reviewed_file.c.is_missing
_MATCH_CONDITIONS = {
    _Match.REVIEWED_FILE: corrections.c.file_id == files.c.id,
    _Match.DISPLAYED: corrections.c.id == files.c.correction_id,
    _Match.RENAMED_WITH_SAME_FINGERPRINT: _IS_RENAMED
    & (_reviewed_file.c.fingerprint == files.c.fingerprint),
    _Match.RENAMED: _IS_RENAMED,
    _Match.COPY: _IS_SAME_ROW & _HAS_SAME_CONTEXT,
    _Match.SAME_CONTEXT: _IS_SAME_REQUEST,
}
_MATCH = sa.case(
    *((condition, int(match)) for match, condition in _MATCH_CONDITIONS.items()),
    else_=int(_Match.NONE),
).label("match")
_CANDIDATES = (
    sa.select(
        items.c.id.label("item_id"),
        *items.c["file_id", "source", "options"],
        *corrections.c["id", "task", "reviewed_at"],
        _reviewed_file.c.source.label("reviewed_source"),
        _IS_SAME_REQUEST.label("is_same_request"),
        _IS_ROW_CONTEXT_MATCH.label("is_row_context_match"),
        _MATCH,
    )
    .select_from(
        items.join(captions)
        .join(images)
        .join(corrections, _IS_SAME_IMAGE)
        .join(_reviewed_image, _reviewed_image.c.id == corrections.c.image_id)
        .outerjoin(files, files.c.id == items.c.file_id)
        .outerjoin(_reviewed_file, _reviewed_file.c.id == corrections.c.file_id)
    )
    # `+ 0` prevents the planner from scanning the owner's images by the `owner_id` index.
    .where(IS_AT_POSITIONS, _reviewed_image.c.owner_id + 0 == images.c.owner_id)
)
# Without a pixel digest or an original to compute it from, only thumbnails can be compared.
_HAS_SAME_THUMBNAIL = sa.and_(
    corrections.c.pixel_digest.is_(None),
    *(_reviewed_image.c[name] == images.c[name] for name in ("width", "height", "thumbnail")),
)
_DISPLAYED_CORRECTIONS = (
    sa.select(
        items.c.id.label("item_id"),
        *items.c["file_id", "source"],
        *corrections.c["id", "text"],
        corrections.c.file_id.label("reviewed_file_id"),
        images.c.pixel_digest,
        _HAS_SAME_THUMBNAIL.label("has_same_thumbnail"),
    )
    .select_from(
        items.join(captions)
        .join(images)
        .join(files, files.c.id == items.c.file_id)
        .join(corrections, corrections.c.id == files.c.correction_id)
        .join(_reviewed_image, _reviewed_image.c.id == corrections.c.image_id)
    )
    .where(IS_AT_POSITIONS)
)


def match_corrections(
    tx: Transaction, job: JobRecord, positions: Sequence[int]
) -> tuple[dict[int, int], list[tuple[str, str]]]:
    """Find the corrections of newly captioned items, before their results are copied to files.

    Return the correction id by item id, and (source, text) for each displayed correction that no
    longer applies because its file's pixels changed.
    """
    correction_ids: dict[int, int] = {}
    outdated_corrections = []
    for chunk in chunked(positions, db_batch.MAX_ROWS_PER_STATEMENT):
        parameters = {"job": job.id, "positions": chunk}
        displayed_rows = tx.fetch_all(_DISPLAYED_CORRECTIONS, **parameters) if job.bulk else []
        missing_digests = {
            row.id: {"pixel_digest": row.pixel_digest}
            for row in displayed_rows
            if row.has_same_thumbnail
        }
        db_batch.update_rows(tx, corrections, missing_digests)

        candidates = tx.fetch_all(_CANDIDATES, **parameters)
        selected_candidates = _select_highest_priority_candidates(candidates)
        correction_ids |= {row.item_id: row.id for row in selected_candidates}

        # A correction moves to the file if its own file was renamed, or if it has no file.
        rename_matches = {_Match.RENAMED, _Match.RENAMED_WITH_SAME_FINGERPRINT}
        moved_rows = [row for row in selected_candidates if row.match in rename_matches]
        moved_rows += [row for row in displayed_rows if row.reviewed_file_id is None]
        changes = {row.id: {"file_id": row.file_id} for row in moved_rows}
        db_batch.update_rows(tx, corrections, changes)

        matching_pairs = {(row.item_id, row.id) for row in candidates}
        outdated_corrections += [
            (row.source, row.text)
            for row in displayed_rows
            if (row.item_id, row.id) not in matching_pairs
        ]
    return correction_ids, outdated_corrections


def _select_highest_priority_candidates(candidates: Sequence[Row]) -> list[Row]:
    task_keys = {
        options: Options.model_validate_json(options).get_task_key()
        for options in {row.options for row in candidates}
    }
    applicable_rows = [
        row
        for row in candidates
        if row.is_same_request or (row.match > _Match.NONE and row.task == task_keys[row.options])
    ]
    applicable_rows.sort(key=_get_candidate_sort_key)
    return list({row.item_id: row for row in applicable_rows}.values())


def _get_candidate_sort_key(row: Row) -> tuple[bool, int, bool, datetime]:
    has_same_name = posixpath.basename(row.source) == posixpath.basename(row.reviewed_source or "")
    return bool(row.is_row_context_match), row.match, has_same_name, row.reviewed_at


def find_job_corrections(tx: Transaction, job_id: str) -> list[int]:
    """Return the ids of the corrections that only the job's items refer to."""
    return _find_exclusive_corrections(tx, items.c.job_id == job_id, sa.false())


def find_source_corrections(tx: Transaction, source_id: str) -> list[int]:
    """Return the ids of the corrections that only the source's files and items refer to."""
    job_ids = sa.select(jobs.c.id).where(jobs.c.source_id == source_id)
    return _find_exclusive_corrections(
        tx, items.c.job_id.in_(job_ids), files.c.source_id == source_id
    )


def find_missing_file_corrections(tx: Transaction, source_id: str) -> list[int]:
    """Return the ids of the corrections that only missing files and their items refer to."""
    is_missing = (files.c.source_id == source_id) & files.c.is_missing
    file_ids = sa.select(files.c.id).where(is_missing).correlate(None)
    return _find_exclusive_corrections(tx, items.c.file_id.in_(file_ids), is_missing)


def _find_exclusive_corrections(
    tx: Transaction, item_filter: sa.ColumnElement[bool], file_filter: sa.ColumnElement[bool]
) -> list[int]:
    referenced_ids = sa.union(
        sa.select(items.c.correction_id).where(item_filter, items.c.correction_id.is_not(None)),
        sa.select(files.c.correction_id).where(file_filter, files.c.correction_id.is_not(None)),
        sa.select(corrections.c.id)
        .join(files, files.c.id == corrections.c.file_id)
        .where(file_filter),
    )
    query = sa.select(corrections.c.id).where(
        corrections.c.id.in_(referenced_ids),
        ~_build_reference_filter(
            item_filter=item_filter.is_not(True), file_filter=file_filter.is_not(True)
        ),
    )
    return list(tx.execute(query.order_by(corrections.c.id)).scalars())


def find_files_with_corrections(
    tx: Transaction, file_ids: Sequence[int], correction_ids: Collection[int]
) -> set[int]:
    """Return the subset of `file_ids` that display or own any of `correction_ids`."""
    query = sa.union(
        sa.select(files.c.id, files.c.correction_id).where(
            files.c.id.in_(file_ids), files.c.correction_id.is_not(None)
        ),
        sa.select(corrections.c.file_id, corrections.c.id).where(
            corrections.c.file_id.in_(file_ids)
        ),
    )
    rows = tx.fetch_all(query)
    return {file_id for file_id, correction_id in rows if correction_id in correction_ids}


def detach_corrections(tx: Transaction, file_ids: Sequence[int]) -> None:
    update = sa.update(corrections).where(corrections.c.file_id.in_(file_ids))
    tx.execute(update.values(file_id=None))


def check_no_corrections(correction_ids: Collection[int], *, resource_name: str) -> None:
    """Raise `has_corrections` unless `correction_ids` is empty."""
    if correction_count := len(correction_ids):
        raise CaptiondError(
            ErrorCode.HAS_CORRECTIONS,
            f"Deleting this {resource_name} would permanently delete "
            f"{correction_count:,} correction{'s' if correction_count > 1 else ''}.",
            field="delete_corrections",
        )


def delete_unreferenced_corrections(tx: Transaction, correction_ids: Sequence[int]) -> int:
    """Delete the `correction_ids` that no item or file refers to. Return their count."""
    deleted_count = 0
    is_referenced = _build_reference_filter(item_filter=sa.true(), file_filter=sa.true())
    for chunk in chunked(correction_ids, db_batch.MAX_ROWS_PER_STATEMENT):
        deletion = sa.delete(corrections).where(corrections.c.id.in_(chunk), ~is_referenced)
        image_ids = tx.execute(deletion.returning(corrections.c.image_id)).scalars().all()
        cache.delete_unreferenced_images(tx, image_ids)
        deleted_count += len(image_ids)
    return deleted_count


def _build_reference_filter(
    *, item_filter: sa.ColumnElement[bool], file_filter: sa.ColumnElement[bool]
) -> sa.ColumnElement[bool]:
    return sa.or_(
        sa.exists().where(items.c.correction_id == corrections.c.id, item_filter),
        sa.exists().where(files.c.correction_id == corrections.c.id, file_filter),
        sa.exists().where(files.c.id == corrections.c.file_id, file_filter),
    )
