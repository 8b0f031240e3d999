"""Leases on the steps of bulk jobs. While a step is leased, `step_due_at` is the lease's expiry."""

import secrets
from datetime import timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from captiond_core import broker
from captiond_core.db.claims import has_due_rows, lock_due_rows
from captiond_core.db.connection import Transaction
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import jobs
from captiond_core.jobs import state as job_state

_IS_UNFINISHED = jobs.c.finished_at.is_(None)


class StepLease(NamedTuple):
    job: JobRecord  # as of the claim
    token: str
    crash_count: int  # consecutive attempts at this step whose lease expired


def has_due_step(tx: Transaction) -> bool:
    return has_due_rows(tx, jobs.c.step_due_at, _IS_UNFINISHED)


def claim_step(tx: Transaction, *, lease_s: float) -> StepLease | None:
    """Lease the step that has been due longest, if any."""
    tx.acquire_advisory_lock("step")
    query = sa.select(jobs).where(_IS_UNFINISHED)
    # Crashed steps are retried one at a time, so that only the one that causes the crash fails.
    if _is_retrying_crashed_step(tx):
        query = query.where(jobs.c.step_token.is_(None))
    rows = lock_due_rows(tx, query, jobs.c.step_due_at, limit=1)
    if not rows:
        return None
    job = JobRecord.from_row(rows[0])
    bulk = job.require_bulk()
    crash_count = bulk.step_crash_count + int(bulk.step_token is not None)
    lease = StepLease(job, secrets.token_hex(12), crash_count)
    job_state.update_job(
        tx,
        job.id,
        step_token=lease.token,
        step_due_at=tx.now + timedelta(seconds=lease_s),
        step_crash_count=crash_count,
    )
    tx.pending_notifications.add(broker.BULK)  # another thread may claim the next due step
    return lease


def get_step_token(tx: Transaction, job_id: str) -> str | None:
    token: str | None = tx.fetch_scalar(sa.select(jobs.c.step_token).where(jobs.c.id == job_id))
    return token


def renew_step(tx: Transaction, lease: StepLease, *, lease_s: float) -> None:
    _update_leased_job(tx, lease, step_due_at=tx.now + timedelta(seconds=lease_s))


def release_step(tx: Transaction, lease: StepLease, *, due_in_s: float | None) -> None:
    """Release `lease`, and schedule the next step unless `due_in_s` is None."""
    due_at = None if due_in_s is None else tx.now + timedelta(seconds=due_in_s)
    _update_leased_job(tx, lease, step_token=None, step_due_at=due_at, step_crash_count=0)


def _update_leased_job(tx: Transaction, lease: StepLease, **values: Any) -> None:
    tx.execute(sa.update(jobs).filter_by(id=lease.job.id, step_token=lease.token).values(values))


def _is_retrying_crashed_step(tx: Transaction) -> bool:
    query = sa.select(jobs.c.id).where(
        _IS_UNFINISHED,
        jobs.c.step_token.is_not(None),
        jobs.c.step_due_at > tx.now,
        jobs.c.step_crash_count > 1,
    )
    return tx.fetch_one(query.limit(1)) is not None
