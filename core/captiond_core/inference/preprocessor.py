"""The first stage of a request: validating its options and decoding its image."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

from captiond_core.errors import CaptiondError
from captiond_core.images.decode import decode_image
from captiond_core.inference.backend import InferenceRequest, RequestOutput
from captiond_core.inference.batch import RequestState
from captiond_core.inference.devices.cpu import count_usable_cores
from captiond_core.inference.runner import ModelInput, ModelRunner, RunnerInfo
from captiond_core.settings import Settings

_WAIT_TIMEOUT_S = 0.05

_Outcome = RequestState | RequestOutput


def should_prefetch(info: RunnerInfo) -> bool:
    """Return False if the model saturates the CPU, so image decoding threads add no speed."""
    return info.device != "cpu" or info.encodes_in_parallel


class Preprocessor:
    """A FIFO queue of requests. With prefetching, threads preprocess up to one batch."""

    def __init__(self, runner: ModelRunner, settings: Settings) -> None:
        self._runner = runner
        self._settings = settings
        self._pending_requests: deque[tuple[int, InferenceRequest | Future[_Outcome]]] = deque()
        self._executor = None
        self._capacity = 1
        if should_prefetch(runner.info):
            self._executor = ThreadPoolExecutor(settings.threads or count_usable_cores())
            self._capacity = runner.info.max_batch_size

    @property
    def is_empty(self) -> bool:
        return not self._pending_requests

    @property
    def is_full(self) -> bool:
        return len(self._pending_requests) >= self._capacity

    def add_request(self, request: InferenceRequest) -> None:
        task = (
            self._executor.submit(self._preprocess_request, request) if self._executor else request
        )
        self._pending_requests.append((request.request_id, task))

    def abort_request(self, request_id: int) -> None:
        for index, (pending_id, task) in enumerate(self._pending_requests):
            if pending_id == request_id:
                del self._pending_requests[index]
                if isinstance(task, Future):
                    task.cancel()
                return

    def pop_request(self) -> _Outcome | None:
        """Return the oldest request's state or error, or None after `_WAIT_TIMEOUT_S`."""
        _, task = self._pending_requests[0]
        if isinstance(task, Future) and not task.done() and wait([task], _WAIT_TIMEOUT_S).not_done:
            return None
        self._pending_requests.popleft()
        return task.result() if isinstance(task, Future) else self._preprocess_request(task)

    def _preprocess_request(self, request: InferenceRequest) -> _Outcome:
        runner = self._runner
        image = request.image
        started_at = time.perf_counter()
        try:
            runner.info.capabilities.validate_options(request.options, model=self._settings.model)
            if isinstance(image, bytes):
                resize_spec = runner.get_resize_spec(request.options)
                image = decode_image(image, resize_spec=resize_spec, settings=self._settings)
        except CaptiondError as error:
            # Return a copy, because the traceback of `error` keeps the pixel buffers alive.
            error_copy = CaptiondError(error.code, error.reason, field=error.field)
            return RequestOutput(request.request_id, error=error_copy)
        decoded_at = time.perf_counter()
        model_input = ModelInput(image, request.options, image_embeds=request.image_embeds)
        return RequestState(
            request_id=request.request_id,
            stream=request.stream,
            model_input=runner.preprocess_input(model_input),
            decode_ms=(decoded_at - started_at) * 1000,
            inference_ms=(time.perf_counter() - decoded_at) * 1000,
        )
