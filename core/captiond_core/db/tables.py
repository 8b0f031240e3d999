"""The schema. A change here needs a revision in `captiond_migrations`."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

import sqlalchemy as sa


class ItemState(StrEnum):
    WAITING = "waiting"  # to be fetched
    READY = "ready"  # in storage, to be captioned
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Timestamp(sa.TypeDecorator[datetime]):
    """A timezone-aware datetime in UTC. SQLite stores no time zone."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Any) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


class AnyText(sa.TypeDecorator[str]):
    """Untrusted text. PostgreSQL cannot store NUL, so NUL is escaped with a noncharacter."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value and value.replace("\uffff", "\uffff1").replace("\0", "\uffff0")

    def process_result_value(self, value: str | None, dialect: Any) -> str | None:
        return value and value.replace("\uffff0", "\0").replace("\uffff1", "\uffff")


Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")  # SQLite autoincrements only INTEGER

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)


def _define_required_column(name: str, *args: Any, **kwargs: Any) -> sa.Column[Any]:
    return sa.Column(name, *args, nullable=False, **kwargs)


def _define_counter(name: str) -> sa.Column[int]:
    return _define_required_column(name, sa.Integer, server_default="0")


def _define_flag(name: str) -> sa.Column[bool]:
    # "0" is false in both SQLite and PostgreSQL.
    return _define_required_column(name, sa.Boolean, server_default="0")


def _define_partial_index(name: str, *columns: str, where: str) -> sa.Index:
    return sa.Index(name, *columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


_IS_CORRECTED = "correction_id IS NOT NULL"

installation = sa.Table(  # one row
    "installation", metadata, sa.Column("id", sa.Text, primary_key=True)
)

owners = sa.Table(
    "owners",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    _define_required_column("name", sa.Text, unique=True),
    _define_required_column("webhook_secret", sa.Text),
)

retired_secrets = sa.Table(
    "retired_secrets",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    _define_required_column("owner_id", sa.ForeignKey("owners.id"), index=True),
    _define_required_column("secret", sa.Text),
    _define_required_column("expires_at", Timestamp),  # until then, `secret` also signs webhooks
)

api_keys = sa.Table(
    "api_keys",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _define_required_column("owner_id", sa.ForeignKey("owners.id")),
    _define_required_column("sha256", sa.Text, unique=True),
    _define_flag("admin"),
    _define_flag("from_setting"),
    _define_required_column("created_at", Timestamp),
    sa.Column("revoked_at", Timestamp),
)

sources = sa.Table(
    "sources",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _define_required_column("owner_id", sa.ForeignKey("owners.id")),
    # A digest, because `location` may be too long to index.
    _define_required_column("key", sa.LargeBinary),
    _define_required_column("location", AnyText),
    sa.Column("hostname", sa.Text),  # the client's host, for an uploaded source
    _define_required_column("mounts", sa.JSON),  # the mount points found inside the source
    sa.Column("scanned_at", Timestamp),
    _define_required_column("former_locations", sa.JSON, server_default="[]"),  # oldest first
    sa.UniqueConstraint("owner_id", "key"),
)

schedules = sa.Table(
    "schedules",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _define_required_column("owner_id", sa.ForeignKey("owners.id")),
    _define_required_column("request", sa.JSON),
    _define_required_column("source_type", sa.Text),
    _define_required_column("base_url", sa.Text),
    sa.Column("next_run_at", Timestamp),  # null while paused
    sa.Column("last_run_at", Timestamp),
    sa.Column("last_job_id", sa.Text),
    sa.Column("last_skipped_at", Timestamp),
    sa.Column("last_error", AnyText),
    _define_required_column("created_at", Timestamp),
)

sessions = sa.Table(
    "sessions",
    metadata,
    sa.Column("digest", sa.LargeBinary, primary_key=True),
    _define_required_column("key_id", sa.ForeignKey("api_keys.id", ondelete="CASCADE")),
    _define_required_column("expires_at", Timestamp),
)

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),  # sorts by time of creation
    _define_required_column("owner_id", sa.ForeignKey("owners.id")),
    _define_required_column("status", sa.Text),
    _define_flag("interactive"),  # a client waits synchronously for the result
    _define_required_column("options", sa.JSON),
    _define_required_column("models", sa.JSON),  # the models of all its items
    _define_required_column("metadata", sa.JSON),
    sa.Column("webhook_url", sa.Text),
    _define_required_column("webhook_events", sa.JSON),
    _define_required_column("base_url", sa.Text),  # the service URL for links in webhooks
    sa.Column("idempotency_key", AnyText),
    sa.Column("request_sha256", sa.Text),
    *map(_define_counter, ("total", "pending", "succeeded", "failed", "cancelled", "skipped")),
    _define_required_column("created_at", Timestamp),
    _define_required_column("queued_at", Timestamp),  # reset by a retry or a resume
    sa.Column("started_at", Timestamp),
    sa.Column("finished_at", Timestamp),
    # Round-robin state: the least recently served job, then its next host by name.
    _define_required_column("last_fetch_claim_at", Timestamp),
    _define_required_column("last_caption_claim_at", Timestamp),
    _define_required_column("last_host", sa.Text, server_default=""),
    # Inputs to `eta_seconds` and `waiting_reason`.
    sa.Column("progressed_at", Timestamp),
    sa.Column("seconds_per_item", sa.Double),
    sa.Column("retry_at", Timestamp),
    sa.Column("paused_by", sa.Text),  # "user" or "window"
    # The remaining columns are for bulk jobs.
    sa.Column("source_id", sa.ForeignKey("sources.id")),
    sa.Column("schedule_id", sa.Text),
    sa.Column("spec", sa.JSON),
    sa.Column("phase", sa.Text),
    _define_flag("quota_exempt"),  # started by an admin or a schedule
    _define_flag("uploaded"),  # the client uploads the files; no worker fetches them
    sa.Column("listing_key", sa.Text),
    sa.Column("report", sa.JSON),
    sa.Column("error_code", sa.Text),
    sa.Column("error_message", AnyText),
    sa.Column("window_transition_at", Timestamp),
    # When the next step is due or, while a step runs, when its lease expires.
    sa.Column("step_due_at", Timestamp),
    sa.Column("step_token", sa.Text),
    _define_counter("step_crash_count"),  # consecutive step leases that expired
    _define_counter("sidecar_cursor"),  # the items before this position have their sidecars
    _define_partial_index("ix_jobs_source", "source_id", where="source_id IS NOT NULL"),
    sa.UniqueConstraint("owner_id", "idempotency_key"),
    sa.Index(None, "owner_id", "id"),
    sa.Index(None, "finished_at"),
    sa.Index(None, "interactive", "created_at"),
)

images = sa.Table(
    "images",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    _define_required_column("owner_id", sa.ForeignKey("owners.id")),
    _define_required_column("sha256", sa.Text),
    _define_required_column("width", sa.Integer),
    _define_required_column("height", sa.Integer),
    _define_required_column("thumbnail", sa.LargeBinary),
    # Equal for files that differ only in metadata. Null if the image was stored by schema 0002.
    sa.Column("pixel_digest", sa.Text, index=True),
    sa.UniqueConstraint("owner_id", "sha256"),
)

captions = sa.Table(
    "captions",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    _define_required_column("image_id", sa.ForeignKey("images.id")),
    _define_required_column("revision", sa.Text),
    _define_required_column("engine_build", sa.Text),
    _define_required_column("options", sa.Text),  # a digest of the options
    _define_required_column("prompt_digest", sa.Text),  # a digest of the task and context
    _define_required_column("text", sa.Text),
    _define_required_column("confidence", sa.Double),
    _define_flag("truncated"),
    sa.Column("details", sa.JSON(none_as_null=True)),  # `CaptionDetails`
    _define_required_column("created_at", Timestamp),
    sa.UniqueConstraint(
        "image_id",
        "revision",
        "engine_build",
        "options",
        name="uq_captions_image_id_revision_recipe_options",
    ),
)

corrections = sa.Table(
    "corrections",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    _define_required_column("image_id", sa.ForeignKey("images.id"), index=True),
    sa.Column("pixel_digest", sa.Text, index=True),  # null until computed: see `images`
    _define_required_column("prompt_digest", sa.Text),  # copied from the reviewed caption
    _define_required_column("task", sa.Text),  # `Options.get_task_key`
    # The file or list row that was reviewed. No foreign key, as `files` refers to this table.
    sa.Column("file_id", Serial, index=True),
    _define_required_column("text", sa.Text),
    _define_required_column("reviewed_at", Timestamp),
)

originals = sa.Table(  # the source bytes of reviewed images
    "originals",
    metadata,
    sa.Column("image_id", sa.ForeignKey("images.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("object_key", sa.Text, index=True),
    sa.Column("suffix", sa.Text),
    sa.Column("due_at", Timestamp, index=True),  # null unless a fetch is pending
    _define_counter("attempts"),
    sa.Column("last_error", AnyText),
)

files = sa.Table(  # the entries of sources: files, objects and list rows
    "files",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    _define_required_column("source_id", sa.ForeignKey("sources.id")),
    _define_required_column("key", sa.LargeBinary),  # a digest that is unique within the source
    # Values from the last scan.
    _define_required_column("source", AnyText),
    _define_required_column("fingerprint", sa.Text),
    _define_required_column("rank", sa.BigInteger),
    sa.Column("custom_id", AnyText),
    sa.Column("context", AnyText),
    sa.Column("row_options", sa.Text),  # JSON: a list row's option overrides
    _define_flag("is_missing"),
    sa.Column("job_id", sa.Text),  # the last job that set `needs_item`
    _define_flag("needs_item"),  # `job_id` has not created the file's item yet
    # The last successful result, and the error of any later attempt.
    _define_flag("is_result_current"),  # the last attempt was for this `fingerprint`
    _define_flag("is_caption_stale"),  # the file changed after its caption, and then failed
    sa.Column("caption_id", sa.ForeignKey("captions.id")),
    sa.Column("correction_id", sa.ForeignKey("corrections.id")),
    sa.Column("final_url", AnyText),
    sa.Column("model", sa.Text),
    _define_flag("is_model_explicit"),
    sa.Column("options", sa.Text),
    sa.Column("error_code", sa.Text),
    sa.Column("error_message", AnyText),
    sa.UniqueConstraint("source_id", "key"),
    sa.Index(None, "source_id", "id"),
    sa.Index(None, "source_id", "rank", "id"),
    _define_partial_index("ix_files_correction", "correction_id", where=_IS_CORRECTED),
    _define_partial_index("ix_files_caption", "caption_id", where="caption_id IS NOT NULL"),
    sqlite_autoincrement=True,  # these ids are public, so they must never be reused
)

output_digests = sa.Table(  # identify generated text in sidecars and manifests
    "output_digests",
    metadata,
    sa.Column("owner_id", sa.ForeignKey("owners.id"), primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    _define_required_column("digests", sa.Text),  # separated by spaces
)

items = sa.Table(
    "items",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    _define_required_column("job_id", sa.ForeignKey("jobs.id", ondelete="CASCADE")),
    _define_required_column("position", sa.Integer),
    sa.Column("custom_id", AnyText),
    _define_required_column("source", AnyText),
    sa.Column("host", sa.Text),  # HOST[:PORT]; null for a direct upload or an invalid URL
    sa.Column("file_id", sa.ForeignKey("files.id")),
    # The file's `caption_id` at enqueue time. Garbage-collected when the job is deleted.
    sa.Column("previous_caption_id", Serial),
    _define_flag("forced"),  # bypass the cache
    _define_required_column("model", sa.Text),
    _define_required_column("options", sa.Text),
    _define_required_column("state", sa.Text),
    _define_required_column("queued_at", Timestamp),
    sa.Column("lease", sa.Text),
    sa.Column("retry_at", Timestamp),
    _define_counter("fetch_attempts"),
    _define_counter("read_failure_count"),
    _define_flag("run_isolated"),  # set after a crash: run in a batch of one
    _define_counter("crash_count"),  # crashes in a batch of one
    _define_counter("crash_reset_count"),  # resets of `crash_count` after a late commit
    sa.Column("object_key", sa.Text),
    # The item's byte range, if the object holds several images.
    sa.Column("object_start", sa.Integer),
    sa.Column("object_stop", sa.Integer),
    sa.Column("sha256", sa.Text),
    sa.Column("final_url", AnyText),
    sa.Column("caption_id", sa.ForeignKey("captions.id")),
    sa.Column("correction_id", sa.ForeignKey("corrections.id")),
    _define_flag("cached"),
    sa.Column("error_code", sa.Text),
    sa.Column("error_message", AnyText),
    *(
        sa.Column(f"{stage}_ms", sa.Double)
        for stage in ("queue", "fetch", "decode", "inference", "total")
    ),
    sa.UniqueConstraint("job_id", "position"),
    _define_partial_index(
        "ix_items_waiting", "job_id", "host", "position", where="state = 'waiting'"
    ),
    _define_partial_index("ix_items_ready", "job_id", "model", "position", where="state = 'ready'"),
    _define_partial_index("ix_items_leased", "lease", where="lease IS NOT NULL"),
    _define_partial_index("ix_items_object", "object_key", where="object_key IS NOT NULL"),
    _define_partial_index("ix_items_file", "file_id", "job_id", where="file_id IS NOT NULL"),
    _define_partial_index("ix_items_correction", "correction_id", where=_IS_CORRECTED),
    _define_partial_index("ix_items_caption", "caption_id", where="caption_id IS NOT NULL"),
)

_AWAITS_REVIEW = "confidence IS NOT NULL AND NOT reviewed AND NOT hidden"

results = sa.Table(  # denormalized for search; a migration adds the full-text index
    "results",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    _define_required_column("owner_id", Serial),
    _define_required_column("job_id", sa.Text),  # no foreign key: a file's result outlives its job
    sa.Column("item_id", sa.ForeignKey("items.id", ondelete="SET NULL"), index=True),
    sa.Column("file_id", sa.ForeignKey("files.id", ondelete="CASCADE")),
    sa.Column("caption_id", sa.ForeignKey("captions.id")),  # null for a failure
    sa.Column("correction_id", sa.ForeignKey("corrections.id")),
    _define_required_column("model", sa.Text),
    sa.Column("confidence", sa.Double),
    _define_flag("reviewed"),
    _define_flag("hidden"),  # the file is missing
    _define_required_column("settled_at", Timestamp),
    sa.Column("text", sa.Text),  # the correction, or else the caption
    sa.Index(None, "owner_id", "id"),
    sa.Index(None, "job_id", "id"),
    sa.Index(None, "caption_id", "id"),
    sa.Index(None, "model", "id"),
    sa.Index(None, "confidence"),
    _define_partial_index("ix_results_correction", "correction_id", where=_IS_CORRECTED),
    _define_partial_index("ix_results_file", "file_id", where="file_id IS NOT NULL"),
    _define_partial_index("ix_results_reviewed", "id", "job_id", where="reviewed"),
    _define_partial_index("ix_results_to_review", "confidence", "id", where=_AWAITS_REVIEW),
    _define_partial_index(
        "ix_results_own_to_review", "owner_id", "confidence", "id", where=_AWAITS_REVIEW
    ),
    sqlite_autoincrement=True,  # ids are cursors
)
# SQLite uses a partial index only if the query repeats its condition verbatim.
AWAITS_REVIEW = sa.text(_AWAITS_REVIEW)
IS_REVIEWED = sa.text("results.reviewed")

item_counts_by_minute = sa.Table(  # finalized items of the last two days
    "item_counts_by_minute",
    metadata,
    sa.Column("minute", sa.Integer, primary_key=True, autoincrement=False),  # since the epoch
    sa.Column("job_id", sa.Text, primary_key=True),
    sa.Column("error_code", sa.Text, primary_key=True),  # empty for successes
    _define_required_column("owner_id", Serial),
    _define_counter("count"),
)

leases = sa.Table(
    "leases",
    metadata,
    sa.Column("token", sa.Text, primary_key=True),
    _define_required_column("holder", sa.Text),  # HOST:PID, for the log
    _define_required_column("size", sa.Integer),
    _define_required_column("expires_at", Timestamp),
    # For fetching only.
    sa.Column("job_id", sa.Text),
    sa.Column("host", sa.Text),
)

host_backoffs = sa.Table(
    "host_backoffs",
    metadata,
    sa.Column("job_id", sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("host", sa.Text, primary_key=True),
    _define_required_column("owner_id", Serial),
    _define_counter("failures"),  # consecutive retryable failures
    _define_required_column("failing_since", Timestamp),
    sa.Column("backoff_until", Timestamp),
    sa.Index(None, "owner_id", "backoff_until"),
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    _define_required_column("role", sa.Text),
    _define_required_column("host", sa.Text),
    sa.Column("storage_url", sa.Text),  # compared by `captiond doctor`
    sa.Column("model", sa.Text),
    _define_required_column("device", sa.Text),
    _define_required_column("status", sa.Text),
    sa.Column("revision", sa.Text),
    sa.Column("engine_build", sa.Text),
    _define_required_column("capabilities", sa.JSON),
    sa.Column("seconds_per_image", sa.Double),
    sa.Column("error", AnyText),
    _define_required_column("seen_at", Timestamp),
)

webhook_endpoints = sa.Table(
    "webhook_endpoints",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _define_required_column("owner_id", sa.ForeignKey("owners.id"), index=True),
    _define_required_column("url", sa.Text),
    _define_required_column("events", sa.JSON),
    _define_required_column("headers", sa.JSON),
    _define_flag("disabled"),  # set after a 410 Gone response
    _define_required_column("created_at", Timestamp),
)

webhook_deliveries = sa.Table(  # one event for one receiver
    "webhook_deliveries",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),  # sorts by time of creation
    _define_required_column("owner_id", sa.ForeignKey("owners.id")),
    sa.Column("job_id", sa.ForeignKey("jobs.id", ondelete="CASCADE"), index=True),
    sa.Column("endpoint_id", sa.ForeignKey("webhook_endpoints.id", ondelete="CASCADE"), index=True),
    _define_flag("is_job_webhook"),  # if set, outlives an endpoint with the same URL
    _define_required_column("type", sa.Text),
    _define_required_column("url", sa.Text),
    # Concurrency-limit keys: digests of (owner, host) and of (owner, host, path).
    _define_required_column("host_key", sa.Text),
    _define_required_column("path_key", sa.Text),
    _define_required_column("status", sa.Text),
    _define_counter("failures"),  # since creation or redelivery
    _define_required_column("created_at", Timestamp),
    sa.Column("due_at", Timestamp),  # null unless pending
    sa.Column("attempt_id", Serial),  # null unless an attempt is in flight
    _define_required_column("body", sa.Text),
    sa.Index(None, "owner_id", "id"),
    _define_partial_index(
        "ix_webhook_deliveries_due",
        *("due_at", "owner_id", "host_key", "path_key"),
        where="due_at IS NOT NULL",
    ),
    _define_partial_index(
        "ix_webhook_deliveries_sending", "attempt_id", where="attempt_id IS NOT NULL"
    ),
)

webhook_attempts = sa.Table(
    "webhook_attempts",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    _define_required_column(
        "delivery_id", sa.ForeignKey("webhook_deliveries.id", ondelete="CASCADE"), index=True
    ),
    _define_required_column("started_at", Timestamp),
    # All null while the attempt is in flight, and permanently if its worker crashed.
    sa.Column("duration_ms", sa.Double),
    sa.Column("status_code", sa.Integer),
    sa.Column("error", AnyText),
    sqlite_autoincrement=True,  # a stalled worker may still refer to a deleted id
)

pending_deletions = sa.Table(
    "pending_deletions",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    _define_required_column("key", sa.Text),
    sqlite_autoincrement=True,  # rows are deleted by id some time after they were read
)

metric_deltas = sa.Table(
    "metric_deltas",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    _define_required_column("counts", sa.JSON),
)

event_times = sa.Table(
    "event_times",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    _define_required_column("occurred_at", Timestamp),
)


def build_state_filter(state: ItemState) -> sa.ColumnElement[bool]:
    """Match `state` as a literal, which the planner requires to use a partial index."""
    return items.c.state == sa.literal_column(f"'{state}'")


def build_item_exists_filter(
    state: ItemState, *item_filters: sa.ColumnElement[bool]
) -> sa.ColumnElement[bool]:
    """Emulate EXISTS with ORDER BY and LIMIT 1, so that PostgreSQL does not scan every item."""
    index_column = items.c.host if state is ItemState.WAITING else items.c.model
    query = sa.select(items.c.id).where(build_state_filter(state), *item_filters)
    return query.order_by(index_column, items.c.position).limit(1).scalar_subquery().is_not(None)


IS_ACTIVE = jobs.c.finished_at.is_(None) & jobs.c.paused_by.is_(None)
# For prebuilt statements, which take the parameters `job` and `positions`.
IS_AT_POSITIONS = (items.c.job_id == sa.bindparam("job")) & items.c.position.in_(
    sa.bindparam("positions", expanding=True)
)
