"""Runs a graph on several inputs concurrently, dividing the threads between them.

Threads that share one input synchronize after every operator, so concurrent runs have higher
throughput. A single input has the lowest latency on all threads.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from captiond_core.inference.onnx import runtimes
from captiond_core.inference.runner import Steps

Input = TypeVar("Input")
Floats = NDArray[np.float32]

_MAX_STREAMS = 2  # each uses 55 MB; with 4, a worker's memory would exceed 1.2 GB
_WAIT_TIMEOUT_S = 0.05
_LOG_SEVERITY_FATAL = 4


class ParallelSession:
    def __init__(self, graph_path: Path, *, thread_count: int, uses_openvino: bool) -> None:
        self._graph_path = graph_path
        self._thread_count = thread_count
        self._run_options = onnxruntime.RunOptions()
        if uses_openvino:
            self._run_on_all_threads = runtimes.load_openvino_function(
                graph_path, thread_count=thread_count
            )
            self._stream_count = 1  # a second compiled model would use too much memory
        else:
            self._run_on_all_threads = runtimes.load_onnxruntime_function(
                graph_path, thread_count=thread_count
            )
            self._stream_count = min(thread_count, _MAX_STREAMS)

    def run_in_steps(
        self, inputs: Sequence[Input], to_tensor: Callable[[Input], Floats]
    ) -> Steps[list[Floats]]:
        """Return the graph's output for each input. Tensors are built on demand, to save memory."""
        concurrent_count = len(inputs) - len(inputs) % self._stream_count
        futures: list[Future[Floats]] = []
        if self._stream_count > 1 and concurrent_count:
            futures = yield from self._run_concurrently(inputs[:concurrent_count], to_tensor)
        outputs = []
        for index, graph_input in enumerate(inputs):
            if index < len(futures) and not futures[index].exception():
                outputs.append(futures[index].result())
            else:
                outputs.append(self._run_on_all_threads(to_tensor(graph_input)))
                yield
        return outputs

    def cancel_concurrent_runs(self) -> None:
        """Terminate the runs. Their inputs are rerun serially, which prevents starvation."""
        self._run_options.terminate = True

    def _run_concurrently(
        self, inputs: Sequence[Input], to_tensor: Callable[[Input], Floats]
    ) -> Steps[list[Future[Floats]]]:
        session = self._concurrent_session
        input_name = session.get_inputs()[0].name
        self._run_options = run_options = onnxruntime.RunOptions()
        run_options.log_severity_level = _LOG_SEVERITY_FATAL  # a canceled run logs an error

        def run_graph(graph_input: Input) -> Floats:
            outputs = session.run(None, {input_name: to_tensor(graph_input)}, run_options)
            return np.asarray(outputs[0])

        with ThreadPoolExecutor(self._stream_count) as executor:
            try:
                futures = [executor.submit(run_graph, graph_input) for graph_input in inputs]
                while wait(futures, _WAIT_TIMEOUT_S).not_done:
                    yield
            finally:
                run_options.terminate = True
        return futures

    @cached_property
    def _concurrent_session(self) -> Any:
        # A session of n threads is a pool of n - 1, plus the calling thread of each stream.
        thread_count = self._thread_count - self._stream_count + 1
        return runtimes.create_onnxruntime_session(self._graph_path, thread_count=thread_count)
