"""Updates to jobs and items after a source, file or correction that they refer to has changed."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from captiond_core.db.connection import Transaction
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import items, jobs
from captiond_core.jobs import state as job_state


def reassign_source(tx: Transaction, *, old_source_id: str, new_source_id: str) -> None:
    tx.execute(sa.update(jobs).filter_by(source_id=old_source_id).values(source_id=new_source_id))


def detach_files(tx: Transaction, job_id: str, file_ids: Sequence[int]) -> None:
    """Unlink the locked job's items from `file_ids`, so their results are not copied to files."""
    update = sa.update(items).where(items.c.job_id == job_id, items.c.file_id.in_(file_ids))
    tx.execute(update.values(file_id=None))


def list_job_ids_by_files(tx: Transaction, file_ids: Sequence[int]) -> Sequence[str]:
    query = sa.select(items.c.job_id).where(items.c.file_id.in_(file_ids)).distinct()
    return tx.execute(query).scalars().all()


def delete_file_items(
    tx: Transaction, file_ids: Sequence[int], locked_jobs: Mapping[str, JobRecord]
) -> set[int]:
    """Delete the items of `file_ids`, which must all be final, and decrement their jobs' counters.

    Return the ids of the captions that the items referred to.
    """
    rows = tx.fetch_all(
        sa.delete(items)
        .where(items.c.file_id.in_(file_ids))
        .returning(*items.c["job_id", "state", "caption_id", "previous_caption_id"])
    )
    deleted_counts: dict[str, Counter[str]] = defaultdict(Counter)
    caption_ids = set()
    for job_id, state, caption_id, previous_caption_id in rows:
        deleted_counts[job_id].update([state, "total"])  # each final state has a counter column
        caption_ids.update([caption_id, previous_caption_id])
    for job_id, decrements in deleted_counts.items():
        job = locked_jobs[job_id]
        counters = {name: getattr(job, name) - decrement for name, decrement in decrements.items()}
        job_state.update_job(tx, job_id, **counters)
    return caption_ids - {None}


def set_item_correction(
    tx: Transaction, item_filter: sa.ColumnElement[bool], correction_id: int | None
) -> None:
    """Set `correction_id` on the matching items. The caller holds their owner's exclusive lock."""
    tx.execute(sa.update(items).where(item_filter).values(correction_id=correction_id))
