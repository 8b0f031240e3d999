"""Runs SmolVLM's ONNX graphs on the CPU."""

import operator
from collections.abc import Sequence
from functools import partial
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import structlog
from numpy.typing import NDArray

from captiond_core.images.decode import DecodedImage, ResizeSpec
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.checkpoints.finetune_config import get_generation_defaults
from captiond_core.inference.models.smolvlm.config import SmolVlmConfig
from captiond_core.inference.models.smolvlm.prompts import SmolVlmProcessor
from captiond_core.inference.onnx import graph_cache, runtimes
from captiond_core.inference.onnx.build_config import BuildConfig
from captiond_core.inference.onnx.parallel import ParallelSession
from captiond_core.inference.runner import (
    ModelInput,
    ModelRunner,
    PrefillOutput,
    RunnerInfo,
    Steps,
    TopLogprobs,
    compute_top_logprobs,
    run_to_completion,
)
from captiond_core.schemas.capabilities import SMOLVLM_CAPABILITIES
from captiond_core.schemas.options import Options

log = structlog.get_logger()

Floats = NDArray[np.float32]
Lengths = NDArray[np.int32]

_MAX_BATCH_SIZE = 16
_CACHE_BYTES = 200 * 2**20
_MIN_CACHE_POSITIONS = 16 * 136  # fits a full batch of captions, even above `_CACHE_BYTES`


class SmolVlmOnnxRunner(ModelRunner):
    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        build_config: BuildConfig,
        cache_dir: Path,
        thread_count: int,
    ) -> None:
        self._config = config = SmolVlmConfig.from_checkpoint(checkpoint)
        self.processor = SmolVlmProcessor(checkpoint, config)
        directory = graph_cache.get_graph_directory(
            cache_dir, checkpoint.revision, build_config.name
        )
        graph_cache.ensure_graphs_built(
            directory, partial(_build_graphs, checkpoint, config, build_config)
        )
        self._tower = ParallelSession(
            directory / "tower.onnx",
            thread_count=thread_count,
            uses_openvino=build_config.uses_openvino,
        )
        self._decoder = _Decoder(directory, thread_count=thread_count)
        self.info = RunnerInfo(
            revision=checkpoint.revision,
            engine_build=build_config.name,
            capabilities=SMOLVLM_CAPABILITIES,
            supports_preemption=True,
            max_batch_size=_MAX_BATCH_SIZE,
            eos_token_ids=self.processor.eos_token_ids,
            **get_generation_defaults(checkpoint, supports_alternate_prompt=True),
        )

    def get_resize_spec(self, options: Options) -> ResizeSpec:
        return self.processor.get_resize_spec(options)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self.processor.detokenize(token_ids)

    def get_max_sequences(self, model_input: ModelInput) -> int:
        position_count = _CACHE_BYTES // (4 * self._config.text_config.kv_values_per_position)
        prompt_length = len(self.processor.build_prompt(model_input))
        sequence_length = prompt_length + self.info.get_token_limit(model_input.options)
        return max(1, max(position_count, _MIN_CACHE_POSITIONS) // sequence_length)

    def prefill(
        self, inputs: Sequence[ModelInput], *, max_steps: int, max_sequences: int
    ) -> PrefillOutput:
        steps = self.prefill_in_steps(inputs, max_steps=max_steps, max_sequences=max_sequences)
        return run_to_completion(steps)

    def prefill_in_steps(
        self, inputs: Sequence[ModelInput], *, max_steps: int, max_sequences: int
    ) -> Steps[PrefillOutput]:
        text_config = self._config.text_config
        prompts = list(map(self.processor.build_prompt, inputs))
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        shape = (text_config.num_key_value_heads, lengths.max() + max_steps, text_config.head_dim)
        # Axes: keys and values of each layer, row, head, position, channel.
        cache = np.zeros((2 * text_config.num_hidden_layers, max_sequences, *shape), np.float32)
        images = [
            model_input.require_image()
            for model_input in inputs
            if not model_input.uses_alternate_prompt
        ]
        image_embeds = iter((yield from self._encode_images_in_steps(images)))
        logprobs = []
        # One prompt per run: it saturates the cores, and its activations fit in the CPU cache.
        for row_index, (model_input, prompt) in enumerate(zip(inputs, prompts, strict=True)):
            if model_input.uses_alternate_prompt:  # reuse the previous row's KV cache prefix
                matches = map(operator.eq, prompts[row_index - 1], prompt[:-1])
                prefix_length = sum(takewhile(bool, matches))
                cache[:, row_index, :, :prefix_length] = cache[:, row_index - 1, :, :prefix_length]
                embeddings = self._decoder.embed_tokens(prompt[prefix_length:])
            else:
                embeddings = self._decoder.embed_tokens(prompt)
                embeddings[np.equal(prompt, self._config.image_token_id)] = next(image_embeds)
            row_slice = slice(row_index, row_index + 1)
            logits = self._decoder.compute_logits(
                embeddings[None], cache[:, row_slice], lengths[row_slice]
            )
            if allowed_ids := self.processor.get_allowed_first_token_ids(model_input):
                allowed_logits = logits[0, allowed_ids]
                logits.fill(-np.inf)
                logits[0, allowed_ids] = allowed_logits
            logprobs += compute_top_logprobs(logits)
            yield
        return _DecodeBatch(self._decoder, cache, lengths), logprobs

    def cancel_background_work(self) -> None:
        self._tower.cancel_concurrent_runs()

    def encode_images(self, images: Sequence[DecodedImage]) -> list[Floats]:
        """Return each image's token embeddings, in the decoder's rotated basis."""
        return run_to_completion(self._encode_images_in_steps(images))

    def _encode_images_in_steps(self, images: Sequence[DecodedImage]) -> Steps[list[Floats]]:
        tiles_by_image = list(map(self.processor.split_into_tiles, images))
        all_tiles = list(chain(*tiles_by_image))
        tile_embeds = iter((yield from self._tower.run_in_steps(all_tiles, self._extract_patches)))
        return [np.concatenate(list(islice(tile_embeds, len(tiles)))) for tiles in tiles_by_image]

    def _extract_patches(self, tile: NDArray[np.uint8]) -> Floats:
        grid_size = self._config.vision_config.grid_size
        patch_size = self._config.vision_config.patch_size
        side_px = grid_size * patch_size
        patches = tile[:side_px, :side_px].reshape(grid_size, patch_size, grid_size, patch_size * 3)
        return patches.swapaxes(1, 2).reshape(1, grid_size**2, -1).astype(np.float32) / 127.5 - 1


class _Decoder:
    def __init__(self, directory: Path, *, thread_count: int) -> None:
        graph_path = directory / "decoder.onnx"
        self._session = runtimes.create_onnxruntime_session(graph_path, thread_count=thread_count)
        self._logits_name = self._session.get_outputs()[-1].name
        self._embedding_table = np.load(directory / "embeddings.npy", mmap_mode="r")

    def embed_tokens(self, token_ids: Sequence[int]) -> Floats:
        return np.asarray(self._embedding_table[list(token_ids)], np.float32)

    def compute_logits(self, embeddings: Floats, cache: Floats, lengths: Lengths) -> Floats:
        """Append `embeddings` to `cache` in place. `lengths` already includes them."""
        last_positions = lengths - 1
        max_length = lengths.max(keepdims=True)
        binding = self._session.io_binding()
        binding.bind_cpu_input("embeddings", embeddings)
        binding.bind_cpu_input("last_positions", last_positions)
        binding.bind_cpu_input("length", max_length)
        logits = np.empty((len(embeddings), len(self._embedding_table)), np.float32)
        binding.bind_output(self._logits_name, *_describe_buffer(logits))
        # With past and present bound to one buffer, attention appends in place.
        for index, tensor in enumerate(cache):
            buffer = _describe_buffer(tensor)
            binding.bind_input(f"past{index}", *buffer)
            binding.bind_output(f"present{index}", *buffer)
        self._session.run_with_iobinding(binding)
        return logits


class _DecodeBatch:
    def __init__(self, decoder: _Decoder, cache: Floats, lengths: Lengths) -> None:
        self._decoder = decoder
        self._cache = cache
        self._lengths = lengths
        self._prompt_lengths = lengths.tolist()
        self._prompt_indices = list(range(len(lengths)))  # the prompt that each row starts with

    def decode_step(self, token_ids: Sequence[int]) -> list[TopLogprobs]:
        self._lengths = self._lengths + 1
        embeddings = self._decoder.embed_tokens(token_ids)[:, None]
        cache = self._cache[:, : len(token_ids)]
        return compute_top_logprobs(self._decoder.compute_logits(embeddings, cache, self._lengths))

    def reorder_cache(self, indices: Sequence[int]) -> None:
        copies = []
        for target_row, source_row in enumerate(indices):
            if target_row == source_row:
                continue
            prompt_index = self._prompt_indices[source_row]
            has_same_prompt = self._prompt_indices[target_row : target_row + 1] == [prompt_index]
            start_position = self._prompt_lengths[prompt_index] if has_same_prompt else 0
            span = slice(start_position, self._lengths[source_row])
            values = self._cache[:, source_row, :, span]
            is_overwritten = source_row < len(indices) and indices[source_row] != source_row
            copies.append((target_row, span, values.copy() if is_overwritten else values))
        for target_row, span, values in copies:
            self._cache[:, target_row, :, span] = values
        self._lengths = self._lengths[list(indices)]
        self._prompt_indices = [self._prompt_indices[index] for index in indices]


def _describe_buffer(array: Floats) -> tuple[Any, ...]:
    return "cpu", 0, np.float32, array.shape, array.ctypes.data


def _build_graphs(
    checkpoint: Checkpoint, config: SmolVlmConfig, build_config: BuildConfig, directory: Path
) -> None:
    # Imported lazily, because only the first run needs the onnx package.
    from captiond_core.inference.models.smolvlm.decoder import write_decoder, write_embeddings
    from captiond_core.inference.models.smolvlm.tower import write_tower

    log.info("Preparing the model for this CPU; this happens once", engine_build=build_config.name)
    write_tower(directory / "tower.onnx", checkpoint, config, build_config)
    write_decoder(directory / "decoder.onnx", checkpoint, config.text_config, build_config)
    write_embeddings(directory / "embeddings.npy", checkpoint, build_config)
