"""A `ModelRunner` for the model in training, so that validation decodes as serving does."""

from collections.abc import Sequence
from typing import Any

import torch

from captiond_core.images.decode import ResizeSpec
from captiond_core.inference.checkpoints.finetune_config import FinetuneConfig
from captiond_core.inference.devices.cuda import select_top_tokens, to_top_logprobs
from captiond_core.inference.runner import (
    DecodeBatch,
    ModelInput,
    ModelRunner,
    RunnerInfo,
    TopLogprobs,
    get_eos_token_ids,
)
from captiond_core.schemas.capabilities import BASE_CAPABILITIES
from captiond_core.schemas.options import Options
from captiond_training.finetune.architectures import Tensor, TrainableModel

_MAX_BATCH_SIZE = 16


class ValidationRunner(ModelRunner):
    """Accepts only inputs that have `image_embeds`."""

    def __init__(self, model: TrainableModel, config: FinetuneConfig) -> None:
        self._model = model
        self.info = RunnerInfo(
            revision="",
            engine_build="",
            capabilities=BASE_CAPABILITIES,
            max_batch_size=_MAX_BATCH_SIZE,
            eos_token_ids=get_eos_token_ids(model.tokenizer, model.eos_token_id),
            **config.generation_defaults,
        )

    def get_resize_spec(self, options: Options) -> ResizeSpec:
        return self._model.resize_spec

    def get_max_sequences(self, model_input: ModelInput) -> int:
        return _MAX_BATCH_SIZE

    def prefill(
        self, inputs: Sequence[ModelInput], *, max_steps: int, max_sequences: int
    ) -> tuple[DecodeBatch, list[TopLogprobs]]:
        image_embeds = torch.stack([model_input.image_embeds for model_input in inputs])
        batch = _ValidationBatch(self._model, image_embeds)
        return batch, batch.run_forward([self._model.prompt_ids] * len(inputs))

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return str(self._model.tokenizer.decode(list(token_ids)))


class _ValidationBatch:
    def __init__(self, model: TrainableModel, image_embeds: Tensor) -> None:
        self._model = model
        self._image_embeds = image_embeds
        self._kv_cache: Any = None

    def run_forward(self, input_ids: list[list[int]]) -> list[TopLogprobs]:
        model = self._model
        with model.enable_autocast():
            outputs = model.run_decoder(
                self._image_embeds, model.to_tensor(input_ids), cache=self._kv_cache, use_cache=True
            )
            self._kv_cache = outputs.cache
            logits = model.decoder_modules[-1](outputs.last_hidden_state[:, -1])
            return to_top_logprobs(select_top_tokens(logits))

    def decode_step(self, token_ids: Sequence[int]) -> list[TopLogprobs]:
        return self.run_forward([[token_id] for token_id in token_ids])

    def reorder_cache(self, indices: Sequence[int]) -> None:
        index_tensor = self._model.to_tensor(indices)
        self._kv_cache.reorder_cache(index_tensor)
        self._image_embeds = self._image_embeds[index_tensor]
