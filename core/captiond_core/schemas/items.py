"""Items and their captions."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from captiond_core.schemas.base import ErrorInfo, Page
from captiond_core.urls import mask_url_password

ExportFormat = Literal["jsonl", "csv"]
EXPORT_SUFFIXES: dict[str, ExportFormat] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv"}


class ItemStatus(StrEnum):
    PENDING = "pending"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Candidate(BaseModel):
    caption: str
    score: float  # the ranking key
    confidence: float


class Token(BaseModel):
    token: str
    probability: float


class TraceStep(Token):
    rivals: list[Token]  # the most probable alternative tokens


class CaptionDetails(BaseModel):
    """Decoding details. Each field is null unless the option of the same name is set."""

    candidates: list[Candidate] | None = None
    trace: list[TraceStep] | None = None


class Caption(BaseModel):
    text: str
    confidence: float  # the geometric mean of its tokens' probabilities
    truncated: bool
    details: CaptionDetails | None = None


class Timings(BaseModel):
    """Milliseconds. A stage that the item skipped is null."""

    queue: float | None = None
    fetch: float | None = None
    decode: float | None = None
    inference: float | None = None
    total: float | None = None


class Item(BaseModel):
    id: str
    index: int
    custom_id: str | None = None
    source: Annotated[str, AfterValidator(mask_url_password)]
    status: ItemStatus
    caption: str | None = None
    confidence: float | None = None
    truncated: bool = False
    reviewed: bool = False  # a person has accepted or written the caption
    model_caption: str | None = None  # the model's text, set only if `reviewed`
    model: str
    cached: bool = False
    error: ErrorInfo | None = None
    timings_ms: Timings = Field(default_factory=Timings)
    candidates: list[Candidate] | None = None
    trace: list[TraceStep] | None = None
    final_url: str | None = None  # set only after a redirect


class ItemPage(Page):
    items: list[Item]


class CaptionResponse(CaptionDetails):
    caption: str
    confidence: float
    truncated: bool
    cached: bool
    model_version: str
    decode_strategy: Literal["greedy", "beam"]
    latency_ms: float
    job_id: str
    request_id: str
