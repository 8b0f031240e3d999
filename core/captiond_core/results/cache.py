"""The `images` and `captions` tables, which store the results and also serve as the cache."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import sqlalchemy as sa
from more_itertools import chunked

from captiond_core import storage_gc
from captiond_core.db import batch as db_batch
from captiond_core.db.connection import Transaction
from captiond_core.db.records import CaptionKey
from captiond_core.db.tables import captions, corrections, files, images, items, originals, owners
from captiond_core.schemas.items import Caption


@dataclass(frozen=True, kw_only=True)
class NewResult:
    caption: Caption
    width: int
    height: int
    thumbnail: bytes
    decode_ms: float
    inference_ms: float
    prompt_digest: str = ""
    pixel_digest: str | None = None


def find_caption_ids(tx: Transaction, keys: Collection[CaptionKey]) -> dict[CaptionKey, int]:
    """Return the caption id for each of `keys` that is stored."""
    query = (
        sa.select(
            *images.c["owner_id", "sha256"],
            *captions.c["revision", "engine_build", "options", "id"],
        )
        .join_from(images, captions)
        .where(_build_image_filter(tx, keys))
    )
    caption_ids = {CaptionKey(*row[:-1]): row.id for row in tx.fetch_all(query)}
    return {key: caption_ids[key] for key in keys if key in caption_ids}


def upsert_and_lock_captions(
    tx: Transaction, keys: Collection[CaptionKey], *, new_results: Mapping[CaptionKey, NewResult]
) -> dict[CaptionKey, int]:
    """Store the `new_results` of `keys`, then return the caption id for each stored key.

    These captions cannot be deleted until `tx` ends.
    """
    lock_owners(tx, {key.owner_id for key in keys}, shared=True)
    # Sorted, so that two workers with the same images cannot deadlock.
    if results := {key: new_results[key] for key in sorted(keys) if key in new_results}:
        _insert_results(tx, results)
    return find_caption_ids(tx, keys)


def lock_owners(tx: Transaction, owner_ids: set[int], *, shared: bool) -> None:
    """Lock owners' rows: shared to add a reference to a caption, exclusive to delete captions."""
    query = sa.select(owners.c.id).where(owners.c.id.in_(owner_ids)).order_by(owners.c.id)
    tx.execute(query.with_for_update(read=shared, key_share=shared))


def delete_unreferenced_captions(
    tx: Transaction, owner_id: int, caption_ids: Collection[int]
) -> None:
    """Delete the captions that no item or file refers to, and then their unused images."""
    lock_owners(tx, {owner_id}, shared=False)
    for chunk in chunked(sorted(caption_ids), db_batch.MAX_ROWS_PER_STATEMENT):
        deletion = sa.delete(captions).where(
            captions.c.id.in_(chunk),
            ~sa.exists().where(items.c.caption_id == captions.c.id),
            ~sa.exists().where(files.c.caption_id == captions.c.id),
        )
        delete_unreferenced_images(
            tx, tx.execute(deletion.returning(captions.c.image_id)).scalars().all()
        )


def delete_unreferenced_images(tx: Transaction, image_ids: Collection[int]) -> None:
    """Of `image_ids`, delete the originals without a correction, and the unreferenced images."""
    uncorrected_filters = (
        images.c.id.in_(image_ids),
        ~sa.exists().where(corrections.c.image_id == images.c.id),
    )
    is_unused = originals.c.image_id.in_(sa.select(images.c.id).where(*uncorrected_filters))
    deletion = sa.delete(originals).where(is_unused).returning(originals.c.object_key)
    storage_gc.schedule_deletion(tx, filter(None, tx.execute(deletion).scalars()))
    has_caption = sa.exists().where(captions.c.image_id == images.c.id)
    tx.execute(sa.delete(images).where(*uncorrected_filters, ~has_caption))


def _insert_results(tx: Transaction, results: Mapping[CaptionKey, NewResult]) -> None:
    image_rows = [
        {
            "owner_id": key.owner_id,
            "sha256": key.sha256,
            "width": result.width,
            "height": result.height,
            "thumbnail": result.thumbnail,
            "pixel_digest": result.pixel_digest,
        }
        for key, result in results.items()
    ]
    db_batch.insert_rows(tx, images, image_rows, common_values={}, ignore_conflicts=True)
    query = sa.select(*images.c["owner_id", "sha256", "id", "pixel_digest"])
    stored_images = tx.fetch_all(query.where(_build_image_filter(tx, results)))
    image_ids = {(row.owner_id, row.sha256): row.id for row in stored_images}
    pixel_digests = {key.sha256: result.pixel_digest for key, result in results.items()}
    missing_digests = {
        row.id: {"pixel_digest": pixel_digests[row.sha256]}
        for row in stored_images
        if row.pixel_digest is None
    }
    db_batch.update_rows(tx, images, missing_digests)
    caption_rows = [
        {
            "image_id": image_ids[key.owner_id, key.sha256],
            "revision": key.revision,
            "engine_build": key.engine_build,
            "options": key.options,
            "prompt_digest": result.prompt_digest,
            **result.caption.model_dump(),
        }
        for key, result in results.items()
    ]
    db_batch.insert_rows(
        tx, captions, caption_rows, common_values={"created_at": tx.now}, ignore_conflicts=True
    )


def _build_image_filter(tx: Transaction, keys: Collection[CaptionKey]) -> sa.ColumnElement[bool]:
    """Match a superset of the images of `keys`: any of their owners with any of their hashes."""
    is_owned = images.c.owner_id.in_({key.owner_id for key in keys})
    return is_owned & db_batch.build_in_filter(tx, images.c.sha256, {key.sha256 for key in keys})
