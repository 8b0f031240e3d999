"""Cron schedules that start bulk jobs.

The transaction that creates an occurrence's job also advances `next_run_at`. An occurrence
therefore runs once with any number of beat processes, and missed occurrences coalesce into one.
"""

from datetime import datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa
import structlog

from captiond_core import cron
from captiond_core.accounts.keys import Caller
from captiond_core.backends import Backends
from captiond_core.bulk import submit as bulk_submit
from captiond_core.db.connection import Row, Transaction
from captiond_core.db.lookup import get_row_or_raise
from captiond_core.db.tables import schedules
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.ids import generate_id
from captiond_core.jobs import lifecycle, submit
from captiond_core.outputs.validation import validate_source_fields
from captiond_core.paths import unescape_path
from captiond_core.schemas.bulk import Schedule, ScheduleRequest, StoredBulkJobSpec
from captiond_core.settings import Settings
from captiond_core.urls import mask_url_password
from captiond_core.workers.registry import WorkerRegistry

log = structlog.get_logger()

INTERVAL_S = 5


def create_schedule(
    backends: Backends, caller: Caller, request: ScheduleRequest, *, base_url: str
) -> Schedule:
    """Validate and store `request`, so that errors are raised before its first run."""
    settings = backends.settings
    locations, source_type = bulk_submit.authorize_locations(request, caller, settings)
    validate_source_fields(request, source_type)
    submit.build_job_row(request, settings, owner_id=caller.owner_id, base_url=base_url)
    request_json = request.model_dump(mode="json", exclude_unset=True) | locations
    if manifest := request.manifest:
        output_directory = manifest[0].rpartition("/")[0]
        if output_directory.startswith("/") and not Path(unescape_path(output_directory)).is_dir():
            raise CaptiondError(
                ErrorCode.INVALID_REQUEST,
                f"The directory {output_directory} does not exist.",
                field="output",
            )
    with backends.begin_write() as tx:
        WorkerRegistry(tx).validate_options(request.options, default_model=settings.model)
        insert = sa.insert(schedules).values(
            id=generate_id("sch"),
            owner_id=caller.owner_id,
            request=request_json,
            source_type=source_type,
            base_url=base_url,
            next_run_at=_get_next_occurrence(request_json, tx.now),
            created_at=tx.now,
        )
        return _to_schedule(tx.execute(insert.returning(schedules)).one())


def list_schedules(tx: Transaction, caller: Caller) -> list[Schedule]:
    query = sa.select(schedules).where(caller.build_owner_filter(schedules.c.owner_id))
    return [_to_schedule(row) for row in tx.fetch_all(query.order_by(schedules.c.id))]


def get_schedule(tx: Transaction, caller: Caller, schedule_id: str) -> Schedule:
    return _to_schedule(_get_schedule_row(tx, caller, schedule_id))


def set_schedule_paused(
    tx: Transaction, caller: Caller, schedule_id: str, *, paused: bool
) -> Schedule:
    """Pause or resume a schedule. Occurrences during a pause are skipped."""
    row = _get_schedule_row(tx, caller, schedule_id, lock=True)
    next_run_at = None if paused else row.next_run_at or _get_next_occurrence(row.request, tx.now)
    _update_schedule(tx, schedule_id, next_run_at=next_run_at)
    return get_schedule(tx, caller, schedule_id)


def delete_schedule(tx: Transaction, caller: Caller, schedule_id: str) -> None:
    row = _get_schedule_row(tx, caller, schedule_id)
    tx.execute(sa.delete(schedules).filter_by(id=row.id))


def run_schedule_now(backends: Backends, caller: Caller, schedule_id: str) -> str:
    """Return the id of the new job, or of the source's unfinished job."""
    with backends.begin_read() as tx:
        row = _get_schedule_row(tx, caller, schedule_id)
    spec, job_row = _prepare_job(row, backends.settings)
    with backends.begin_write() as tx:
        return _start_job(tx, _get_schedule_row(tx, caller, schedule_id, lock=True), spec, job_row)


def run_due_schedules(backends: Backends) -> None:
    with backends.begin_read() as tx:
        rows = tx.fetch_all(sa.select(schedules).where(schedules.c.next_run_at.is_not(None)))
        now = tx.now
    for row in rows:
        if row.next_run_at <= now:
            _run_occurrence(backends, row)
        elif row.next_run_at > _get_next_occurrence(row.request, now + cron.MAX_IGNORED_CLOCK_STEP):
            log.warning("The clock moved back; recomputing the next run", schedule_id=row.id)
            with backends.begin_write() as tx:
                _advance_schedule(tx, row)


def _run_occurrence(backends: Backends, row: Row) -> None:
    try:
        spec, job_row = _prepare_job(row, backends.settings)
        with backends.begin_write() as tx:
            if _advance_schedule(tx, row):
                _start_job(tx, row, spec, job_row)
    except CaptiondError as error:  # a setting has changed since the schedule was created
        log.error("A schedule cannot run", schedule_id=row.id, error=error.message)
        with backends.begin_write() as tx:
            if _advance_schedule(tx, row):
                _update_schedule(tx, row.id, last_error=error.message)


def _advance_schedule(tx: Transaction, row: Row) -> bool:
    """Recompute `next_run_at`. Return False if another transaction changed it first."""
    update = sa.update(schedules).filter_by(id=row.id, next_run_at=row.next_run_at)
    next_run_at = _get_next_occurrence(row.request, tx.now)
    return tx.execute(update.values(next_run_at=next_run_at)).rowcount == 1


def _prepare_job(row: Row, settings: Settings) -> tuple[StoredBulkJobSpec, dict[str, Any]]:
    """Return the spec and job row. Call outside a transaction: resolving roots may block."""
    fields = {name: value for name, value in row.request.items() if name != "cron"}
    spec = bulk_submit.build_stored_spec(fields, row.source_type, settings)
    # `create_schedule` checked the webhook's address, and each delivery checks it again.
    job_row = submit.build_job_row(
        spec, settings, owner_id=row.owner_id, base_url=row.base_url, resolve_webhook=False
    )
    return spec, job_row | {"schedule_id": row.id, "quota_exempt": True}


def _start_job(
    tx: Transaction, schedule_row: Row, spec: StoredBulkJobSpec, job_row: dict[str, Any]
) -> str:
    source_id = bulk_submit.get_or_create_source(tx, schedule_row.owner_id, spec)
    if unfinished_job := lifecycle.lock_source(tx, source_id):
        _update_schedule(tx, schedule_row.id, last_skipped_at=tx.now)
        return unfinished_job.id
    job_id = bulk_submit.create_bulk_job(tx, job_row, spec, source_id)
    _update_schedule(tx, schedule_row.id, last_run_at=tx.now, last_job_id=job_id, last_error=None)
    return job_id


def _get_next_occurrence(request_json: dict[str, Any], start_time: datetime) -> datetime:
    timezone = request_json.get("timezone", "UTC")
    return cron.get_next_occurrence(request_json["cron"], timezone, after=start_time)


def _get_schedule_row(
    tx: Transaction, caller: Caller, schedule_id: str, *, lock: bool = False
) -> Row:
    query = sa.select(schedules).where(
        schedules.c.id == schedule_id, caller.build_owner_filter(schedules.c.owner_id)
    )
    if lock:
        query = query.with_for_update()
    return get_row_or_raise(tx, query, schedule_id, id_prefix="sch", resource_name="schedule")


def _update_schedule(tx: Transaction, schedule_id: str, **values: Any) -> None:
    tx.execute(sa.update(schedules).filter_by(id=schedule_id).values(values))


def _to_schedule(row: Row) -> Schedule:
    values = {name: value for name, value in row._asdict().items() if name in Schedule.model_fields}
    if webhook_url := row.request.get("webhook_url"):
        values["webhook_url"] = mask_url_password(webhook_url)
    return Schedule(**row.request | values, paused=row.next_run_at is None)
