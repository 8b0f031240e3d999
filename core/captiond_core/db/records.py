"""Typed rows of the `jobs` and `items` tables."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from datetime import datetime
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

from captiond_core.db.connection import Row
from captiond_core.db.tables import items, jobs
from captiond_core.ids import hash_text
from captiond_core.schemas.bulk import StoredBulkJobSpec


@dataclass
class BulkRecord:
    """The columns of `jobs` that only a bulk job uses.

    Parsing `spec` compiles globs and loads a time zone, so the few values that claims, commits and
    polls need are properties that read `spec_json` directly.
    """

    source_id: str
    schedule_id: str | None
    spec_json: dict[str, Any]
    phase: str
    uploaded: bool
    listing_key: str | None
    report: dict[str, Any]
    window_transition_at: datetime | None
    step_token: str | None
    step_crash_count: int
    sidecar_cursor: int

    @cached_property
    def spec(self) -> StoredBulkJobSpec:
        return StoredBulkJobSpec.model_validate(self.spec_json)

    @property
    def source(self) -> str:
        return str(self.spec_json["source"])

    @property
    def allowed_roots(self) -> list[str]:
        return list(self.spec_json["roots"])

    @property
    def is_dry_run(self) -> bool:
        return bool(self.spec_json["dry_run"])

    @property
    def is_model_explicit(self) -> bool:
        return bool(self.spec_json["model_chosen"])

    @property
    def client_hostname(self) -> str | None:
        """The host that uploads the source, or None if the service reads the source directly."""
        client_upload = self.spec_json["sender"]
        return client_upload["machine"] if client_upload else None


class JobRecord(NamedTuple):
    """A snapshot of a job's row. Later updates in the same transaction do not change it."""

    id: str
    owner_id: int
    status: str
    interactive: bool
    options: dict[str, Any]
    models: list[str]
    metadata: dict[str, Any]
    webhook_url: str | None
    webhook_events: list[str]
    base_url: str
    total: int
    pending: int
    succeeded: int
    failed: int
    cancelled: int
    skipped: int
    created_at: datetime
    queued_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    progressed_at: datetime | None
    seconds_per_item: float | None
    retry_at: datetime | None
    paused_by: str | None
    quota_exempt: bool
    error_code: str | None
    error_message: str | None
    bulk: BulkRecord | None

    @classmethod
    def from_row(cls, row: Row) -> "JobRecord":
        """Convert a row that starts with all columns of `jobs`."""
        bulk_values = _get_bulk_values(row)
        source_id = bulk_values[0]
        bulk = None if source_id is None else BulkRecord(*bulk_values)
        return cls._make((*_get_job_values(row), bulk))

    def require_bulk(self) -> BulkRecord:
        if self.bulk is None:
            raise TypeError(f"{self.id} is not a bulk job")
        return self.bulk


def _build_column_getter(column_names: Iterable[str]) -> "itemgetter[Any]":
    return itemgetter(*map(jobs.c.keys().index, column_names))


_get_job_values = _build_column_getter(JobRecord._fields[:-1])
_get_bulk_values = _build_column_getter(
    field.name.removesuffix("_json") for field in fields(BulkRecord)
)


class CaptionKey(NamedTuple):
    """All inputs that determine a caption. `owner_id` keeps cache hits within one owner."""

    owner_id: int
    sha256: str
    revision: str
    engine_build: str
    options: str  # a digest, because a context may be too long for PostgreSQL to index


class ItemRecord(NamedTuple):
    """A leased item. Every field but `owner_id` is the column of the same name."""

    owner_id: int
    id: int
    job_id: str
    position: int
    source: str
    host: str | None
    model: str
    options: str
    queued_at: datetime
    fetch_attempts: int
    read_failure_count: int
    crash_count: int
    fetch_ms: float | None
    object_key: str | None
    object_start: int | None
    object_stop: int | None
    sha256: str | None
    forced: bool

    @property
    def staged_object_key(self) -> str | None:
        """The key of the fetched bytes, which are deleted on finalization. None for an upload."""
        return None if self.host is None else self.object_key

    @property
    def options_digest(self) -> str:
        return hash_text(self.options).hex()

    @property
    def span(self) -> tuple[int, int] | None:
        """The item's byte range, if its object holds several images."""
        if self.object_start is None or self.object_stop is None:
            return None
        return self.object_start, self.object_stop

    def build_caption_key(
        self, *, revision: str, engine_build: str, sha256: str | None = None
    ) -> CaptionKey:
        return CaptionKey(
            self.owner_id, sha256 or self.sha256 or "", revision, engine_build, self.options_digest
        )


ITEM_RECORD_COLUMNS = [items.c[name] for name in ItemRecord._fields[1:]]
