"""Runs SmolVLM on a GPU. On a CPU, which only tests use, it runs without CUDA graphs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from more_itertools import chunked

from captiond_core.images.decode import ResizeSpec
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.checkpoints.finetune_config import get_generation_defaults
from captiond_core.inference.devices.cuda import Device, select_top_tokens, to_top_logprobs
from captiond_core.inference.models.smolvlm.config import SmolVlmConfig
from captiond_core.inference.models.smolvlm.prompts import SmolVlmProcessor
from captiond_core.inference.models.smolvlm.torch_model import Tensor, TorchModel
from captiond_core.inference.runner import (
    ModelInput,
    ModelRunner,
    PrefillOutput,
    RunnerInfo,
    TopLogprobs,
)
from captiond_core.schemas.capabilities import SMOLVLM_CAPABILITIES
from captiond_core.schemas.options import Options

_MAX_BATCH_SIZE = 128
_MAX_SEQUENCES = 512
_TILES_PER_CHUNK = 32  # saturates a GPU with under 1 GB of activations
_PROMPT_TOKENS_PER_CHUNK = 16_384
_CAPACITY_MULTIPLE = 64  # a CUDA graph serves one shape, so cache lengths are rounded up


class SmolVlmTorchRunner(ModelRunner):
    """A batch cannot be preempted, because all batches share one KV cache. Each takes under 1 s."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self._config = config = SmolVlmConfig.from_checkpoint(checkpoint)
        self.processor = SmolVlmProcessor(checkpoint, config)
        self._device = Device(device)
        self._model = TorchModel(checkpoint, config, device, self._device.dtype)
        self._batch = _StaticDecodeBatch(self._model, config, self._device)
        position_bytes = config.text_config.kv_values_per_position * self._device.dtype.itemsize
        # Split free memory in 3: the KV cache, its copy in `reorder_cache`, and activations.
        self._max_positions = self._device.get_free_bytes() // 3 // position_bytes
        self.info = RunnerInfo(
            revision=checkpoint.revision,
            engine_build=self._device.get_engine_build("torch"),
            device=device,
            capabilities=SMOLVLM_CAPABILITIES,
            max_batch_size=_MAX_BATCH_SIZE,
            eos_token_ids=self.processor.eos_token_ids,
            **get_generation_defaults(checkpoint, supports_alternate_prompt=True),
        )

    def get_resize_spec(self, options: Options) -> ResizeSpec:
        return self.processor.get_resize_spec(options)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self.processor.detokenize(token_ids)

    def get_max_sequences(self, model_input: ModelInput) -> int:
        prompt_length = len(self.processor.build_prompt(model_input))
        token_limit = self.info.get_token_limit(model_input.options)
        sequence_count = self._max_positions // _round_up_capacity(prompt_length + token_limit)
        # Round down, because a batch's row count is rounded up to a power of two.
        return min(_MAX_SEQUENCES, _round_up_to_power_of_two(sequence_count + 1) // 2 or 1)

    def prefill(
        self, inputs: Sequence[ModelInput], *, max_steps: int, max_sequences: int
    ) -> PrefillOutput:
        prompts = list(map(self.processor.build_prompt, inputs))
        prompt_lengths = list(map(len, prompts))
        max_length = max(prompt_lengths)
        with self._device.inference_context(on_out_of_memory=self._batch.release_memory):
            capacity = _round_up_capacity(max_length + max_steps)
            self._batch.reset_cache(prompt_lengths, max_sequences=max_sequences, capacity=capacity)
            padded_prompts = [prompt + [0] * (max_length - len(prompt)) for prompt in prompts]
            token_ids = self._to_device(padded_prompts)
            image_token_mask = (token_ids == self._config.image_token_id)[..., None]
            embeddings = self._model.embed_tokens(token_ids)
            embeddings = embeddings.masked_scatter(image_token_mask, self._encode_images(inputs))
            last_positions = self._to_device(prompt_lengths) - 1
            cache = self._batch.cache[: len(inputs)]
            chunk_size = max(1, _PROMPT_TOKENS_PER_CHUNK // max_length)
            chunks = (tensor.split(chunk_size) for tensor in (embeddings, last_positions, cache))
            logits = torch.cat(list(map(self._model.prefill, *chunks)))
            logits = logits.masked_fill(self._build_suppress_mask(inputs), -math.inf)
            return self._batch, to_top_logprobs(select_top_tokens(logits))

    def _encode_images(self, inputs: Sequence[ModelInput]) -> Tensor:
        """Return all inputs' tile embeddings. An alternate prompt reuses the previous input's."""
        tiles: list[Any] = []
        tile_indices: list[int] = []
        for model_input in inputs:
            if not model_input.uses_alternate_prompt:
                first_index = len(tiles)
                tiles += self.processor.split_into_tiles(model_input.require_image())
            tile_indices += range(first_index, len(tiles))
        # Kernel launches are asynchronous, so the next chunk is stacked while this one is encoded.
        tile_embeds = [
            self._model.encode_tiles(self._to_device(np.stack(chunk)))
            for chunk in chunked(tiles, _TILES_PER_CHUNK)
        ]
        return torch.cat(tile_embeds).unflatten(0, (len(tiles), -1))[self._to_device(tile_indices)]

    def _build_suppress_mask(self, inputs: Sequence[ModelInput]) -> Tensor:
        mask = np.zeros((len(inputs), self._model.vocab_size), bool)
        for row, model_input in zip(mask, inputs, strict=True):
            if allowed_ids := self.processor.get_allowed_first_token_ids(model_input):
                row[:] = True
                row[allowed_ids] = False
        return self._to_device(mask)

    def _to_device(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self._device.name)


class _StaticDecodeBatch:
    """The current batch, in buffers whose addresses stay fixed for the captured CUDA graphs."""

    def __init__(self, model: TorchModel, config: SmolVlmConfig, device: Device) -> None:
        self._model = model
        self._text_config = config.text_config
        self._device = device
        self._buffer = self.cache = self._inputs = torch.empty(0)
        self._graphs: dict[tuple[int, int], Callable[[], Any]] = {}
        self._lengths: list[int] = []

    def reset_cache(self, lengths: list[int], *, max_sequences: int, capacity: int) -> None:
        config = self._text_config
        row_count = _round_up_to_power_of_two(max_sequences)
        layer_shape = (2, config.num_key_value_heads, capacity, config.head_dim)
        shape = (row_count, config.num_hidden_layers, *layer_shape)
        if math.prod(shape) > len(self._buffer) or row_count > self._inputs.shape[-1]:
            buffer_size = max(math.prod(shape), len(self._buffer))
            input_shape = (2, max(row_count, _MAX_SEQUENCES))
            self.release_memory()
            self._inputs = torch.zeros(input_shape, dtype=torch.int64, device=self._device.name)
            self._buffer = torch.empty(
                buffer_size, dtype=self._device.dtype, device=self._device.name
            )
        # Unused positions get an attention weight of 0, but 0 * NaN is NaN, so clear them.
        self.cache = self._buffer[: math.prod(shape)].view(shape).zero_()
        self._lengths = lengths

    def release_memory(self) -> None:
        self._graphs.clear()
        self._device.release_graph_pool()
        self._buffer = self.cache = torch.empty(0)

    def decode_step(self, token_ids: Sequence[int]) -> list[TopLogprobs]:
        row_count = _round_up_to_power_of_two(len(token_ids))
        padding = [0] * (row_count - len(token_ids))
        with self._device.inference_context(on_out_of_memory=self.release_memory):
            inputs = self._inputs[:, :row_count]
            cache = self.cache[:row_count]
            inputs.copy_(torch.tensor([[*token_ids, *padding], [*self._lengths, *padding]]))
            self._lengths = [length + 1 for length in self._lengths]
            shape = (row_count, cache.shape[-2])
            if shape not in self._graphs:
                self._graphs[shape] = self._device.capture_cuda_graph(
                    lambda: select_top_tokens(self._model.decode_step(inputs[0], inputs[1], cache))
                )
            return to_top_logprobs(self._graphs[shape](), len(token_ids))

    def reorder_cache(self, indices: Sequence[int]) -> None:
        target_rows = [
            target_row for target_row, source_row in enumerate(indices) if target_row != source_row
        ]
        with self._device.inference_context(on_out_of_memory=self.release_memory):
            filled_cache = self.cache[..., : max(self._lengths), :]
            filled_cache[target_rows] = filled_cache[
                [indices[target_row] for target_row in target_rows]
            ]
        self._lengths = [self._lengths[index] for index in indices]


def _round_up_capacity(position_count: int) -> int:
    return math.ceil(position_count / _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
