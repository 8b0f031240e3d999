"""Request and response models for webhooks."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, field_validator
from pydantic_core import PydanticCustomError

from captiond_core.ids import build_id_pattern
from captiond_core.schemas.base import Page, RequestModel
from captiond_core.schemas.items import Item
from captiond_core.schemas.jobs import DEFAULT_EVENTS, JOB_ID_PATTERN, EventType, EventTypes, Job
from captiond_core.urls import mask_url_password

DELIVERY_ID_PATTERN = build_id_pattern("evt")
ENDPOINT_ID_PATTERN = build_id_pattern("hook")
DEFAULT_OVERLAP_S = 24 * 3600

_RESERVED_HEADERS = {
    *("host", "connection", "expect", "te", "trailer", "transfer-encoding", "upgrade"),
    *("content-encoding", "content-length", "content-type"),
    *("webhook-id", "webhook-signature", "webhook-timestamp"),
}


def _convert_to_utc(timestamp: datetime) -> datetime:
    try:
        return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    except OverflowError:
        raise PydanticCustomError(
            "out_of_range", "The time is outside the years 1 to 9999"
        ) from None


MaskedUrl = Annotated[str, AfterValidator(mask_url_password)]
UtcDatetime = Annotated[datetime, AfterValidator(_convert_to_utc)]
EndpointId = Annotated[str, Field(pattern=ENDPOINT_ID_PATTERN)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$", max_length=128)]
HeaderValue = Annotated[str, Field(pattern=r"^[ -~]*$", max_length=4096)]


class DeliveryStatus(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


class EventData(BaseModel):
    job: Job | None = None  # None in a test event
    items: list[Item] | None = None
    items_url: str | None = None


class Event(BaseModel):
    type: EventType | Literal["webhook.test"]
    timestamp: datetime
    data: EventData


class Secret(BaseModel):
    secret: str
    previous_expires_at: datetime | None  # until then, requests are also signed with the old secret


class SecretRotationRequest(RequestModel):
    overlap_seconds: int = Field(
        default=DEFAULT_OVERLAP_S,
        ge=0,
        le=30 * 24 * 3600,
        description="How long requests are also signed with the previous secrets.",
    )


class EndpointRequest(RequestModel):
    url: str
    events: EventTypes = DEFAULT_EVENTS
    headers: dict[HeaderName, HeaderValue] = Field(
        default={},
        max_length=10,
        description="Sent with each request. The values are never shown again.",
    )

    @field_validator("headers")
    @classmethod
    def _validate_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        for name in headers:
            if name.lower() in _RESERVED_HEADERS:
                raise PydanticCustomError("reserved", "{name} cannot be set", {"name": name})
        return {name: value.strip() for name, value in headers.items()}


class Endpoint(BaseModel):
    id: str
    url: MaskedUrl
    events: list[EventType]
    header_names: list[str]
    disabled: bool
    created_at: datetime


class EndpointList(BaseModel):
    endpoints: list[Endpoint]


class WebhookTestRequest(RequestModel):
    """Exactly one of `url` and `endpoint_id` is required."""

    url: str | None = None
    endpoint_id: EndpointId | None = None


class DeliveryFilter(RequestModel):
    since: UtcDatetime | None = Field(
        default=None, description="Earliest creation time; UTC by default."
    )
    status: DeliveryStatus | None = None
    job_id: str | None = Field(default=None, pattern=JOB_ID_PATTERN)
    endpoint_id: EndpointId | None = None


class RedeliveryRequest(DeliveryFilter):
    since: UtcDatetime


class RedeliveryResponse(BaseModel):
    count: int


class Attempt(BaseModel):
    started_at: datetime
    duration_ms: float | None  # null while the attempt is in flight, or if its worker crashed
    status_code: int | None
    error: str | None


class Delivery(BaseModel):
    id: str  # the `webhook-id` of every attempt
    type: str
    job_id: str | None
    endpoint_id: str | None
    url: MaskedUrl
    status: DeliveryStatus
    created_at: datetime
    next_attempt_at: datetime | None
    attempts: list[Attempt]


class DeliveryWithEvent(Delivery):
    event: dict[str, Any]


class DeliveryPage(Page):
    deliveries: list[Delivery]
