"""Drives a backend over a stream of images, with backpressure and ordered results."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import TypeVar

from captiond_core.errors import CaptiondError
from captiond_core.inference.backend import (
    CaptionResult,
    InferenceBackend,
    InferenceRequest,
)
from captiond_core.inference.engine import InferenceEngine
from captiond_core.inference.factory import load_runner
from captiond_core.inference.runner import ModelInput, ModelRunner
from captiond_core.schemas.items import Caption
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings

Key = TypeVar("Key")


class Captioner:
    def __init__(self, runner: ModelRunner, settings: Settings) -> None:
        self.runner = runner
        self.settings = settings
        self.backend: InferenceBackend = InferenceEngine(runner, settings)
        # Shared by all `run_requests` calls, since a step may finish another call's request.
        self._outcomes: dict[int, CaptionResult | CaptiondError] = {}

    @classmethod
    def load(cls, settings: Settings) -> "Captioner":
        """Load `settings.model`, downloading it and building its graphs first if necessary."""
        return cls(load_runner(settings), settings)

    def validate_options(self, options: Options) -> None:
        self.backend.capabilities.validate_options(options, model=self.settings.model)

    def caption_images(
        self, images: Iterable[tuple[Key, bytes, Options]]
    ) -> Iterator[tuple[Key, CaptionResult | CaptiondError]]:
        """Yield the outcome for each encoded image, in input order."""
        requests = (
            (key, InferenceRequest(image=content, options=options))
            for key, content, options in images
        )
        for outcomes in self.run_requests(requests):
            yield from outcomes

    def run_requests(
        self, requests: Iterable[tuple[Key, InferenceRequest]]
    ) -> Generator[list[tuple[Key, CaptionResult | CaptiondError]], None, None]:
        """After each step of the backend, yield the outcomes that are next in input order.

        `requests` is read only while the backend has capacity, so memory use is constant. Between
        two steps the caller may run other requests. Closing the generator aborts its requests.
        """
        pending_requests: deque[tuple[Key, int]] = deque()
        try:
            for key, request in requests:
                self.backend.add_request(request)
                pending_requests.append((key, request.request_id))
                while not self.backend.has_capacity(request.priority):
                    yield self._step_backend(pending_requests)
            while pending_requests:
                yield self._step_backend(pending_requests)
        finally:
            for _, request_id in pending_requests:
                self.backend.abort_request(request_id)
                self._outcomes.pop(request_id, None)

    def _step_backend(
        self, pending_requests: deque[tuple[Key, int]]
    ) -> list[tuple[Key, CaptionResult | CaptiondError]]:
        for output in self.backend.step():
            if outcome := output.result or output.error:
                self._outcomes[output.request_id] = outcome
        outcomes = []
        while pending_requests and pending_requests[0][1] in self._outcomes:
            key, request_id = pending_requests.popleft()
            outcomes.append((key, self._outcomes.pop(request_id)))
        return outcomes


def generate_captions(runner: ModelRunner, inputs: Iterable[ModelInput]) -> list[Caption]:
    """Caption decoded images or image embeddings. Raise the first error."""
    requests = (
        (None, InferenceRequest(image=image, image_embeds=image_embeds, options=options))
        for image, options, _, image_embeds in inputs
    )
    captions = []
    for outcomes in Captioner(runner, Settings()).run_requests(requests):
        for _, outcome in outcomes:
            if isinstance(outcome, CaptiondError):
                raise outcome
            captions.append(outcome.caption)
    return captions
