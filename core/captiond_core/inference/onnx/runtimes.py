"""Loading a graph into ONNX Runtime or OpenVINO."""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

Function = Callable[[NDArray[Any]], NDArray[np.float32]]


@cache
def _register_shared_arena() -> None:
    """Sessions run one at a time, so a separate arena for each would mostly hold unused memory."""
    allocator_type = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory_info = onnxruntime.OrtMemoryInfo(
        "Cpu", allocator_type, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory_info, onnxruntime.OrtArenaCfg({}))


def create_onnxruntime_session(graph_path: Path, *, thread_count: int) -> Any:
    _register_shared_arena()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.intra_op_num_threads = thread_count
    # Threads that spin between runs would compete with another session's threads.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A memory pattern is cached for each input shape, and these shapes change at every step.
    options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(graph_path, options, providers=["CPUExecutionProvider"])


def load_onnxruntime_function(graph_path: Path, *, thread_count: int) -> Function:
    session = create_onnxruntime_session(graph_path, thread_count=thread_count)
    input_name = session.get_inputs()[0].name
    return lambda input_array: session.run(None, {input_name: input_array})[0]


def load_openvino_function(
    graph_path: Path, *, thread_count: int, max_concurrency: int = 1
) -> Function:
    """Return a function that `max_concurrency` callers can run at once, on shared threads."""
    # Importing OpenVINO imports its model converter, which reports each import to Google
    # Analytics. OpenVINO works without the converter when that import fails.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    properties = {
        "INFERENCE_NUM_THREADS": thread_count,
        "INFERENCE_PRECISION_HINT": "bf16",
        "ENABLE_CPU_PINNING": False,  # several workers would pin themselves to the same cores
    }
    if max_concurrency > 1:
        properties["NUM_STREAMS"] = max_concurrency
    model = openvino.Core().compile_model(graph_path, "CPU", properties)
    idle_requests: SimpleQueue[Any] = SimpleQueue()
    for _ in range(max_concurrency):
        idle_requests.put(model.create_infer_request())

    def run_inference(input_array: NDArray[Any]) -> NDArray[np.float32]:
        request = idle_requests.get()
        try:
            return np.asarray(request.infer([input_array])[0])
        finally:
            idle_requests.put(request)

    return run_inference
