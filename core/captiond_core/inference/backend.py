"""The request-level interface between callers and a model."""

from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from typing import Any, NamedTuple, Protocol

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.images.decode import DecodedImage
from captiond_core.schemas.capabilities import ModelCapabilities
from captiond_core.schemas.items import Caption
from captiond_core.schemas.options import Options

_request_ids = count()


class Priority(IntEnum):
    """A lower value is scheduled first."""

    INTERACTIVE = 0
    NORMAL = 1


@dataclass(kw_only=True, slots=True)
class InferenceRequest:
    request_id: int = field(default_factory=_request_ids.__next__)
    image: bytes | DecodedImage | None  # None only with `image_embeds`
    image_embeds: Any = None  # see `ModelInput`
    options: Options
    priority: Priority = Priority.NORMAL
    stream: bool = False  # whether to emit text deltas; beam search emits none


class CaptionResult(NamedTuple):
    caption: Caption
    image: DecodedImage | None  # None if the request had only `image_embeds`
    options: Options
    decode_ms: float
    inference_ms: float  # this request's share of each step of its batch


class RequestOutput(NamedTuple):
    """A text delta, or the result or error that ends a request.

    Deltas are raw model text. The result is post-processed, so it may differ from the deltas.
    """

    request_id: int
    text_delta: str = ""
    result: CaptionResult | None = None
    error: CaptiondError | None = None

    @property
    def is_retryable(self) -> bool:
        """Whether the request failed for a reason that may not recur with the same input."""
        if self.error is None:
            return False
        return self.error.code is ErrorCode.OUT_OF_MEMORY or self.error.retry_after_s is not None


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    revision: str  # `revision` and `engine_build` are part of a caption's cache key
    engine_build: str
    device: str
    claim_size: int  # the number of consecutive requests that saturates the backend


class InferenceBackend(Protocol):
    """A model that serves requests. Not thread-safe; all progress is made through `step`."""

    info: BackendInfo
    capabilities: ModelCapabilities

    def has_capacity(self, priority: Priority) -> bool:
        """Return False if another request at `priority` would only be queued, using memory."""

    def add_request(self, request: InferenceRequest) -> None:
        """Queue `request` without blocking. Invalid input is reported as an output of `step`."""

    def step(self) -> list[RequestOutput]:
        """Run one preprocessing or batch step at the highest priority, and return its outputs."""

    def abort_request(self, request_id: int) -> None:
        """Cancel `request_id`, which then emits no output. An unknown id is ignored."""

    def has_unfinished_requests(self) -> bool: ...
