"""The webhook outbox. An event is inserted in the transaction that causes it."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import sqlalchemy as sa

from captiond_core import broker
from captiond_core.accounts.keys import Caller
from captiond_core.db.connection import Row, Transaction
from captiond_core.db.lookup import get_row_or_raise
from captiond_core.db.tables import jobs, webhook_attempts, webhook_deliveries, webhook_endpoints
from captiond_core.ids import generate_id
from captiond_core.schemas.webhooks import (
    Attempt,
    Delivery,
    DeliveryFilter,
    DeliveryPage,
    DeliveryStatus,
    DeliveryWithEvent,
    Event,
    EventData,
)
from captiond_core.webhooks.endpoints import Receiver, get_endpoint_receiver

TEST_EVENT_TYPE = "webhook.test"
_TEST_RETENTION = timedelta(days=7)

_delivery = webhook_deliveries.c
_SELECT_WITHOUT_BODY = sa.select(*(column for column in _delivery if column.name != "body"))


def record_event(tx: Transaction, event: Event, receivers: Sequence[Receiver]) -> list[str]:
    """Insert a delivery per receiver, as `FAILED` if it is disabled. Return the delivery ids."""
    common_values: dict[str, Any] = {
        "job_id": event.data.job and event.data.job.id,
        "type": event.type,
        "body": event.model_dump_json(),
        "created_at": tx.now,
    }
    rows = [common_values | _build_receiver_values(tx, receiver) for receiver in receivers]
    tx.execute(sa.insert(webhook_deliveries), rows)
    tx.pending_notifications.add(broker.DELIVER)
    return [row["id"] for row in rows]


def record_test_event(tx: Transaction, receiver: Receiver) -> str:
    event = Event(type="webhook.test", timestamp=tx.now, data=EventData(items=[]))
    return record_event(tx, event, [receiver])[0]


def prune_test_deliveries(tx: Transaction) -> None:
    is_expired = _delivery.created_at < tx.now - _TEST_RETENTION
    tx.execute(
        sa.delete(webhook_deliveries).where(
            _delivery.job_id.is_(None), is_expired, _delivery.due_at.is_(None)
        )
    )


def count_pending_deliveries(tx: Transaction) -> int:
    return int(tx.fetch_scalar(sa.select(sa.func.count()).where(_delivery.due_at.is_not(None))))


def select_ids_for_update(*conditions: sa.ColumnElement[bool]) -> sa.Select[str]:
    """Build a query that locks deliveries in id order. Run it before any multi-row change.

    A consistent lock order prevents deadlocks.
    """
    query = sa.select(_delivery.id).where(*conditions).order_by(_delivery.id)
    return query.with_for_update().correlate(None)


def lock_job_deliveries(tx: Transaction, job_id: str) -> None:
    tx.execute(select_ids_for_update(_delivery.job_id == job_id))


def delete_endpoint(tx: Transaction, caller: Caller, endpoint_id: str) -> None:
    get_endpoint_receiver(tx, caller, endpoint_id, lock_exclusively=True)
    endpoint_filter = _delivery.endpoint_id == endpoint_id
    tx.execute(select_ids_for_update(endpoint_filter))
    tx.execute(
        sa.update(webhook_deliveries)
        .where(endpoint_filter, _delivery.is_job_webhook)
        .values(endpoint_id=None)
    )
    tx.execute(sa.delete(webhook_endpoints).where(webhook_endpoints.c.id == endpoint_id))


def get_delivery(tx: Transaction, caller: Caller, delivery_id: str) -> DeliveryWithEvent:
    query = sa.select(webhook_deliveries).where(
        _delivery.id == delivery_id, caller.build_owner_filter(_delivery.owner_id)
    )
    row = get_row_or_raise(tx, query, delivery_id, id_prefix="evt", resource_name="delivery")
    return DeliveryWithEvent(**vars(_build_deliveries(tx, [row])[0]), event=json.loads(row.body))


def list_deliveries(
    tx: Transaction, caller: Caller, filters: DeliveryFilter, *, limit: int, before_id: str | None
) -> DeliveryPage:
    query = _SELECT_WITHOUT_BODY.where(
        caller.build_owner_filter(_delivery.owner_id), *_build_conditions(filters)
    )
    if before_id is not None:
        query = query.where(_delivery.id < before_id)
    rows = tx.fetch_all(query.order_by(_delivery.id.desc()).limit(limit + 1))
    next_cursor = rows[limit - 1].id if len(rows) > limit else None
    return DeliveryPage(deliveries=_build_deliveries(tx, rows[:limit]), next_cursor=next_cursor)


def redeliver_event(tx: Transaction, caller: Caller, delivery_id: str) -> DeliveryWithEvent:
    get_delivery(tx, caller, delivery_id)
    _reschedule_deliveries(tx, _delivery.id == delivery_id)
    return get_delivery(tx, caller, delivery_id)


def redeliver_events(tx: Transaction, caller: Caller, filters: DeliveryFilter) -> int:
    """Redeliver only the caller's events, so that an admin cannot flood other receivers."""
    owner_filter = _delivery.owner_id == caller.owner_id
    return _reschedule_deliveries(
        tx, owner_filter, _delivery.type != TEST_EVENT_TYPE, *_build_conditions(filters)
    )


def _reschedule_deliveries(tx: Transaction, *conditions: sa.ColumnElement[bool]) -> int:
    tx.pending_notifications.add(broker.DELIVER)
    values = {"status": DeliveryStatus.PENDING, "failures": 0, "due_at": tx.now, "attempt_id": None}
    id_filter = _delivery.id.in_(select_ids_for_update(*conditions))
    return tx.execute(sa.update(webhook_deliveries).where(id_filter).values(values)).rowcount


def _build_conditions(filters: DeliveryFilter) -> list[sa.ColumnElement[bool]]:
    exact_values = filters.model_dump(
        include={"status", "job_id", "endpoint_id"}, exclude_none=True
    )
    conditions = [_delivery[name] == value for name, value in exact_values.items()]
    if filters.since:
        conditions.append(_delivery.created_at >= filters.since)
    return conditions


def _build_receiver_values(tx: Transaction, receiver: Receiver) -> dict[str, Any]:
    url = urlsplit(receiver.url)
    owner_and_host = f"{receiver.owner_id} {url.netloc.rpartition('@')[2]}"
    return {
        "id": generate_id("evt"),
        "owner_id": receiver.owner_id,
        "endpoint_id": receiver.endpoint_id,
        "is_job_webhook": receiver.is_job_webhook,
        "url": receiver.url,
        "host_key": _hash_concurrency_key(owner_and_host),
        "path_key": _hash_concurrency_key(owner_and_host + url.path),
        "status": DeliveryStatus.FAILED if receiver.disabled else DeliveryStatus.PENDING,
        "due_at": None if receiver.disabled else tx.now,
    }


def _hash_concurrency_key(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _build_deliveries(tx: Transaction, rows: Sequence[Row]) -> list[Delivery]:
    attempts_by_delivery = defaultdict(list)
    query = sa.select(webhook_attempts).order_by(webhook_attempts.c.id)
    for attempt in tx.fetch_all(
        query.where(webhook_attempts.c.delivery_id.in_([row.id for row in rows]))
    ):
        attempts_by_delivery[attempt.delivery_id].append(Attempt(**attempt._asdict()))
    return [
        Delivery(**row._asdict(), next_attempt_at=row.due_at, attempts=attempts_by_delivery[row.id])
        for row in rows
    ]


# A filter for queries on `jobs`.
JOB_HAS_PENDING_DELIVERY = sa.exists().where(
    webhook_deliveries.c.job_id == jobs.c.id, webhook_deliveries.c.due_at.is_not(None)
)
