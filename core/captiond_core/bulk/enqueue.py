"""Creating items, in rank order, for the files that a scan marked with `needs_item`."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from captiond_core.bulk.scan import build_options_key
from captiond_core.bulk.step_lease import Step
from captiond_core.db.connection import Row, Transaction
from captiond_core.db.pagination import iter_pages
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import files
from captiond_core.errors import CaptiondError
from captiond_core.filesystem.allowlist import S3_SCHEME
from captiond_core.http.address_policy import parse_url
from captiond_core.jobs import host_backoff, quota, submit
from captiond_core.jobs import state as job_state
from captiond_core.schemas.bulk import StoredBulkJobSpec
from captiond_core.schemas.jobs import Phase, ScanReport

_BATCH_SIZE = 2000  # other writers wait for SQLite's lock during a batch


def enqueue_files(step: Step) -> None:
    """Create as many items as the job's limit and the quota allow, then enter the next phase."""
    query = sa.select(
        *files.c["id", "rank", "source", "custom_id", "context", "row_options", "caption_id"]
    ).where(
        files.c.source_id == step.bulk.source_id,
        files.c.job_id == step.job.id,
        files.c.needs_item,
        ~files.c.is_missing,
    )
    order_by = [files.c.rank, files.c.id]
    for file_rows in iter_pages(step.begin_read, query, order_by=order_by, page_size=_BATCH_SIZE):
        if not _enqueue_page(step, file_rows):
            break
    with step.begin_write() as (tx, job):
        job_state.enter_phase(tx, job.id, Phase.CAPTIONING if job.pending else Phase.WRITING)


def _enqueue_page(step: Step, file_rows: Sequence[Row]) -> bool:
    """Create items for `file_rows`. Return False if the limit or the quota was reached first."""
    while file_rows:
        with step.begin_write() as (tx, job):
            item_count = len(file_rows)
            if step.spec.limit is not None:
                item_count = min(item_count, step.spec.limit - job.total)
            if item_count > 0 and not job.quota_exempt:
                capacity = quota.lock_and_get_capacity(tx, step.backends.settings, job.owner_id)
                item_count = min(item_count, capacity)
                if not capacity:
                    _report_quota_reached(tx, job)
            if item_count <= 0:
                return False
            _create_items(tx, job, step.spec, file_rows[:item_count])
        file_rows = file_rows[item_count:]
    return True


def _report_quota_reached(tx: Transaction, job: JobRecord) -> None:
    bulk = job.require_bulk()
    report = ScanReport.model_validate(bulk.report["scan"])
    report.notes.insert(
        0, f"{bulk.source}: CAPTIOND_MAX_PENDING_ITEMS defers some images to the next run."
    )
    job_state.update_job(tx, job.id, report=bulk.report | {"scan": report.model_dump()})


def _create_items(
    tx: Transaction, job: JobRecord, spec: StoredBulkJobSpec, file_rows: Sequence[Row]
) -> None:
    job_options_key = build_options_key(job, None, None)
    [model] = job.models
    item_rows = [
        {
            "file_id": file_id,
            "source": source,
            "custom_id": custom_id,
            "model": model,
            "options": build_options_key(job, context, row_options)
            if context or row_options
            else job_options_key,
            "previous_caption_id": caption_id,
            **_build_initial_state(spec, source),
        }
        for file_id, _, source, custom_id, context, row_options, caption_id in file_rows
    ]
    file_ids = [row["file_id"] for row in item_rows]
    tx.execute(sa.update(files).where(files.c.id.in_(file_ids)).values(needs_item=False))
    submit.append_items(tx, job, item_rows, forced=spec.force)


def _build_initial_state(spec: StoredBulkJobSpec, source: str) -> dict[str, Any]:
    try:
        return submit.build_initial_state(_get_host(spec, source), None)
    except CaptiondError as error:
        return submit.build_initial_state(None, error)


def _get_host(spec: StoredBulkJobSpec, source: str) -> str:
    if spec.source_type == "list":
        return parse_url(source).host_and_port
    if spec.sender:
        return host_backoff.CLIENT_UPLOAD_HOST
    if source.startswith(S3_SCHEME):
        return "/".join(source.split("/")[:3])  # s3://BUCKET
    return host_backoff.LOCAL_FILE_HOST
