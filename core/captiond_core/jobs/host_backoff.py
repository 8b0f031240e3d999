"""Per-host backoff, and detection of hosts that are down."""

from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from captiond_core.db.connection import Transaction
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import ItemState, build_item_exists_filter, host_backoffs, items, jobs

# Pseudo-hosts for the files of bulk jobs, like s3://BUCKET. A web host's name has no slash.
LOCAL_FILE_HOST = "file://"
CLIENT_UPLOAD_HOST = "client://"

# Without this limit, every URL on a failing host would exhaust its retries, possibly for weeks.
MAX_FAILURE_DURATION = timedelta(minutes=10)
_MIN_FAILURE_COUNT = 20

_columns = host_backoffs.c
_BLOCKING_BACKOFFS = (
    sa.select(jobs.c.id, _columns.host, _columns.backoff_until)
    .join_from(jobs, host_backoffs, _columns.owner_id == jobs.c.owner_id)
    .where(
        jobs.c.id.in_(sa.bindparam("job_ids")),
        _columns.backoff_until > sa.bindparam("now"),
        build_item_exists_filter(
            ItemState.WAITING, items.c.job_id == jobs.c.id, items.c.host == _columns.host
        ),
    )
)


class Backoff(NamedTuple):
    host: str
    expires_at: datetime


def is_web_host(host: str | None) -> bool:
    return host is not None and "/" not in host


def record_failures(
    tx: Transaction,
    job: JobRecord,
    host: str,
    *,
    failure_count: int,
    backoff_until: datetime | None,
) -> bool:
    """Record retryable failures. Return whether `host` is now considered down for `job`."""
    backoff_values = {"backoff_until": backoff_until} if backoff_until else {}
    insert = tx.build_insert(host_backoffs).values(
        job_id=job.id,
        host=host,
        owner_id=job.owner_id,
        failures=failure_count,
        failing_since=tx.now,
        **backoff_values,
    )
    upsert = insert.on_conflict_do_update(
        index_elements=["job_id", "host"],
        set_={
            "failures": _columns.failures + failure_count,
            "failing_since": sa.case((_columns.failures > 0, _columns.failing_since), else_=tx.now),
            **backoff_values,
        },
    )
    row = tx.execute(upsert.returning(_columns.failures, _columns.failing_since)).one()
    return bool(
        row.failures >= _MIN_FAILURE_COUNT and tx.now - row.failing_since >= MAX_FAILURE_DURATION
    )


def record_success(tx: Transaction, job_id: str, host: str) -> None:
    tx.execute(sa.update(host_backoffs).filter_by(job_id=job_id, host=host).values(failures=0))


def is_host_healthy(tx: Transaction, job_id: str, host: str) -> bool:
    """Return whether the job has no consecutive failures and no `backoff_until` for `host`."""
    is_unhealthy = sa.exists().where(
        _columns.job_id == job_id,
        _columns.host == host,
        (_columns.failures > 0) | _columns.backoff_until.is_not(None),
    )
    return not tx.fetch_scalar(sa.select(is_unhealthy))


def delete_job_backoffs(tx: Transaction, job_id: str) -> None:
    tx.execute(sa.delete(host_backoffs).where(_columns.job_id == job_id))


def select_backed_off_hosts(
    tx: Transaction, owner_id: int | sa.ColumnElement[int]
) -> sa.Select[str]:
    """Select the hosts in backoff for `owner_id`. A backoff never delays another owner."""
    return sa.select(_columns.host).where(
        _columns.owner_id == owner_id, _columns.backoff_until > tx.now
    )


def get_blocking_backoffs(tx: Transaction, job_ids: list[str]) -> dict[str, Backoff]:
    """Return, by job id, a backoff that delays at least one of the job's items."""
    rows = tx.fetch_all(_BLOCKING_BACKOFFS, job_ids=job_ids, now=tx.now)
    return {job_id: Backoff(host, backoff_until) for job_id, host, backoff_until in rows}
