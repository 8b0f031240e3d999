"""Job requests and responses, shared by the API and the client."""

import math
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator
from pydantic_core import PydanticCustomError

from captiond_core.ids import build_id_pattern
from captiond_core.schemas.base import ErrorInfo, Page, RequestModel
from captiond_core.schemas.options import MAX_LABEL_CHARS, Options
from captiond_core.urls import mask_url_password

MAX_METADATA_DEPTH = 32
MAX_NOTES = 20
JOB_ID_PATTERN = build_id_pattern("job")

EventType = Literal["job.completed", "job.cancelled", "items.settled", "item.updated"]
EventTypes = Annotated[list[EventType], Field(min_length=1, fail_fast=True)]
DEFAULT_EVENTS: list[EventType] = ["job.completed", "job.cancelled", "item.updated"]


class JobStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    CANCELLED = "cancelled"


class Phase(StrEnum):
    """The phase of a bulk job."""

    LISTING = "listing"  # waiting for the client's listing
    SCANNING = "scanning"
    CAPTIONING = "captioning"
    WRITING = "writing"
    DONE = "done"


class ImageRequest(RequestModel):
    url: str
    custom_id: str | None = Field(
        default=None, max_length=MAX_LABEL_CHARS, coerce_numbers_to_str=True
    )
    options: Options | None = None


def _wrap_bare_url(image: Any) -> Any:
    if not isinstance(image, str | dict | ImageRequest):
        raise PydanticCustomError("not_an_image", "Input should be a URL, or an object with `url`")
    return {"url": image} if isinstance(image, str) else image


class JobFields(RequestModel):
    """The request fields that all jobs accept, besides their images."""

    options: Options = Options()
    webhook_url: str | None = None
    webhook_events: EventTypes | None = Field(
        default=None,
        description="The events sent to `webhook_url`. By default, all but `items.settled`.",
    )
    metadata: dict[str, Any] = Field(default_factory=dict)

    @field_validator("options", "metadata", mode="before")
    @classmethod
    def _replace_null_with_empty_dict(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("metadata")
    @classmethod
    def _validate_metadata(cls, metadata: dict[str, Any]) -> dict[str, Any]:
        values: list[Any] = [metadata]  # all values at one nesting depth
        for _ in range(MAX_METADATA_DEPTH + 1):
            if any(isinstance(value, float) and not math.isfinite(value) for value in values):
                raise PydanticCustomError("not_finite", "Numbers must be finite")
            containers = (value for value in values if isinstance(value, dict | list))
            values = [
                child
                for container in containers
                for child in (container.values() if isinstance(container, dict) else container)
            ]
        if values:
            raise PydanticCustomError(
                "too_deep",
                "The nesting depth exceeds {max_depth}",
                {"max_depth": MAX_METADATA_DEPTH},
            )
        return metadata


class JobRequest(JobFields):
    images: list[
        Annotated[
            ImageRequest, BeforeValidator(_wrap_bare_url, json_schema_input_type=str | ImageRequest)
        ]
    ] = Field(min_length=1, fail_fast=True)


class ItemCounts(BaseModel):
    total: int
    pending: int
    succeeded: int
    failed: int
    cancelled: int
    skipped: int


class BaseReport(BaseModel):
    notes: list[str] = []  # the first `MAX_NOTES` warnings

    def add_warning(self, source: str, message: str) -> None:
        if len(self.notes) < MAX_NOTES:
            self.notes.append(f"{mask_url_password(source)}: {message}")


class ScanReport(BaseReport):
    """`found` is the sum of `unchanged`, `failed_before`, `new`, `changed` and `redone`."""

    found: int = 0
    unchanged: int = 0
    failed_before: int = 0  # unchanged since a permanent error
    new: int = 0
    changed: int = 0
    redone: int = 0  # after a failure, with another model or options, or by force
    gone: int = 0
    unlisted_folders: int = 0
    skipped_by_reason: dict[str, int] = {}

    @property
    def due_count(self) -> int:
        return self.new + self.changed + self.redone


class SidecarReport(BaseReport):
    written: int = 0
    replaced: int = 0  # the part of `written` that overwrote other text
    kept: int = 0  # not overwritten, because a user edited them
    clashes: int = 0
    failed: int = 0

    def copy_write_counts(self) -> "SidecarReport":
        """Copy only `written` and `replaced`: a later pass recounts conflicts and errors."""
        return SidecarReport(written=self.written, replaced=self.replaced)


class CorrectionReport(BaseReport):
    outdated: int = 0  # still stored but not applied, because the file's pixels changed
    kept: int = 0  # of missing files, which `prune` skipped
    deleted: int = 0


class BulkProgress(BaseModel):
    source: str
    former_sources: list[str] = []  # its locations before renames, oldest first
    renamed_from: str | None = None  # set only by the run that detected the rename
    source_id: str
    schedule_id: str | None
    phase: Phase
    dry_run: bool
    estimated_seconds: float | None  # of a dry run
    scan: ScanReport = Field(default_factory=ScanReport)
    sidecars: SidecarReport | None = None
    pruned: int = 0
    corrections: CorrectionReport = Field(default_factory=CorrectionReport)


class Job(BaseModel):
    id: str
    status: JobStatus
    counts: ItemCounts
    eta_seconds: float | None
    waiting_reason: str | None
    error: ErrorInfo | None = None  # set if a bulk job failed as a whole
    bulk: BulkProgress | None = None
    owner: str
    options: Options
    metadata: dict[str, Any]
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @property
    def is_finished(self) -> bool:
        return self.status in {JobStatus.COMPLETED, JobStatus.CANCELLED}


class JobPage(Page):
    jobs: list[Job]
