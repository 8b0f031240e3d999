"""Listing, pruning and deleting scanned sources."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from captiond_core.accounts.keys import Caller
from captiond_core.backends import Backends
from captiond_core.bulk.step_lease import Step
from captiond_core.db.connection import Transaction
from captiond_core.db.lookup import get_row_or_raise
from captiond_core.db.pagination import iter_pages
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import files, sources
from captiond_core.jobs import lifecycle, references
from captiond_core.jobs import state as job_state
from captiond_core.results import cache, corrections, index
from captiond_core.schemas.bulk import Source
from captiond_core.schemas.jobs import CorrectionReport

_BATCH_SIZE = 2000


def list_sources(tx: Transaction, caller: Caller) -> list[Source]:
    is_source_file = files.c.source_id == sources.c.id
    count_query = sa.select(sa.func.count()).where(is_source_file)
    query = sa.select(
        *sources.c["id", "scanned_at"],
        sources.c.hostname.label("machine"),
        sources.c.location.label("source"),
        count_query.where(~files.c.is_missing).scalar_subquery().label("files"),
        count_query.where(files.c.is_missing).scalar_subquery().label("gone"),
    ).where(caller.build_owner_filter(sources.c.owner_id), sa.exists().where(is_source_file))
    return [Source(**row._asdict()) for row in tx.fetch_all(query.order_by(sources.c.id))]


def delete_source(
    backends: Backends, caller: Caller, source_id: str, *, delete_corrections: bool = False
) -> None:
    """Delete the source with its jobs and files, one job or batch of files per transaction."""
    with backends.begin_read() as tx:
        _get_source_owner_id(tx, caller, source_id)
        correction_ids = corrections.find_source_corrections(tx, source_id)
    if not delete_corrections:
        corrections.check_no_corrections(correction_ids, resource_name="source")
    file_id_query = sa.select(files.c.id).filter_by(source_id=source_id).limit(_BATCH_SIZE)
    while True:
        with backends.begin_write() as tx:
            owner_id = _get_source_owner_id(tx, caller, source_id)
            lifecycle.lock_source(tx, source_id)
            if lifecycle.delete_latest_source_job(tx, source_id):
                continue
            file_ids = tx.execute(file_id_query).scalars().all()
            if not file_ids:
                tx.execute(sa.delete(sources).filter_by(id=source_id))
                return
            _delete_files(tx, owner_id, file_ids, {}, correction_ids)


def prune_missing_files(step: Step) -> None:
    """Delete the source's missing files, with their items in earlier jobs.

    Unless `delete_corrections` is set, keep files that hold a correction's only references.
    """
    source_id = step.bulk.source_id
    with step.begin_read() as tx:
        correction_ids = corrections.find_missing_file_corrections(tx, source_id)
    deletable_ids = correction_ids if step.spec.delete_corrections else []
    kept_correction_ids = set(correction_ids) - set(deletable_ids)
    query = sa.select(files.c.id).where(files.c.source_id == source_id, files.c.is_missing)
    for rows in iter_pages(step.begin_read, query, order_by=[files.c.id], page_size=_BATCH_SIZE):
        file_ids = [file_id for (file_id,) in rows]
        with step.backends.begin_write() as tx:
            job_ids = [step.job.id, *references.list_job_ids_by_files(tx, file_ids)]
            locked_jobs = job_state.lock_jobs(tx, job_ids)
            job = step.check_lease(locked_jobs.get(step.job.id))
            kept_file_ids = corrections.find_files_with_corrections(
                tx, file_ids, kept_correction_ids
            )
            file_ids = [file_id for file_id in file_ids if file_id not in kept_file_ids]
            job_report = job.require_bulk().report
            report = CorrectionReport.model_validate(job_report.get("corrections", {}))
            report.kept = len(kept_correction_ids)
            report.deleted += _delete_files(tx, job.owner_id, file_ids, locked_jobs, deletable_ids)
            pruned_count = job_report.get("pruned", 0) + len(file_ids)
            job_report = job_report | {"pruned": pruned_count, "corrections": report.model_dump()}
            job_state.update_job(tx, job.id, report=job_report)


def _get_source_owner_id(tx: Transaction, caller: Caller, source_id: str) -> int:
    """Return `owner_id`. Raise `not_found` if the source is missing or inaccessible."""
    query = sa.select(sources.c.owner_id).where(
        sources.c.id == source_id, caller.build_owner_filter(sources.c.owner_id)
    )
    row = get_row_or_raise(tx, query, source_id, id_prefix="src", resource_name="source")
    return int(row.owner_id)


def _delete_files(
    tx: Transaction,
    owner_id: int,
    file_ids: Sequence[int],
    locked_jobs: Mapping[str, JobRecord],
    deletable_correction_ids: Sequence[int],
) -> int:
    """Delete files whose items are all final and belong to `locked_jobs`.

    Return the number of `deletable_correction_ids` that were deleted with them.
    """
    cache.lock_owners(tx, {owner_id}, shared=False)
    tx.execute(index.build_failure_deletion(file_ids))
    corrections.detach_corrections(tx, file_ids)
    caption_ids = references.delete_file_items(tx, file_ids, locked_jobs)
    deletion = sa.delete(files).where(files.c.id.in_(file_ids)).returning(files.c.caption_id)
    caption_ids.update(filter(None, tx.execute(deletion).scalars()))
    cache.delete_unreferenced_captions(tx, owner_id, caption_ids)
    return corrections.delete_unreferenced_corrections(tx, deletable_correction_ids)
