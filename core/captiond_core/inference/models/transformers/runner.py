"""Runs a transformers model as its `generate` would, but one decode step at a time."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL

from captiond_core.images.decode import ResizeSpec
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.checkpoints.finetune_config import get_generation_defaults
from captiond_core.inference.devices.cuda import Device, select_top_tokens, to_top_logprobs
from captiond_core.inference.models.transformers import loading
from captiond_core.inference.models.transformers.inputs import (
    IMAGE_ONLY_MODEL_TYPES,
    MAX_SIDE_PX,
    ChatInputBuilder,
    ImageInputBuilder,
)
from captiond_core.inference.runner import (
    ModelInput,
    ModelRunner,
    PrefillOutput,
    RunnerInfo,
    TopLogprobs,
)
from captiond_core.schemas.options import MAX_TOKENS, Options

_MAX_CPU_BATCH_SIZE = 8
_MAX_GPU_BATCH_SIZE = 64
_MIN_SIDE_PX = 32  # Qwen's processor rejects a shorter side
_GENERATE_LOOP_ARGUMENTS = ("logits_processor", "stopping_criteria", "generation_config")


class TransformersRunner(ModelRunner):
    """A batch cannot be preempted, because some models keep per-batch state in their modules."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self._device = loading.create_device(checkpoint, device)
        self.model = loading.load_model(AutoModelForImageTextToText, checkpoint, self._device)
        text_config = self.model.config.get_text_config(decoder=True)
        is_image_only = self.model.config.model_type in IMAGE_ONLY_MODEL_TYPES
        self._input_builder = (
            ImageInputBuilder(checkpoint)
            if is_image_only
            else ChatInputBuilder(checkpoint, text_config.model_type)
        )
        self._tokenizer = tokenizer = self._input_builder.tokenizer
        # Some tokenizers strip the first token's leading space, so a prefix is decoded before it.
        self._prefix_token_ids = tokenizer.encode("a", add_special_tokens=False)
        self._prefix_length = len(tokenizer.decode(self._prefix_token_ids))
        # BERT's tokenizer puts spaces around hyphens and apostrophes.
        self._pads_punctuation = "a - a" in tokenizer.decode(tokenizer.encode("a-a"))
        values_per_position = 2 * text_config.num_hidden_layers * text_config.hidden_size
        position_bytes = values_per_position * self._device.dtype.itemsize
        self._max_positions = self._device.get_free_bytes() // 3 // position_bytes
        eos_candidates = [
            getattr(text_config, "eos_token_id", None),
            getattr(text_config, "sep_token_id", None),
            self.model.generation_config.eos_token_id,
            tokenizer.all_special_ids,
        ]
        eos_token_ids = np.hstack([ids for ids in eos_candidates if ids is not None])
        context_length = getattr(text_config, "max_position_embeddings", 2 * MAX_TOKENS)
        self.info = RunnerInfo(
            revision=checkpoint.revision,
            engine_build=self._device.get_engine_build("transformers"),
            device=device,
            capabilities=self._input_builder.capabilities,
            max_batch_size=_MAX_GPU_BATCH_SIZE if self._device.is_gpu else _MAX_CPU_BATCH_SIZE,
            max_tokens=min(MAX_TOKENS, context_length - 2),
            eos_token_ids=frozenset(eos_token_ids.tolist()),
            **get_generation_defaults(checkpoint, stops_on_eos=is_image_only),
        )

    def get_resize_spec(self, options: Options) -> ResizeSpec:
        """Limit the sides to `MAX_SIDE_PX`. The model's processor does the final resize."""
        return ResizeSpec.from_max_side(MAX_SIDE_PX[options.detail], min_side_px=_MIN_SIDE_PX)

    def get_max_sequences(self, model_input: ModelInput) -> int:
        options = model_input.options
        prompt_length = self._input_builder.prompt_lengths[options.detail]
        return max(1, self._max_positions // (prompt_length + self.info.get_token_limit(options)))

    def prefill(
        self, inputs: Sequence[ModelInput], *, max_steps: int, max_sequences: int
    ) -> PrefillOutput:
        with self._device.inference_context():
            tensors = self._input_builder.build_tensors(inputs)
            batch = self.model.generate(
                **tensors.to(self._device.name, self._device.dtype),
                custom_generate=lambda model, input_ids, **arguments: _DecodeBatch(
                    self._device, model, input_ids, arguments
                ),
                max_new_tokens=max_steps,
                num_beams=1,
                num_return_sequences=1,
                do_sample=False,
                use_cache=True,
                cache_implementation="dynamic",
            )
            return batch, batch.run_model(is_prefill=True)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        prefixed_ids = [*self._prefix_token_ids, *token_ids]
        prefixed_text = self._tokenizer.decode(prefixed_ids, skip_special_tokens=True)
        text = str(prefixed_text[self._prefix_length :])
        return re.sub(r" (['-]) ", r"\1", text) if self._pads_punctuation else text


class _DecodeBatch:
    """Replaces the loop of `generate`, starting from the arguments that `generate` prepared."""

    def __init__(
        self, device: Device, model: Any, input_ids: Any, arguments: dict[str, Any]
    ) -> None:
        self._device = device
        self._model = model
        self._input_ids = input_ids
        self._model_kwargs = {
            name: value for name, value in arguments.items() if name not in _GENERATE_LOOP_ARGUMENTS
        }

    def run_model(self, *, is_prefill: bool) -> list[TopLogprobs]:
        model = self._model
        inputs = model.prepare_inputs_for_generation(
            self._input_ids,
            next_sequence_length=None if is_prefill else 1,
            is_first_iteration=is_prefill,
            **self._model_kwargs,
        )
        outputs = model(**inputs, return_dict=True)
        self._model_kwargs = model._update_model_kwargs_for_generation(
            outputs, self._model_kwargs, is_encoder_decoder=model.config.is_encoder_decoder
        )
        for name in MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL:
            self._model_kwargs.pop(name, None)
        return to_top_logprobs(select_top_tokens(outputs.logits[:, -1]))

    def decode_step(self, token_ids: Sequence[int]) -> list[TopLogprobs]:
        with self._device.inference_context():
            new_ids = self._input_ids.new_tensor(token_ids)[:, None]
            self._input_ids = torch.cat([self._input_ids, new_ids], 1)
            return self.run_model(is_prefill=False)

    def reorder_cache(self, indices: Sequence[int]) -> None:
        with self._device.inference_context():
            index_tensor = self._input_ids.new_tensor(indices)
            self._model_kwargs["cache"].reorder_cache(index_tensor)
            self._reorder_tensors(self._model_kwargs, index_tensor)
            self._input_ids = self._input_ids[index_tensor]

    def _reorder_tensors(self, mapping: Any, index_tensor: Any) -> None:
        """Reorder every tensor in the nested `mapping` that has a batch axis."""
        for name, value in list(mapping.items()):
            if isinstance(value, Mapping):
                self._reorder_tensors(value, index_tensor)
            elif isinstance(value, torch.Tensor) and value.ndim:
                # Qwen's position ids have a leading axis for time, height and width.
                axis = 1 if name == "position_ids" and value.ndim == 3 else 0
                if value.shape[axis] == len(self._input_ids):
                    mapping[name] = value.index_select(axis, index_tensor)
