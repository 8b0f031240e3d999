"""Detection of a renamed source, so that it keeps its id, files and corrections."""

from contextlib import nullcontext

import sqlalchemy as sa
import structlog

from captiond_core.bulk.keys import build_file_key, build_source_key
from captiond_core.bulk.step_lease import Step
from captiond_core.db import batch as db_batch
from captiond_core.db.connection import Row, Transaction
from captiond_core.db.pagination import iter_pages
from captiond_core.db.tables import files, sources
from captiond_core.filesystem.presence import is_source_missing
from captiond_core.jobs import lifecycle, references
from captiond_core.jobs import state as job_state
from captiond_core.results.cache import lock_owners
from captiond_core.schemas.bulk import StoredBulkJobSpec
from captiond_core.schemas.jobs import JobStatus, Phase

log = structlog.get_logger()

_SAMPLE_SIZE = 200
_MIN_MATCH_RATIO = 0.5
_MAX_FORMER_LOCATIONS = 8


def merge_renamed_source(step: Step) -> bool:
    """After a new source's first listing, move a missing source with the same files to its path.

    Return True if a source was moved. The job then belongs to that source, and must scan again.
    """
    if step.spec.dry_run or (old_source := _find_renamed_source(step)) is None:
        return False
    new_source_id = step.bulk.source_id
    with step.backends.begin_write() as tx:
        for source_id in sorted([new_source_id, old_source.id]):
            unfinished_job = lifecycle.lock_source(tx, source_id)
            if source_id == old_source.id and unfinished_job is not None:
                lifecycle.abort_job(tx, unfinished_job, JobStatus.CANCELLED)
        job = step.check_lease(job_state.lock_job(tx, step.job.id))
        lock_owners(tx, {job.owner_id}, shared=True)  # lock order: owner, then files
        if not tx.fetch_one(
            sa.select(sources.c.id).filter_by(id=old_source.id, key=old_source.key)
        ):
            return False  # another job has moved or deleted the source
        references.reassign_source(tx, old_source_id=new_source_id, new_source_id=old_source.id)
        tx.execute(sa.delete(files).filter_by(source_id=new_source_id))
        tx.execute(sa.delete(sources).filter_by(id=new_source_id))
        _relocate_source(tx, old_source, step.spec)
        report = job.require_bulk().report | {"renamed_from": old_source.location}
        job_state.enter_phase(tx, job.id, Phase.SCANNING, report=report)
    log.info("Source renamed", job_id=job.id, source_id=old_source.id)
    return True


def _find_renamed_source(step: Step) -> Row | None:
    spec = step.spec
    with step.begin_read() as tx:
        if tx.fetch_scalar(sa.select(sources.c.scanned_at).filter_by(id=step.bulk.source_id)):
            return None
        query = sa.select(sources).where(
            sources.c.owner_id == step.job.owner_id, sources.c.scanned_at.is_not(None)
        )
        candidates = tx.fetch_all(query.order_by(sources.c.scanned_at.desc()))
    for source in candidates:
        if source.key != build_source_key(spec, source.location):
            continue  # the source type or hostname differs from `spec`
        if source.location in source.mounts:
            continue  # an empty mount point indicates an unmounted volume, not a rename
        if spec.sender:
            is_missing = source.id in spec.sender.missing_source_ids
        else:  # checked outside a transaction, because a network volume may block
            is_missing = is_source_missing(source.location)
        if is_missing:
            with step.begin_read() as tx:
                if _has_same_files(tx, source, step.bulk.source_id, spec):
                    return source
    return None


def _has_same_files(
    tx: Transaction, old_source: Row, new_source_id: str, spec: StoredBulkJobSpec
) -> bool:
    """Compare sampled files by relative path and fingerprint, and list rows by id and URL."""
    sample_rows = tx.fetch_all(
        sa.select(*files.c["key", "source", "fingerprint"])
        .where(files.c.source_id == old_source.id, ~files.c.is_missing)
        .order_by(files.c.key)  # keys are digests, so this is a random sample
        .limit(_SAMPLE_SIZE)
    )
    if spec.source_type == "list":
        expected_fingerprints = {row.key: row.fingerprint for row in sample_rows}
    else:
        glob_filter = spec.glob_filter
        expected_fingerprints = {}
        for row in sample_rows:
            new_path = _replace_prefix(row.source, old_source.location, spec.source)
            if glob_filter.matches(new_path):
                expected_fingerprints[build_file_key(new_path)] = row.fingerprint
    new_files = tx.fetch_all(
        sa.select(files.c.key, files.c.fingerprint).where(
            files.c.source_id == new_source_id, files.c.key.in_(expected_fingerprints)
        )
    )
    match_count = sum(expected_fingerprints[key] == fingerprint for key, fingerprint in new_files)
    return match_count > _MIN_MATCH_RATIO * len(expected_fingerprints)


def _relocate_source(tx: Transaction, source: Row, spec: StoredBulkJobSpec) -> None:
    """Move `source` and its files to the location `spec.source`."""
    tx.execute(
        sa.update(sources)
        .filter_by(id=source.id)
        .values(
            key=build_source_key(spec, spec.source),
            location=spec.source,
            mounts=[_replace_prefix(path, source.location, spec.source) for path in source.mounts],
            former_locations=[*source.former_locations, source.location][-_MAX_FORMER_LOCATIONS:],
        )
    )
    if spec.source_type != "folder":
        return
    pages = iter_pages(
        lambda: nullcontext(tx),
        sa.select(files.c.id, files.c.source).filter_by(source_id=source.id),
        order_by=[files.c.id],
        page_size=db_batch.MAX_ROWS_PER_STATEMENT,
    )
    for rows in pages:
        changes = {}
        for file_id, old_path in rows:
            path = _replace_prefix(old_path, source.location, spec.source)
            changes[file_id] = {"source": path, "key": build_file_key(path)}
        db_batch.update_rows(tx, files, changes)


def _replace_prefix(path: str, old_prefix: str, new_prefix: str) -> str:
    return new_prefix + path.removeprefix(old_prefix)
