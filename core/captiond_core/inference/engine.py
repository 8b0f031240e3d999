"""The local backend: a step loop over a scheduler and a model runner."""

from dataclasses import replace

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.backend import BackendInfo, InferenceRequest, Priority, RequestOutput
from captiond_core.inference.batch import Batch, RequestState
from captiond_core.inference.preprocessor import should_prefetch
from captiond_core.inference.runner import BatchTooLargeError, ModelRunner
from captiond_core.inference.scheduler import RequestQueue, Scheduler
from captiond_core.settings import Settings

_PREFETCH_BATCHES_PER_CLAIM = 4  # so that the next batch is decoded while one runs


class InferenceEngine:
    """Implements `InferenceBackend`."""

    def __init__(self, runner: ModelRunner, settings: Settings) -> None:
        info = runner.info
        batch_count = _PREFETCH_BATCHES_PER_CLAIM if should_prefetch(info) else 1
        self.info = BackendInfo(
            revision=info.revision,
            engine_build=info.engine_build,
            device=info.device,
            claim_size=info.max_batch_size * batch_count,
        )
        self.capabilities = replace(info.capabilities, defaults_to_beam_search=info.beams > 1)
        self.scheduler = Scheduler(runner, settings)

    def has_capacity(self, priority: Priority) -> bool:
        return self.scheduler.has_capacity(priority)

    def add_request(self, request: InferenceRequest) -> None:
        self.scheduler.add_request(request)

    def abort_request(self, request_id: int) -> None:
        self.scheduler.abort_request(request_id)

    def has_unfinished_requests(self) -> bool:
        return self.scheduler.get_active_queue() is not None

    def step(self) -> list[RequestOutput]:
        queue = self.scheduler.get_active_queue()
        if queue is None:
            return []
        if batch := self.scheduler.schedule_batch(queue):
            return self._step_batch(queue, batch)
        outcome = queue.preprocessor.pop_request()
        if isinstance(outcome, RequestState):
            self.scheduler.enqueue_request(queue, outcome)
        return [outcome] if isinstance(outcome, RequestOutput) else []

    def _step_batch(self, queue: RequestQueue, batch: Batch) -> list[RequestOutput]:
        try:
            outputs = batch.step()
        except BatchTooLargeError:
            return self._handle_out_of_memory(queue, batch)
        except BaseException:
            self.scheduler.requeue_batch(queue)  # the caller may abort its requests, or retry
            raise
        if not batch.unfinished_requests:
            self.scheduler.finish_batch(queue)
        return outputs

    def _handle_out_of_memory(self, queue: RequestQueue, batch: Batch) -> list[RequestOutput]:
        """Retry the requests in smaller batches, or fail the request if the batch size is 1."""
        self.scheduler.requeue_batch(queue)
        if len(batch.requests) > 1:
            self.scheduler.halve_batch_limit(batch)
            return []
        request_id = batch.requests[0].request_id
        self.scheduler.abort_request(request_id)
        message = f"Device {self.info.device} has too little memory for this image and options."
        return [RequestOutput(request_id, error=CaptiondError(ErrorCode.OUT_OF_MEMORY, message))]
