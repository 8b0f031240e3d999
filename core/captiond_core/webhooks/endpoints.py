"""Webhook receivers: a job's `webhook_url`, and its owner's registered endpoints."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import sqlalchemy as sa

from captiond_core.accounts.keys import Caller
from captiond_core.db.connection import Row, Transaction
from captiond_core.db.lookup import get_row_or_raise
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import webhook_endpoints
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.http.address_policy import filter_allowed_addresses, parse_url
from captiond_core.ids import generate_id
from captiond_core.schemas.webhooks import Endpoint, EndpointRequest
from captiond_core.settings import Settings

MAX_ENDPOINTS = 20

_endpoint = webhook_endpoints.c


@dataclass(frozen=True)
class Receiver:
    owner_id: int
    url: str
    endpoint_id: str | None = None
    disabled: bool = False
    is_job_webhook: bool = False


def validate_webhook_url(url: str, settings: Settings, *, field: str) -> str:
    """Return the normalized `url`. Raise if the address policy would reject a delivery to it."""
    try:
        url, host, _ = parse_url(url)
        with suppress(socket.gaierror):  # the name may resolve by the time the job finishes
            addresses = [str(address_info[4][0]) for address_info in socket.getaddrinfo(host, None)]
            filter_allowed_addresses(host, addresses, settings.allow_networks)
    except CaptiondError as error:
        raise CaptiondError(ErrorCode.INVALID_REQUEST, error.message, field=field) from None
    return url


def add_endpoint(tx: Transaction, caller: Caller, request: EndpointRequest) -> Endpoint:
    """Insert or update the endpoint at `request.url`, which must already be validated."""
    if "@" in urlsplit(request.url).netloc and "authorization" in map(str.lower, request.headers):
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST,
            "Authorization cannot be combined with credentials in the URL.",
            field="headers",
        )
    tx.acquire_advisory_lock(f"endpoints {caller.owner_id}")
    conditions = (_endpoint.owner_id == caller.owner_id, _endpoint.url == request.url)
    update_statement = (
        sa.update(webhook_endpoints)
        .where(*conditions)
        .values(**request.model_dump(), disabled=False)
    )
    if row := tx.fetch_one(update_statement.returning(webhook_endpoints)):
        return _to_endpoint(row)
    if len(list_endpoints(tx, caller)) >= MAX_ENDPOINTS:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST,
            f"An owner may have at most {MAX_ENDPOINTS} endpoints.",
            field="url",
        )
    insert_statement = sa.insert(webhook_endpoints).values(
        id=generate_id("hook"), owner_id=caller.owner_id, created_at=tx.now, **request.model_dump()
    )
    return _to_endpoint(tx.execute(insert_statement.returning(webhook_endpoints)).one())


def list_endpoints(tx: Transaction, caller: Caller) -> list[Endpoint]:
    return [_to_endpoint(row) for row in tx.fetch_all(_select_endpoints(caller.owner_id))]


def get_endpoint_receiver(
    tx: Transaction, caller: Caller, endpoint_id: str, *, lock_exclusively: bool = False
) -> Receiver:
    query = _select_endpoints(caller.owner_id).where(_endpoint.id == endpoint_id)
    query = query.with_for_update() if lock_exclusively else _add_key_share_lock(query)
    row = get_row_or_raise(tx, query, endpoint_id, id_prefix="hook", resource_name="endpoint")
    return Receiver(row.owner_id, row.url, row.id)


def get_url_receiver(tx: Transaction, caller: Caller, url: str) -> Receiver:
    """Return a receiver for `url`, linked to the caller's endpoint with that URL, if any."""
    endpoint = tx.fetch_one(
        _add_key_share_lock(_select_endpoints(caller.owner_id).where(_endpoint.url == url))
    )
    return Receiver(caller.owner_id, url, endpoint.id if endpoint else None)


def set_endpoint_disabled(tx: Transaction, endpoint_id: str, *, disabled: bool) -> None:
    conditions = (_endpoint.id == endpoint_id, _endpoint.disabled != disabled)
    tx.execute(sa.update(webhook_endpoints).where(*conditions).values(disabled=disabled))


def get_receivers_by_event_type(
    tx: Transaction, job: JobRecord | None, event_types: Sequence[str], *, owner_id: int
) -> dict[str, list[Receiver]]:
    """Return the subscribers of each event type, with one receiver per distinct URL."""
    # Skip the endpoints for a synchronous request, whose response contains the result.
    is_synchronous = job is not None and job.interactive and "item.updated" not in event_types
    endpoints = (
        [] if is_synchronous else tx.fetch_all(_add_key_share_lock(_select_endpoints(owner_id)))
    )
    receivers_by_event_type = {}
    for event_type in event_types:
        receivers_by_url = {
            row.url: Receiver(row.owner_id, row.url, row.id, row.disabled)
            for row in endpoints
            if event_type in row.events
        }
        if job is not None and job.webhook_url and event_type in job.webhook_events:
            endpoint_id = next((row.id for row in endpoints if row.url == job.webhook_url), None)
            receivers_by_url[job.webhook_url] = Receiver(
                job.owner_id, job.webhook_url, endpoint_id, is_job_webhook=True
            )
        if receivers_by_url:
            receivers_by_event_type[event_type] = list(receivers_by_url.values())
    return receivers_by_event_type


def _select_endpoints(owner_id: int) -> sa.Select[*tuple[object, ...]]:
    return sa.select(webhook_endpoints).where(_endpoint.owner_id == owner_id).order_by(_endpoint.id)


def _add_key_share_lock(query: sa.Select[*tuple[object, ...]]) -> sa.Select[*tuple[object, ...]]:
    """Add FOR KEY SHARE, which blocks deletion of the selected endpoints until the commit."""
    return query.with_for_update(read=True, key_share=True)


def _to_endpoint(row: Row) -> Endpoint:
    return Endpoint(**row._asdict(), header_names=list(row.headers))
