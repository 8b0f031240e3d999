"""Backfill of `corrections.pixel_digest`, which is null for rows from schema 0002."""

import sqlalchemy as sa

from captiond_core.bulk.step_lease import Step
from captiond_core.db import batch as db_batch
from captiond_core.db.pagination import iter_pages
from captiond_core.db.tables import corrections, images, originals
from captiond_core.errors import CaptiondError
from captiond_core.settings import Settings

_BATCH_SIZE = 50
_DECODE_SIDE_PX = 64  # the digest does not depend on this size


def backfill_pixel_digests(step: Step) -> None:
    """Compute the owner's missing digests from stored originals, before any file is captioned."""
    query = (
        sa.select(corrections.c.id, originals.c.object_key)
        .select_from(corrections.join(images).join(originals))
        .where(corrections.c.pixel_digest.is_(None), originals.c.object_key.is_not(None))
        .where(images.c.owner_id + 0 == step.job.owner_id)  # `+ 0` forces the `pixel_digest` index
    )
    for rows in iter_pages(
        step.begin_read, query, order_by=[corrections.c.id], page_size=_BATCH_SIZE
    ):
        changes = {}
        for correction_id, object_key in rows:
            content = step.backends.storage.get(object_key)
            if content and (digest := _compute_pixel_digest(content, step.backends.settings)):
                changes[correction_id] = {"pixel_digest": digest}
        with step.begin_write() as (tx, _):
            db_batch.update_rows(tx, corrections, changes)


def _compute_pixel_digest(content: bytes, settings: Settings) -> str | None:
    # Imported lazily: the decoders load slowly, and only corrections from schema 0002 need them.
    from captiond_core.images.decode import ResizeSpec, decode_image

    resize_spec = ResizeSpec.from_max_side(_DECODE_SIDE_PX)
    try:
        return decode_image(content, resize_spec=resize_spec, settings=settings).pixel_digest
    except CaptiondError:
        return None
