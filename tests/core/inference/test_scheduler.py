"""The local backend's scheduling, with a fake runner."""

import pytest

from captiond_core.errors import ErrorCode
from captiond_core.inference.backend import InferenceRequest, Priority
from captiond_core.inference.captioner import Captioner
from captiond_core.inference.engine import InferenceEngine
from captiond_core.inference.runner import BatchTooLargeError
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings
from tests.support.fake_runner import FakeRunner, make_scripted_model


class MemoryLimitedRunner(FakeRunner):
    def __init__(self, max_input_count):
        super().__init__()
        self.max_input_count = max_input_count

    def prefill(self, inputs, **limits):
        output = super().prefill(inputs, **limits)
        if len(inputs) > self.max_input_count:
            raise BatchTooLargeError
        return output


def build_text(word_count):
    return " ".join(f"w{index}" for index in range(word_count))


def build_request(word_count=3, *, priority=Priority.NORMAL, stream=False, **options):
    model = make_scripted_model([f" {word}" for word in build_text(word_count).split()])
    return InferenceRequest(
        image=None, image_embeds=model, options=Options(**options), priority=priority, stream=stream
    )


def create_engine(runner, requests):
    engine = InferenceEngine(runner, Settings())
    for request in requests:
        engine.add_request(request)
    return engine


def step_until_decoding(engine, runner):
    while not runner.decoded_row_count:
        assert engine.step() == []


def drain_outputs(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def get_request_ids(requests_or_outputs):
    return [element.request_id for element in requests_or_outputs]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_batches_are_limited_by_request_count_and_sequence_count(device):
    runner = FakeRunner(max_batch_size=10, device=device)
    requests = [build_request() for _ in range(10)] + [build_request(beams=8) for _ in range(9)]
    assert len(drain_outputs(create_engine(runner, requests))) == 19
    assert runner.batch_sizes == [10, 8, 1]


def test_result_is_emitted_before_its_batch_finishes():
    short_request = build_request(2)
    engine = create_engine(FakeRunner(), [build_request(9), short_request])
    while not (outputs := engine.step()):
        pass
    assert get_request_ids(outputs) == [short_request.request_id]
    assert engine.has_unfinished_requests()


@pytest.mark.parametrize("supports_preemption", [True, False])
def test_interactive_request_preempts_running_batch_if_runner_supports_it(supports_preemption):
    runner = FakeRunner(supports_preemption=supports_preemption)
    cancellations = []
    runner.cancel_background_work = lambda: cancellations.append(None)
    engine = create_engine(runner, [build_request(3)])
    step_until_decoding(engine, runner)
    assert engine.has_capacity(Priority.INTERACTIVE) == supports_preemption

    engine.add_request(build_request(9, priority=Priority.INTERACTIVE))
    texts = [output.result.caption.text for output in drain_outputs(engine)]
    assert texts == list(map(build_text, [9, 3] if supports_preemption else [3, 9]))
    assert runner.batch_sizes == [1, 1]
    assert len(cancellations) == 1


def test_interactive_request_runs_before_waiting_requests():
    requests = [build_request(), build_request(9, priority=Priority.INTERACTIVE)]
    outputs = drain_outputs(create_engine(FakeRunner(), requests))
    assert get_request_ids(outputs) == get_request_ids(requests[::-1])


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("step_count", range(5))
def test_aborted_request_has_no_output_at_any_stage(step_count, device):
    runner = FakeRunner(device=device)
    aborted_request = build_request(40)
    engine = create_engine(runner, [aborted_request, build_request(8)])
    for _ in range(step_count):
        engine.step()
    engine.abort_request(aborted_request.request_id)
    assert [output.result.caption.text for output in drain_outputs(engine)] == [build_text(8)]
    assert runner.decoded_row_count <= 8 + step_count


def test_aborting_last_request_releases_batch():
    runner = FakeRunner()
    request = build_request()
    engine = create_engine(runner, [request])
    step_until_decoding(engine, runner)
    engine.abort_request(request.request_id)
    assert not engine.has_unfinished_requests()
    assert engine.step() == []


def test_out_of_memory_halves_batch_size_until_prefill_succeeds():
    runner = MemoryLimitedRunner(4)
    requests = [build_request() for _ in range(16)]
    outputs = drain_outputs(create_engine(runner, requests))
    assert get_request_ids(outputs) == get_request_ids(requests)
    assert all(output.result for output in outputs)
    assert runner.batch_sizes == [16, 8, 4, 4, 4, 4]


def test_batch_size_grows_after_fifty_successful_batches():
    runner = MemoryLimitedRunner(1)
    engine = create_engine(runner, [build_request(1) for _ in range(2)])
    drain_outputs(engine)
    runner.max_input_count = 16
    for _ in range(52):
        engine.add_request(build_request(1))
    drain_outputs(engine)
    assert runner.batch_sizes == [2, *[1] * 50, 2, 2]


def test_out_of_memory_error_is_retryable_and_invalid_input_is_not():
    requests = [
        InferenceRequest(image=b"not an image", options=Options()),
        build_request(detail="high"),
        build_request(),
    ]
    outputs = drain_outputs(create_engine(MemoryLimitedRunner(0), requests))
    assert [(output.error.code, output.is_retryable) for output in outputs] == [
        (ErrorCode.UNSUPPORTED_FORMAT, False),
        (ErrorCode.UNSUPPORTED_OPTION, False),
        (ErrorCode.OUT_OF_MEMORY, True),
    ]


@pytest.mark.parametrize(
    ("arguments", "expected_deltas"),
    [({"stream": True}, ["w0", " w1", " w2"]), ({"stream": True, "beams": 2}, []), ({}, [])],
)
def test_deltas_are_emitted_only_for_streamed_greedy_requests(arguments, expected_deltas):
    *outputs, last_output = drain_outputs(create_engine(FakeRunner(), [build_request(**arguments)]))
    assert [output.text_delta for output in outputs] == expected_deltas
    assert last_output.result.caption.text == build_text(3)


def test_deltas_are_not_repeated_when_batch_restarts():
    request = build_request(stream=True)
    model = request.image_embeds
    errors = [BatchTooLargeError()]

    def fail_once_at_third_token(history):
        if len(history) == 2 and errors:
            raise errors.pop()
        return model(history)

    request.image_embeds = fail_once_at_third_token
    runner = FakeRunner()
    outputs = drain_outputs(create_engine(runner, [request, build_request()]))
    assert "".join(output.text_delta for output in outputs) == build_text(3)
    assert runner.batch_sizes == [2, 1, 1]


def test_captioner_aborts_its_requests_after_unexpected_error():
    captioner = Captioner(FakeRunner(), Settings())
    failing_request = build_request()
    failing_request.image_embeds = lambda history: 1 / 0
    with pytest.raises(ZeroDivisionError):
        list(captioner.run_requests([("valid", build_request()), ("failing", failing_request)]))
    assert not captioner.backend.has_unfinished_requests()


@pytest.mark.parametrize(("device", "max_read_count"), [("cpu", 5), ("cuda:0", 8)])
def test_captioner_reads_input_lazily_and_preserves_order(device, max_read_count):
    captioner = Captioner(FakeRunner(max_batch_size=4, device=device), Settings())
    read_keys = []
    output_keys = []

    def iter_requests():
        for key in range(20):
            read_keys.append(key)
            yield key, build_request(20 - key)

    for outcomes in captioner.run_requests(iter_requests()):
        assert len(read_keys) - len(output_keys) <= max_read_count
        output_keys += [key for key, _ in outcomes]
    assert output_keys == list(range(20))
