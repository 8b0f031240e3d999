"""Device handling shared by the torch runners, including all CUDA-specific code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from captiond_core.inference.onnx.build_config import BUILD_VERSION
from captiond_core.inference.runner import TOP_K, BatchTooLargeError, TopLogprobs

_CPU_FREE_BYTES = 2**30
_WARM_UP_RUNS = 3


class Device:
    def __init__(self, name: str, *, cpu_dtype: Any = torch.float32) -> None:
        self.name = name
        self.is_gpu = name.startswith("cuda")
        self.dtype = cpu_dtype
        self._graph_pool = None
        if self.is_gpu:
            torch.cuda.set_device(name)
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            self.dtype = torch.bfloat16 if has_bfloat16 else torch.float16

    def get_engine_build(self, runtime_name: str) -> str:
        precision = str(self.dtype).removeprefix("torch.")
        return f"{runtime_name}-{precision}-v{BUILD_VERSION}-{self.name.partition(':')[0]}"

    def get_free_bytes(self) -> int:
        if not self.is_gpu:
            return _CPU_FREE_BYTES
        torch.cuda.empty_cache()  # blocks cached for an earlier model would count as used
        return int(torch.cuda.mem_get_info(self.name)[0])

    @contextmanager
    def inference_context(
        self, *, on_out_of_memory: Callable[[], object] | None = None
    ) -> Iterator[None]:
        """On an out-of-memory error, call `on_out_of_memory` and raise `BatchTooLargeError`."""
        if self.is_gpu:  # the current device is thread-local, and another thread loaded the model
            torch.cuda.set_device(self.name)
        try:
            with torch.inference_mode():
                yield
        except torch.OutOfMemoryError as error:
            if on_out_of_memory is not None:
                on_out_of_memory()
            raise BatchTooLargeError from error

    def capture_cuda_graph(self, forward: Callable[[], Any]) -> Callable[[], Any]:
        """Return a function that replays `forward` as one CUDA graph launch.

        `forward` must read only tensors at fixed addresses, never synchronize with the host, and
        be idempotent. All graphs share a memory pool, so any later replay overwrites the result.
        """
        if not self.is_gpu:
            return forward
        warm_up_stream = torch.cuda.Stream()
        warm_up_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up_stream):
            for _ in range(_WARM_UP_RUNS):
                forward()
        torch.cuda.current_stream().wait_stream(warm_up_stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graph_pool):
            result = forward()
        self._graph_pool = graph.pool()

        def replay_graph() -> Any:
            graph.replay()
            return result

        return replay_graph

    def release_graph_pool(self) -> None:
        """Drop the handle of the memory pool, which torch frees when its last graph is deleted."""
        self._graph_pool = None


def select_top_tokens(logits: Any) -> Any:
    return logits.float().log_softmax(-1).topk(min(TOP_K, logits.shape[-1]))


def to_top_logprobs(top_k: Any, row_count: int | None = None) -> list[TopLogprobs]:
    """Copy the first `row_count` rows to the host, which synchronizes with the device."""
    token_ids = top_k.indices[:row_count].tolist()
    return list(map(TopLogprobs, token_ids, top_k.values[:row_count].tolist()))
