"""Prefill and decoding of one batch of requests, a step at a time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from captiond_core.inference.backend import CaptionResult, RequestOutput
from captiond_core.inference.caption_task import CaptionTask
from captiond_core.inference.runner import ModelInput, ModelRunner, Steps
from captiond_core.schemas.items import Caption


@dataclass(eq=False, kw_only=True, slots=True)
class RequestState:
    """A request after preprocessing. It does not keep the encoded image."""

    request_id: int
    stream: bool
    model_input: ModelInput
    decode_ms: float
    inference_ms: float
    partial_text: str = ""
    streamed_text: str = ""
    caption: Caption | None = None
    is_finished: bool = False  # its result was emitted, or it was aborted

    def pop_output(self) -> RequestOutput | None:
        """Return the result, or the text delta since the previous call, or None if neither."""
        if self.caption is not None:
            self.is_finished = True
            image, options, *_ = self.model_input
            result = CaptionResult(self.caption, image, options, self.decode_ms, self.inference_ms)
            return RequestOutput(self.request_id, result=result)
        # `partial_text` is shorter than `streamed_text` after the batch has been restarted.
        if text_delta := self.partial_text[len(self.streamed_text) :]:
            self.streamed_text += text_delta
            return RequestOutput(self.request_id, text_delta)
        return None


class Batch:
    def __init__(self, runner: ModelRunner, requests: Sequence[RequestState]) -> None:
        self.requests = requests
        self._steps = run_batch(runner, requests)

    @property
    def unfinished_requests(self) -> list[RequestState]:
        return [request for request in self.requests if not request.is_finished]

    def step(self) -> list[RequestOutput]:
        requests = self.unfinished_requests
        started_at = time.perf_counter()
        next(self._steps, None)
        ms_per_request = (time.perf_counter() - started_at) * 1000 / len(requests)
        for request in requests:
            request.inference_ms += ms_per_request
        return [output for request in requests if (output := request.pop_output())]

    def close(self) -> None:
        """Close the `run_batch` generator, which releases the KV cache."""
        self._steps.close()


def run_batch(runner: ModelRunner, requests: Sequence[RequestState]) -> Steps[None]:
    """Set each request's `caption`. A request's rows are dropped as soon as it is finished."""
    tasks = [CaptionTask(runner, request.model_input) for request in requests]
    searches = [search for task in tasks for search in task.searches]
    decode_batch, logprobs = yield from runner.prefill_in_steps(
        [model_input for task in tasks for model_input in task.inputs],
        max_steps=max(search.max_tokens for search in searches),
        max_sequences=sum(search.num_beams for search in searches),
    )
    slots_by_search = [[index] for index in range(len(searches))]  # the row of each live beam
    while True:
        parent_slots = [
            slots[parent_index]
            for search, slots in zip(searches, slots_by_search, strict=True)
            if search.beams
            for parent_index in search.advance_beams([logprobs[slot] for slot in slots])
        ]
        for request, task in zip(requests, tasks, strict=True):
            _record_progress(request, task)
        if not parent_slots:
            return
        new_slots = _assign_slots(parent_slots)
        token_ids = [beam.token_ids[-1] for search in searches for beam in search.beams]
        rows = sorted(zip(new_slots, parent_slots, token_ids, strict=True))
        remaining_slots = iter(new_slots)
        slots_by_search = [list(islice(remaining_slots, len(search.beams))) for search in searches]
        yield

        for request, task in zip(requests, tasks, strict=True):
            if request.is_finished:
                task.abort_searches()
        indices = [parent_slot for _, parent_slot, _ in rows]
        if indices != list(range(len(logprobs))):
            decode_batch.reorder_cache(indices)
        logprobs = decode_batch.decode_step([token_id for _, _, token_id in rows])


def _record_progress(request: RequestState, task: CaptionTask) -> None:
    if request.is_finished:
        return
    if task.is_finished:
        request.caption = task.build_caption()
    elif request.stream:
        request.partial_text = task.get_partial_text()


def _assign_slots(parent_slots: Sequence[int]) -> list[int]:
    """Return a cache slot for each new beam.

    A beam reuses `parent_slots[i]` when that slot is free, which avoids a KV-cache copy.
    """
    slot_count = len(parent_slots)
    slot_owners: dict[int, int] = {}
    for beam_index, slot in enumerate(parent_slots):
        if slot < slot_count:
            slot_owners.setdefault(slot, beam_index)
    free_slots = (slot for slot in range(slot_count) if slot not in slot_owners)
    return [
        slot if slot_owners.get(slot) == beam_index else next(free_slots)
        for beam_index, slot in enumerate(parent_slots)
    ]
