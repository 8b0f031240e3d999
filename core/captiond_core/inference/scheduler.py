"""Decides which work runs next: priority, batch size and out-of-memory backoff."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog

from captiond_core.inference.backend import InferenceRequest, Priority
from captiond_core.inference.batch import Batch, RequestState
from captiond_core.inference.caption_task import get_beam_counts
from captiond_core.inference.preprocessor import Preprocessor
from captiond_core.inference.runner import ModelRunner
from captiond_core.settings import Settings

log = structlog.get_logger()

# The batch limit doubles after this many successes, as another process may have freed its memory.
_GROWTH_INTERVAL_BATCHES = 50


class _WaitingRequest(NamedTuple):
    state: RequestState
    sequence_count: int
    max_sequences: int  # of a batch that contains this request


@dataclass(eq=False)
class RequestQueue:
    """The requests of one priority, in three consecutive stages."""

    priority: Priority
    preprocessor: Preprocessor
    waiting: deque[_WaitingRequest] = field(default_factory=deque)
    running: Batch | None = None


class Scheduler:
    def __init__(self, runner: ModelRunner, settings: Settings) -> None:
        self.memory_fraction = 1.0  # scales the runner's `get_max_sequences`
        self._runner = runner
        self._successful_batch_count = 0
        self._queues = {
            priority: RequestQueue(priority, Preprocessor(runner, settings))
            for priority in sorted(Priority)
        }

    def get_active_queue(self) -> RequestQueue | None:
        """Return the queue that the next step serves, or None if there are no requests."""
        if not self._runner.info.supports_preemption:
            for queue in self._queues.values():
                if queue.running:
                    return queue
        for queue in self._queues.values():
            if queue.running or queue.waiting or not queue.preprocessor.is_empty:
                return queue
        return None

    def has_capacity(self, priority: Priority) -> bool:
        if self._queues[priority].preprocessor.is_full:
            return False
        return self._runner.info.supports_preemption or not self._would_preempt(priority)

    def add_request(self, request: InferenceRequest) -> None:
        if self._would_preempt(request.priority):
            self._runner.cancel_background_work()
        self._queues[request.priority].preprocessor.add_request(request)

    def abort_request(self, request_id: int) -> None:
        for queue in self._queues.values():
            queue.preprocessor.abort_request(request_id)
            queue.waiting = deque(
                request for request in queue.waiting if request.state.request_id != request_id
            )
            if queue.running:
                for state in queue.running.requests:
                    if state.request_id == request_id:
                        state.is_finished = True
                if not queue.running.unfinished_requests:
                    self.requeue_batch(queue)

    def enqueue_request(self, queue: RequestQueue, state: RequestState) -> None:
        """Make a preprocessed request available for batching."""
        queue.waiting.append(self._measure_request(state))

    def schedule_batch(self, queue: RequestQueue) -> Batch | None:
        """Return the batch to step, or None if preprocessing can still add to the next batch."""
        if queue.running is None:
            batch_size = self._get_batch_size(queue)
            is_full = (
                batch_size < len(queue.waiting) or batch_size == self._runner.info.max_batch_size
            )
            if is_full or queue.preprocessor.is_empty:
                states = [queue.waiting.popleft().state for _ in range(batch_size)]
                queue.running = Batch(self._runner, states)
        return queue.running

    def finish_batch(self, queue: RequestQueue) -> None:
        """Release the running batch, whose requests are all finished."""
        self.requeue_batch(queue)
        self._successful_batch_count += 1
        if self._successful_batch_count % _GROWTH_INTERVAL_BATCHES == 0:
            self.memory_fraction = min(1, 2 * self.memory_fraction)

    def requeue_batch(self, queue: RequestQueue) -> None:
        """Close the running batch, and move its unfinished requests to the front of `queue`."""
        if batch := queue.running:
            queue.running = None
            batch.close()
            queue.waiting.extendleft(map(self._measure_request, batch.unfinished_requests[::-1]))

    def halve_batch_limit(self, failed_batch: Batch) -> None:
        requests = list(map(self._measure_request, failed_batch.requests))
        batch_size = len(requests) // 2
        sequence_count = sum(request.sequence_count for request in requests[:batch_size])
        max_sequences = min(request.max_sequences for request in requests)
        self.memory_fraction = min(self.memory_fraction, sequence_count / max_sequences)
        self._successful_batch_count = 0
        log.warning("The device ran out of memory; halving the batch size", batch_size=batch_size)

    def _would_preempt(self, priority: Priority) -> bool:
        queue = self.get_active_queue()
        return queue is not None and queue.running is not None and priority < queue.priority

    def _measure_request(self, state: RequestState) -> _WaitingRequest:
        beam_counts = get_beam_counts(self._runner.info, state.model_input.options)
        max_sequences = self._runner.get_max_sequences(state.model_input)
        return _WaitingRequest(state, sum(beam_counts), max_sequences)

    def _get_batch_size(self, queue: RequestQueue) -> int:
        """Return how many requests from the head of `queue.waiting` fit a batch; at least 1."""
        sequence_count = 0
        sequence_limit = math.inf
        for index, request in enumerate(queue.waiting):
            sequence_count += request.sequence_count
            sequence_limit = min(sequence_limit, request.max_sequences * self.memory_fraction)
            if index == self._runner.info.max_batch_size or sequence_count > sequence_limit:
                return max(1, index)
        return len(queue.waiting)
