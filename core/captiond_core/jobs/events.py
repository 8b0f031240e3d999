"""Webhook events for changes to jobs and items."""

from collections.abc import Sequence

from more_itertools import chunked

from captiond_core.accounts.keys import Caller
from captiond_core.db.connection import Transaction
from captiond_core.db.records import JobRecord
from captiond_core.jobs import queries as job_queries
from captiond_core.schemas.items import Item
from captiond_core.schemas.jobs import EventType, JobStatus
from captiond_core.schemas.webhooks import Event, EventData
from captiond_core.webhooks import deliveries, endpoints

MAX_ITEMS_PER_EVENT = 100
_FINAL_EVENT_TYPES: dict[JobStatus | None, EventType] = {
    JobStatus.COMPLETED: "job.completed",
    JobStatus.CANCELLED: "job.cancelled",
}


def emit_job_events(
    tx: Transaction,
    job: JobRecord,
    *,
    finalized_positions: Sequence[int],
    final_status: JobStatus | None,
) -> None:
    """Emit `items.settled` for `finalized_positions`, then the event for `final_status`."""
    event_types: list[EventType] = ["items.settled"] if finalized_positions else []
    final_event_type = _FINAL_EVENT_TYPES.get(final_status)
    if final_event_type:
        event_types.append(final_event_type)
    receivers = endpoints.get_receivers_by_event_type(tx, job, event_types, owner_id=job.owner_id)
    if not receivers:
        return
    job_event_data = _build_event_data(tx, job)

    def emit_event(event_type: EventType, items: list[Item] | None) -> None:
        event_data = job_event_data.model_copy(update={"items": items})
        event = Event(type=event_type, timestamp=tx.now, data=event_data)
        deliveries.record_event(tx, event, receivers[event_type])

    if "items.settled" in receivers:
        for positions in chunked(sorted(finalized_positions), MAX_ITEMS_PER_EVENT):
            emit_event("items.settled", job_queries.get_items_by_position(tx, job.id, positions))
    if final_event_type and final_event_type in receivers:
        is_small_job = job.total <= MAX_ITEMS_PER_EVENT
        all_items = job_queries.get_items_by_position(tx, job.id, None) if is_small_job else None
        emit_event(final_event_type, all_items)


def emit_item_updated_events(
    tx: Transaction, owner_id: int, job: JobRecord | None, items: list[Item]
) -> None:
    """Emit `item.updated` for a locked job's items. `job` is None for a deleted job's files."""
    receivers = endpoints.get_receivers_by_event_type(tx, job, ["item.updated"], owner_id=owner_id)
    if not receivers:
        return
    job_event_data = _build_event_data(tx, job) if job else EventData()
    for chunk in chunked(items, MAX_ITEMS_PER_EVENT):
        event_data = job_event_data.model_copy(update={"items": chunk})
        event = Event(type="item.updated", timestamp=tx.now, data=event_data)
        deliveries.record_event(tx, event, receivers["item.updated"])


def _build_event_data(tx: Transaction, job: JobRecord) -> EventData:
    current_job = job_queries.get_job(tx, Caller(job.owner_id, admin=False), job.id)
    return EventData(job=current_job, items_url=f"{job.base_url}/v1/jobs/{job.id}/items")
