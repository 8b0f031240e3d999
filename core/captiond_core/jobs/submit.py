"""Validating and inserting new jobs and items."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
import structlog
from more_itertools import chunked
from pydantic_core import to_json

from captiond_core.accounts.keys import Caller
from captiond_core.backends import UPLOADS_PREFIX, Backends
from captiond_core.db import batch as db_batch
from captiond_core.db.connection import Transaction, Values
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import ItemState, items, jobs
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.http.address_policy import MAX_URL_CHARS, parse_url
from captiond_core.ids import generate_id
from captiond_core.jobs import quota
from captiond_core.jobs import state as job_state
from captiond_core.schemas.capabilities import get_required_capabilities
from captiond_core.schemas.jobs import DEFAULT_EVENTS, ImageRequest, JobFields, JobStatus
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings
from captiond_core.webhooks.endpoints import validate_webhook_url
from captiond_core.workers.registry import WorkerRegistry

log = structlog.get_logger()


@dataclass(slots=True)
class NewItem:
    """A URL (with `host`), an upload (with `object_key`) or a rejected item (with `error`)."""

    source: str
    custom_id: str | None = None
    options: Options | None = None
    host: str | None = None
    object_key: str | None = None
    sha256: str | None = None
    error: CaptiondError | None = None

    @classmethod
    def from_url(cls, image: ImageRequest) -> "NewItem":
        item = cls(image.url[:MAX_URL_CHARS], image.custom_id, image.options)
        try:
            item.host = parse_url(image.url).host_and_port
        except CaptiondError as error:
            item.error = error.with_traceback(None)
        return item


@dataclass(frozen=True, kw_only=True)
class Submission:
    job_id: str
    fields: JobFields
    items: Sequence[NewItem]
    base_url: str  # the service URL that the request used
    interactive: bool = False


def generate_job_id() -> str:
    return generate_id("job")


def build_upload_key(job_id: str, position: int) -> str:
    return f"{UPLOADS_PREFIX}/{job_id}/{position}"


def build_too_many_items_error(settings: Settings) -> CaptiondError:
    return CaptiondError(
        ErrorCode.REQUEST_TOO_LARGE,
        f"A job accepts at most {settings.max_job_items:,} images (CAPTIOND_MAX_JOB_ITEMS).",
        field="images",
    )


def accept_job(
    backends: Backends, caller: Caller, submission: Submission, idempotency_key: str | None = None
) -> str:
    """Store the job and return its id, or the id of the existing job with `idempotency_key`."""
    settings = backends.settings
    fields = submission.fields
    item_rows, distinct_options = _build_item_rows(submission, _resolve_options(fields, settings))
    item_count = len(item_rows)
    job_row = build_job_row(
        fields, settings, owner_id=caller.owner_id, base_url=submission.base_url
    )
    job_row |= {
        "id": submission.job_id,
        "interactive": submission.interactive,
        "models": sorted({row["model"] for row in item_rows}),
        "idempotency_key": idempotency_key,
        "request_sha256": idempotency_key and _hash_request(fields, item_rows),
        "total": item_count,
        "pending": item_count,
    }
    with backends.begin_write() as tx:
        workers = WorkerRegistry(tx)
        for options in distinct_options:
            workers.validate_options(options, default_model=settings.model)
        job = insert_job(tx, job_row)
        if job is None:
            return get_replayed_job_id(tx, job_row)
        if item_count > db_batch.MAX_ROWS_PER_STATEMENT:  # check the quota before a large insert
            quota.check_quota(tx, settings, caller.owner_id, added_count=item_count)
        rejected_items = _insert_items(tx, job.id, item_rows)
        if not submission.interactive:
            quota.lock_and_check_quota(tx, settings, caller.owner_id, added_count=item_count)
        if rejected_items:
            job_state.record_finalized_items(tx, job, rejected_items)
    log.info("Job accepted", job_id=submission.job_id, items=item_count)
    return submission.job_id


def build_job_row(
    fields: JobFields,
    settings: Settings,
    *,
    owner_id: int,
    base_url: str,
    resolve_webhook: bool = True,
) -> dict[str, Any]:
    """Validate `fields` and return the column values that every new job has.

    With `resolve_webhook` this makes a DNS query, so call it outside any transaction.
    """
    _check_metadata_size(fields, settings)
    options = _resolve_options(fields, settings)
    return {
        "id": generate_job_id(),
        "owner_id": owner_id,
        "status": JobStatus.QUEUED,
        "options": options.model_dump(),
        "models": [options.model],
        "metadata": fields.metadata,
        **_build_webhook_values(fields, settings, resolve_host=resolve_webhook),
        "base_url": str(settings.public_url or base_url).rstrip("/"),
    }


def insert_job(tx: Transaction, job_row: dict[str, Any]) -> JobRecord | None:
    """Insert `job_row`. Return None if its idempotency key is already in use."""
    timestamp_names = ("created_at", "queued_at", "last_fetch_claim_at", "last_caption_claim_at")
    insert = tx.build_insert(jobs).values(job_row | dict.fromkeys(timestamp_names, tx.now))
    row = tx.fetch_one(insert.on_conflict_do_nothing().returning(jobs))
    return None if row is None else JobRecord.from_row(row)


def has_idempotency_key(tx: Transaction, owner_id: int, idempotency_key: str) -> bool:
    query = sa.select(jobs.c.id).filter_by(owner_id=owner_id, idempotency_key=idempotency_key)
    return tx.fetch_one(query) is not None


def get_replayed_job_id(tx: Transaction, job_row: Values) -> str:
    """Return the id of the job with the same idempotency key. Raise if its request differs."""
    criteria = {name: job_row[name] for name in ("owner_id", "idempotency_key", "request_sha256")}
    job_id = tx.fetch_scalar(sa.select(jobs.c.id).filter_by(**criteria))
    if job_id is None:
        raise CaptiondError(
            ErrorCode.IDEMPOTENCY_CONFLICT,
            "This idempotency key was already used for a different request.",
            field="Idempotency-Key",
        )
    return str(job_id)


def build_initial_state(host: str | None, error: CaptiondError | None) -> dict[str, Any]:
    """Return the columns of a new item that determine which stage handles it first."""
    state = ItemState.WAITING if host else ItemState.READY
    return {
        "host": host,
        "state": ItemState.FAILED if error else state,
        "error_code": error.code if error else None,
        "error_message": error.message if error else None,
    }


def append_items(
    tx: Transaction, job: JobRecord, item_rows: Sequence[dict[str, Any]], *, forced: bool
) -> None:
    """Add `item_rows` to a locked bulk job, setting their positions after its last item."""
    last_position = tx.fetch_scalar(
        sa.select(sa.func.max(items.c.position)).where(items.c.job_id == job.id)
    )
    first_position = 0 if last_position is None else last_position + 1
    for position, row in enumerate(item_rows, start=first_position):
        row["position"] = position
    rejected_items = _insert_items(tx, job.id, item_rows, forced=forced)
    job = job._replace(total=job.total + len(item_rows), pending=job.pending + len(item_rows))
    job_state.update_job(tx, job.id, total=job.total, pending=job.pending)
    if rejected_items:
        job_state.record_finalized_items(tx, job, rejected_items)


def _insert_items(
    tx: Transaction, job_id: str, item_rows: Sequence[Values], **common_values: Any
) -> list[job_state.FinalizedItem]:
    """Insert `item_rows` and notify their queues. Return the items that are already failed."""
    common_values |= {"job_id": job_id, "queued_at": tx.now}
    for chunk in chunked(item_rows, db_batch.MAX_ROWS_PER_STATEMENT):
        db_batch.insert_rows(tx, items, chunk, common_values=common_values)
    for host, model in {(row["host"], row["model"]) for row in item_rows if not row["error_code"]}:
        job_state.notify_item_queue(tx, host=host, model=model)
    return [
        job_state.FinalizedItem(row["position"], row["model"], row["error_code"])
        for row in item_rows
        if row["error_code"]
    ]


def _resolve_options(fields: JobFields, settings: Settings) -> Options:
    return Options(model=settings.model).apply_overrides(fields.options)


def _build_item_rows(
    submission: Submission, job_options: Options
) -> tuple[list[dict[str, Any]], list[Options]]:
    """Return the rows, and one `Options` per distinct model and set of required capabilities."""
    job_options_key = job_options.get_cache_key()
    job_capabilities = get_required_capabilities(job_options)
    rows = []
    distinct_options = {}
    for position, item in enumerate(submission.items):
        options = job_options.apply_overrides(item.options)
        capabilities = get_required_capabilities(options) if item.options else job_capabilities
        distinct_options[options.model, capabilities] = options
        rows.append(
            {
                "position": position,
                "custom_id": item.custom_id,
                "source": item.source,
                "model": options.model,
                "options": options.get_cache_key() if item.options else job_options_key,
                "object_key": item.object_key,
                "sha256": item.sha256,
                **build_initial_state(item.host, item.error),
            }
        )
    return rows, list(distinct_options.values())


def _hash_request(fields: JobFields, item_rows: Sequence[Values]) -> str:
    """Return a digest that is equal for equivalent requests, regardless of their JSON form."""
    item_values = [
        [row[name] for name in ("source", "custom_id", "model", "options", "sha256")]
        for row in item_rows
    ]
    metadata = json.dumps(fields.metadata, sort_keys=True)
    webhook_values = [fields.webhook_url, _get_webhook_events(fields)]
    return hashlib.sha256(to_json([webhook_values, metadata, item_values])).hexdigest()


def _build_webhook_values(
    fields: JobFields, settings: Settings, *, resolve_host: bool
) -> dict[str, Any]:
    if fields.webhook_url:
        if resolve_host:
            url = validate_webhook_url(fields.webhook_url, settings, field="webhook_url")
        else:
            url = parse_url(fields.webhook_url).url
        return {"webhook_url": url, "webhook_events": _get_webhook_events(fields)}
    if fields.webhook_events:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST, "This field requires `webhook_url`.", field="webhook_events"
        )
    return {"webhook_events": []}


def _get_webhook_events(fields: JobFields) -> list[str]:
    return sorted(set(fields.webhook_events or DEFAULT_EVENTS))


def _check_metadata_size(fields: JobFields, settings: Settings) -> None:
    if len(to_json(fields.metadata)) > settings.max_metadata_bytes:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST,
            f"The JSON exceeds {settings.max_metadata_bytes:,} bytes "
            "(CAPTIOND_MAX_METADATA_BYTES).",
            field="metadata",
        )
