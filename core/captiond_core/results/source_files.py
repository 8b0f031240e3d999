"""The results stored in `files`, which outlive the jobs that produced them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from more_itertools import chunked

from captiond_core.db.batch import MAX_ROWS_PER_STATEMENT
from captiond_core.db.connection import Transaction
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import captions, files, images, items
from captiond_core.results import cache
from captiond_core.schemas.models import DIRECTORY_REVISION_PREFIX, ModelVersion


@dataclass(frozen=True)
class CacheReusePolicy:
    """Which stored captions a bulk job reuses: all, unless the user has changed the model.

    A new engine build or default model comes with an upgrade, and does not invalidate captions.
    """

    model: str
    is_model_explicit: bool
    # The revisions now loaded, if `model` is a directory or a registered name, whose weights the
    # user can replace.
    revisions: frozenset[str]

    @classmethod
    def from_job(cls, job: JobRecord, ready_versions: Sequence[ModelVersion]) -> "CacheReusePolicy":
        [model] = job.models
        revisions = frozenset(
            version.revision
            for version in ready_versions
            if version.model == model
            and ("/" not in model or version.revision.startswith(DIRECTORY_REVISION_PREFIX))
        )
        return cls(model, job.require_bulk().is_model_explicit, revisions)

    def can_reuse(self, model: str | None, was_model_explicit: bool, revision: str | None) -> bool:
        if not (self.is_model_explicit or was_model_explicit):
            return True
        return model == self.model and (not self.revisions or revision in self.revisions)


def find_reusable_captions(
    tx: Transaction, owner_id: int, digests: Mapping[int, tuple[str, str]], policy: CacheReusePolicy
) -> dict[int, tuple[int, str]]:
    """Return (caption id, model) by item id, from files with the same content and options.

    `digests` maps each item id to its content hash and its options digest.
    """
    cache.lock_owners(tx, {owner_id}, shared=True)
    # Join only one file per caption: thousands of files may share a placeholder image.
    caption_files = files.alias()
    first_file_id = (
        sa.select(caption_files.c.id)
        .where(caption_files.c.caption_id == captions.c.id)
        .limit(1)
        .correlate(captions)
        .scalar_subquery()
    )
    query = (
        sa.select(
            images.c.sha256,
            *captions.c["options", "id", "revision"],
            *files.c["model", "is_model_explicit"],
        )
        .select_from(images.join(captions).join(files, files.c.id == first_file_id))
        .where(
            images.c.owner_id == owner_id,
            images.c.sha256.in_({sha256 for sha256, _ in digests.values()}),
        )
        .order_by(captions.c.id)  # so that the newest caption overwrites the others below
    )
    captions_by_key = {
        (row.sha256, row.options): (row.id, row.model)
        for row in tx.fetch_all(query)
        if policy.can_reuse(row.model, row.is_model_explicit, row.revision)
    }
    return {
        item_id: captions_by_key[key] for item_id, key in digests.items() if key in captions_by_key
    }


def copy_item_results(tx: Transaction, job: JobRecord, positions: Sequence[int]) -> None:
    """Copy finalized items' results to their files. For a failure, keep the stored caption."""
    has_failed = items.c.caption_id.is_(None)
    column_names = ("caption_id", "correction_id", "final_url", "model", "options")
    success_values: dict[str, Any] = {name: items.c[name] for name in column_names}
    success_values["is_model_explicit"] = sa.literal(job.require_bulk().is_model_explicit)
    values = {
        name: sa.case((has_failed, files.c[name]), else_=value)
        for name, value in success_values.items()
    }
    has_no_caption = files.c.caption_id.is_(None)
    values["final_url"] = sa.case((has_no_caption, items.c.final_url), else_=values["final_url"])
    update = sa.update(files).values(
        is_result_current=True,
        is_caption_stale=has_failed & (files.c.is_caption_stale | ~files.c.is_result_current),
        error_code=items.c.error_code,
        error_message=items.c.error_message,
        **values,
    )
    for chunk in chunked(positions, MAX_ROWS_PER_STATEMENT):
        is_finalized = (items.c.job_id == job.id) & items.c.position.in_(chunk)
        tx.execute(update.where(is_finalized, files.c.id == items.c.file_id))
