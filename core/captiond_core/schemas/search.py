"""Request models for searching and correcting results."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator
from pydantic_core import PydanticCustomError

from captiond_core.schemas.base import RequestModel
from captiond_core.schemas.jobs import JOB_ID_PATTERN
from captiond_core.schemas.options import MAX_LABEL_CHARS
from captiond_core.schemas.webhooks import UtcDatetime

MAX_CAPTION_CHARS = 4000
Confidence = Annotated[float, Field(ge=0, le=1)]


class ItemFilter(RequestModel):
    q: str | None = Field(
        default=None,
        max_length=200,
        description='Words to match, with stemming. Double quotes match a "whole phrase".',
    )
    job_id: str | None = Field(default=None, pattern=JOB_ID_PATTERN)
    status: Literal["succeeded", "failed"] | None = None
    reviewed: bool | None = None
    model: str | None = Field(default=None, max_length=MAX_LABEL_CHARS, pattern=r"^[^\x00]*$")
    since: UtcDatetime | None = Field(
        default=None, description="Earliest finish time, inclusive. UTC by default."
    )
    until: UtcDatetime | None = Field(default=None, description="Latest finish time, exclusive.")
    min_confidence: Confidence | None = None
    max_confidence: Confidence | None = None


class Correction(RequestModel):
    caption: str | None = Field(
        max_length=MAX_CAPTION_CHARS, description="null reverts to the model's caption."
    )
    expected_caption: str | None = Field(
        default=None, description="The caption that was reviewed. 409 if it has changed since."
    )

    @field_validator("caption")
    @classmethod
    def _normalize_caption(cls, caption: str | None) -> str | None:
        if caption is None:
            return None
        caption = re.sub(r"[\0-\x08\x0b-\x1f\ufffe\uffff]", " ", caption.replace("\r\n", "\n"))
        if not caption.strip():
            raise PydanticCustomError("empty", "The caption must not be empty")
        return caption.strip()
