"""Uploads for a source that the service cannot read: first a listing, then the files."""

import secrets
from collections.abc import Iterator, Mapping
from typing import IO

from pydantic import TypeAdapter, ValidationError

from captiond_core import storage_gc
from captiond_core.accounts.keys import Caller
from captiond_core.backends import LISTINGS_PREFIX, Backends
from captiond_core.db.connection import Transaction
from captiond_core.db.records import ItemRecord, JobRecord
from captiond_core.db.tables import ItemState, build_state_filter, items
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.entries import Entry
from captiond_core.jobs import fetch_stage, host_backoff, leases
from captiond_core.jobs import queries as job_queries
from captiond_core.jobs import state as job_state
from captiond_core.jobs.fetch_stage import FetchResult
from captiond_core.jobs.submit import NewItem
from captiond_core.schemas.items import ItemPage
from captiond_core.schemas.jobs import Phase
from captiond_core.validation import format_validation_error

_ENTRY_ADAPTER = TypeAdapter(Entry)
_CHUNK_BYTES = 2**22  # also the maximum line length; valid lines are much shorter


def get_upload_job(
    tx: Transaction, caller: Caller, job_id: str, *, lock: bool = False
) -> JobRecord:
    """Return the job. Raise `invalid_request` if it was submitted without a `sender`."""
    job = job_queries.get_job_record(tx, caller, job_id, lock=lock)
    if not (job.bulk and job.bulk.client_hostname):
        raise CaptiondError(ErrorCode.INVALID_REQUEST, "This job was started without a `sender`.")
    return job


def accept_listing(backends: Backends, caller: Caller, job_id: str, listing: IO[bytes]) -> None:
    """Store `listing` and start the scan. Idempotent: it is ignored in any later phase."""
    listing_key = f"{LISTINGS_PREFIX}/{secrets.token_hex(12)}"
    backends.storage.put(listing_key, listing, durable=True)
    with backends.begin_write() as tx:
        bulk = get_upload_job(tx, caller, job_id, lock=True).require_bulk()
        if bulk.phase == Phase.LISTING:
            job_state.enter_phase(tx, job_id, Phase.SCANNING, listing_key=listing_key)
        # The garbage collector keeps whichever key is still the job's `listing_key`.
        storage_gc.schedule_deletion(tx, filter(None, [listing_key, bulk.listing_key]))


def read_listing(backends: Backends, listing_key: str) -> Iterator[Entry]:
    offset = 0
    partial_line = b""
    while chunk := backends.storage.get(listing_key, (offset, offset + _CHUNK_BYTES)):
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        yield from map(_parse_entry, filter(bytes.strip, lines))
        offset += len(chunk)
        if len(partial_line) > _CHUNK_BYTES:
            raise CaptiondError(
                ErrorCode.INVALID_LIST, f"A line of the listing exceeds {_CHUNK_BYTES:,} bytes."
            )
    if chunk is None:
        raise CaptiondError(
            ErrorCode.SOURCE_UNAVAILABLE, "The listing is missing from storage. Upload it again."
        )
    if partial_line.strip():
        yield _parse_entry(partial_line)


def list_waiting_items(
    tx: Transaction, caller: Caller, job_id: str, *, limit: int, start_position: int
) -> ItemPage:
    """Return a page of the items whose files have not been uploaded."""
    return job_queries.list_items(
        tx, caller, job_id, limit=limit, start_position=start_position, status=ItemState.WAITING
    )


def accept_files(
    tx: Transaction, caller: Caller, job_id: str, uploads: Mapping[int, NewItem]
) -> None:
    """Record `uploads`, keyed by position, as fetch results. Ignore items that are not waiting."""
    job = get_upload_job(tx, caller, job_id, lock=True)
    lease = leases.Lease(tx.now)
    item_filters = (
        build_state_filter(ItemState.WAITING),
        items.c.host == host_backoff.CLIENT_UPLOAD_HOST,
        items.c.position.in_(uploads),
    )
    leases.claim_items(tx, lease, job, *item_filters, limit=len(uploads))
    results = [_to_fetch_result(item, uploads[item.position]) for item in lease.items]
    fetch_stage.record_results(tx, lease, results)


def _to_fetch_result(item: ItemRecord, upload: NewItem) -> FetchResult:
    if upload.error:
        return FetchResult(item, fetch_ms=0, error=upload.error)
    return FetchResult(item, fetch_ms=0, sha256=upload.sha256, object_key=upload.object_key)


def _parse_entry(line: bytes) -> Entry:
    try:
        return _ENTRY_ADAPTER.validate_json(line)
    except ValidationError as error:
        field_error = format_validation_error(error.errors()[0])
        raise CaptiondError(
            ErrorCode.INVALID_LIST, f"A line of the listing is invalid: {field_error}"
        ) from None
