"""Runs an exported ViT-GPT-2 on ONNX Runtime, without torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiond_core.images.decode import DecodedImage, ResizeSpec
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.checkpoints.export_files import GPT2_GRAPH, VIT_GRAPH
from captiond_core.inference.checkpoints.finetune_config import get_generation_defaults
from captiond_core.inference.models.vit_gpt2.config import RESIZE_SPEC, VitGpt2Config
from captiond_core.inference.onnx import runtimes
from captiond_core.inference.onnx.build_config import BUILD_VERSION
from captiond_core.inference.runner import (
    ModelInput,
    ModelRunner,
    PrefillOutput,
    RunnerInfo,
    Steps,
    TopLogprobs,
    compute_top_logprobs,
    get_eos_token_ids,
    run_to_completion,
)
from captiond_core.schemas.capabilities import BASE_CAPABILITIES
from captiond_core.schemas.options import MAX_TOKENS, Options

Floats = NDArray[np.float32]

_MAX_BATCH_SIZE = 16
_MAX_SEQUENCES = 64


class VitGpt2Runner(ModelRunner):
    def __init__(self, checkpoint: Checkpoint, directory: Path, *, thread_count: int) -> None:
        self._config = config = VitGpt2Config.from_checkpoint(checkpoint)
        self._tokenizer = checkpoint.load_tokenizer()
        self._encoder = runtimes.load_onnxruntime_function(
            directory / VIT_GRAPH, thread_count=thread_count
        )
        self._decoder = runtimes.create_onnxruntime_session(
            directory / GPT2_GRAPH, thread_count=thread_count
        )
        self.info = RunnerInfo(
            revision=checkpoint.revision,
            engine_build=f"onnx-int8-v{BUILD_VERSION}",
            capabilities=BASE_CAPABILITIES,
            supports_preemption=True,
            max_batch_size=_MAX_BATCH_SIZE,
            max_tokens=min(MAX_TOKENS, config.decoder.n_positions - 2),
            eos_token_ids=get_eos_token_ids(self._tokenizer, config.eos_token_id),
            **get_generation_defaults(checkpoint, stops_on_eos=True),
        )

    def get_resize_spec(self, options: Options) -> ResizeSpec:
        return RESIZE_SPEC

    def get_max_sequences(self, model_input: ModelInput) -> int:
        return _MAX_SEQUENCES

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids)))

    def prefill(
        self, inputs: Sequence[ModelInput], *, max_steps: int, max_sequences: int
    ) -> PrefillOutput:
        steps = self.prefill_in_steps(inputs, max_steps=max_steps, max_sequences=max_sequences)
        return run_to_completion(steps)

    def prefill_in_steps(
        self, inputs: Sequence[ModelInput], *, max_steps: int, max_sequences: int
    ) -> Steps[PrefillOutput]:
        image_embeds = []
        for model_input in inputs:
            image_embeds.append(self.encode_image(model_input.require_image()))
            yield
        batch = _DecodeBatch(self._decoder, np.stack(image_embeds))
        return batch, batch.decode_step([self._config.start_token_id] * len(inputs))

    def encode_image(self, image: DecodedImage) -> Floats:
        return np.asarray(self._encoder(self._config.compute_pixel_values(image)[None])[0])


class _DecodeBatch:
    def __init__(self, decoder: Any, image_embeds: Floats) -> None:
        self._decoder = decoder
        self._input_names = [graph_input.name for graph_input in decoder.get_inputs()]
        self._image_embeds = image_embeds
        _, head_count, _, head_dim = decoder.get_inputs()[-1].shape
        empty_cache = np.empty((len(image_embeds), head_count, 0, head_dim), np.float32)
        self._past = [empty_cache] * len(self._input_names[2:])

    def decode_step(self, token_ids: Sequence[int]) -> list[TopLogprobs]:
        tensors = (np.array(token_ids, np.int64)[:, None], self._image_embeds, *self._past)
        inputs = dict(zip(self._input_names, tensors, strict=True))
        *self._past, logits = self._decoder.run(None, inputs)
        return compute_top_logprobs(logits[:, -1])

    def reorder_cache(self, indices: Sequence[int]) -> None:
        self._image_embeds = self._image_embeds[list(indices)]
        self._past = [tensor[list(indices)] for tensor in self._past]
