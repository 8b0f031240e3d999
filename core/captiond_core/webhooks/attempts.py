"""Scheduling of delivery attempts: concurrency limits, claims and retries."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from http import HTTPStatus

import sqlalchemy as sa

from captiond_core import broker
from captiond_core.accounts import webhook_secrets
from captiond_core.db.batch import update_rows
from captiond_core.db.claims import has_due_rows, lock_due_rows
from captiond_core.db.connection import Row, Transaction
from captiond_core.db.tables import webhook_attempts, webhook_deliveries, webhook_endpoints
from captiond_core.errors import CaptiondError
from captiond_core.retry_policy import RetryPolicy
from captiond_core.schemas.webhooks import DeliveryStatus
from captiond_core.telemetry import metrics
from captiond_core.webhooks import endpoints
from captiond_core.webhooks.deliveries import TEST_EVENT_TYPE, select_ids_for_update

TIMEOUT_S = 15
RETRY_DELAYS_S = (5, 60, 600, 3600, 3 * 3600, 8 * 3600, 12 * 3600)
# The maximum number of attempts in flight for each value of these columns.
CONCURRENCY_LIMITS = {"path_key": 8, "host_key": 32, "owner_id": 256}
_CLAIM_TTL = timedelta(seconds=2 * TIMEOUT_S)
_RETRY_POLICY = RetryPolicy(  # between 0.8 and 1.2 times the nominal delay
    delays_s=[0.8 * delay_s for delay_s in RETRY_DELAYS_S],
    jitter=0.5,
    max_retry_after_s=RETRY_DELAYS_S[-1],
)

ConcurrencyKey = tuple[str, object]  # a column name and a value

_delivery = webhook_deliveries.c


@dataclass(frozen=True, kw_only=True)
class WebhookRequest:
    attempt_id: int
    delivery_id: str
    job_id: str | None
    endpoint_id: str | None
    event_type: str
    failure_count: int
    url: str = field(repr=False)
    body: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    secrets: list[str] = field(repr=False)


@dataclass(frozen=True)
class AttemptOutcome:
    request: WebhookRequest
    duration_ms: float
    status_code: int | None
    error: CaptiondError | None


def has_due_deliveries(tx: Transaction) -> bool:
    return has_due_rows(tx, _delivery.due_at)


def select_due_delivery_ids(tx: Transaction, *, limit: int) -> list[str]:
    """Return up to `limit` due deliveries within `CONCURRENCY_LIMITS`, oldest first.

    This is separate from `claim_deliveries` so that a long backlog is scanned without a lock.
    """
    columns = [_delivery[name] for name in CONCURRENCY_LIMITS]
    claimed_query = sa.select(_delivery.due_at, *columns).where(_delivery.attempt_id.is_not(None))
    in_flight_rows = [row for row in tx.fetch_all(claimed_query) if row.due_at > tx.now]
    active_counts = Counter(key for row in in_flight_rows for key in _get_concurrency_keys(row))
    saturated_keys = {
        key for row in in_flight_rows for key in _get_saturated_keys(row, active_counts)
    }
    capacity_filters = [
        column.not_in([value for name, value in saturated_keys if name == column.name])
        for column in columns
    ]
    query = sa.select(_delivery.id, *columns).where(_delivery.due_at <= tx.now, *capacity_filters)
    delivery_ids = []
    for row in tx.fetch_all(query.order_by(_delivery.due_at).limit(limit)):
        if not _get_saturated_keys(row, active_counts):
            delivery_ids.append(row.id)
            active_counts.update(_get_concurrency_keys(row))
    return delivery_ids


def _get_concurrency_keys(row: Row) -> list[ConcurrencyKey]:
    return [(name, getattr(row, name)) for name in CONCURRENCY_LIMITS]


def _get_saturated_keys(row: Row, active_counts: Counter[ConcurrencyKey]) -> list[ConcurrencyKey]:
    limits = CONCURRENCY_LIMITS
    # Half of an owner's limit is reserved for hosts that have no attempt in flight.
    if active_counts["owner_id", row.owner_id] >= limits["owner_id"] / 2:
        limits = limits | {"host_key": 1}
    return [key for key in _get_concurrency_keys(row) if active_counts[key] >= limits[key[0]]]


def claim_deliveries(tx: Transaction, delivery_ids: Sequence[str]) -> list[WebhookRequest]:
    """Insert an attempt for each of `delivery_ids` that no other worker has claimed."""
    query = (
        sa.select(webhook_deliveries, webhook_endpoints.c.headers)
        .outerjoin(webhook_endpoints)
        .where(_delivery.id.in_(delivery_ids))
        .order_by(_delivery.id)
    )
    rows = lock_due_rows(tx, query, _delivery.due_at)
    if not rows:
        return []
    inserted_attempts = tx.execute(
        sa.insert(webhook_attempts).returning(*webhook_attempts.c["delivery_id", "id"]),
        [{"delivery_id": row.id, "started_at": tx.now} for row in rows],
    )
    attempt_ids = {attempt.delivery_id: attempt.id for attempt in inserted_attempts}
    due_at = tx.now + _CLAIM_TTL
    claims = {row.id: {"attempt_id": attempt_ids[row.id], "due_at": due_at} for row in rows}
    update_rows(tx, webhook_deliveries, claims)
    secrets_by_owner = {
        owner_id: webhook_secrets.list_signing_secrets(tx, owner_id)
        for owner_id in {row.owner_id for row in rows}
    }
    # Notify again: the next query skips saturated keys, and may find other due deliveries.
    tx.pending_notifications.add(broker.DELIVER)
    return [
        WebhookRequest(
            attempt_id=attempt_ids[row.id],
            delivery_id=row.id,
            job_id=row.job_id,
            endpoint_id=row.endpoint_id,
            event_type=row.type,
            failure_count=row.failures,
            url=row.url,
            body=row.body,
            headers=row.headers or {},
            secrets=secrets_by_owner[row.owner_id],
        )
        for row in rows
    ]


def record_outcomes(tx: Transaction, outcomes: Sequence[AttemptOutcome]) -> None:
    """Record `outcomes`. A delivery is updated only if its `attempt_id` is still current."""
    disabled_by_endpoint = {
        outcome.request.endpoint_id: outcome.error is not None
        for outcome in outcomes
        if outcome.request.endpoint_id
        and (outcome.status_code == HTTPStatus.GONE or outcome.error is None)
    }
    for endpoint_id, is_disabled in sorted(disabled_by_endpoint.items()):
        endpoints.set_endpoint_disabled(tx, endpoint_id, disabled=is_disabled)
    attempt_values = {
        outcome.request.attempt_id: {
            "duration_ms": round(outcome.duration_ms, 1),
            "status_code": outcome.status_code,
            "error": outcome.error and outcome.error.message,
        }
        for outcome in outcomes
    }
    query = select_ids_for_update(_delivery.attempt_id.in_(attempt_values))
    current_attempt_ids = set(tx.execute(query.with_only_columns(_delivery.attempt_id)).scalars())
    delivery_values = {
        outcome.request.delivery_id: _apply_outcome(tx, outcome)
        for outcome in outcomes
        if outcome.request.attempt_id in current_attempt_ids
    }
    update_rows(tx, webhook_deliveries, delivery_values)
    update_rows(tx, webhook_attempts, attempt_values)


def _apply_outcome(tx: Transaction, outcome: AttemptOutcome) -> dict[str, object]:
    """Count `outcome` in the metrics, and return the delivery's new column values."""
    error = outcome.error
    failure_count = outcome.request.failure_count
    is_test = outcome.request.event_type == TEST_EVENT_TYPE
    due_at = None
    if error is None:
        status = DeliveryStatus.DELIVERED
    elif is_test or outcome.status_code == HTTPStatus.GONE or failure_count >= len(RETRY_DELAYS_S):
        status = DeliveryStatus.FAILED
    else:
        status = DeliveryStatus.PENDING
        due_at = tx.now + _RETRY_POLICY.get_delay(failure_count, retry_after_s=error.retry_after_s)
    if not is_test:
        metrics.WEBHOOK_ATTEMPTS.add(tx.metric_deltas, "failed" if error else "delivered")
        if status is DeliveryStatus.FAILED:
            metrics.WEBHOOKS_EXHAUSTED.add(tx.metric_deltas)
    if error is not None:
        failure_count += 1
    return {"status": status, "due_at": due_at, "failures": failure_count, "attempt_id": None}
