"""Runs a model from `captiond train`, on ONNX Runtime, OpenVINO or TensorFlow."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from more_itertools import chunked
from numpy.typing import NDArray

from captiond_core.images.decode import DecodedImage, ResizeSpec
from captiond_core.inference.models.encoder_decoder.manifest import Manifest
from captiond_core.inference.models.encoder_decoder.vocabulary import (
    END_TOKEN_ID,
    PAD_TOKEN_ID,
    START_TOKEN_ID,
    UNKNOWN_TOKEN_ID,
    Vocabulary,
)
from captiond_core.inference.runner import (
    ModelInput,
    ModelRunner,
    PrefillOutput,
    RunnerInfo,
    TopLogprobs,
    compute_top_logprobs,
)
from captiond_core.schemas.capabilities import BASE_CAPABILITIES
from captiond_core.schemas.options import Options

Array = NDArray[Any]

_MAX_BATCH_SIZE = 32
_MAX_SEQUENCES = 128
_ENCODER_BATCH_SIZE = 8


class ModelFunctions(NamedTuple):
    encode: Callable[..., list[Array]]  # pixels -> features
    begin: Callable[..., list[Array]]  # features -> logits, past, attention, memory
    step: Callable[..., list[Array]]  # tokens, memory, past -> logits, past, attention


def build_resize_spec(image_size: int) -> ResizeSpec:
    """Resizing is the only preprocessing, since the encoders normalize pixel values themselves."""
    return ResizeSpec.from_square_side(image_size)


def extract_features(encode: Callable[..., list[Array]], pixels: Sequence[Array]) -> Array:
    chunks = chunked(pixels, _ENCODER_BATCH_SIZE)
    return np.concatenate([encode(np.stack(chunk).astype(np.float32))[0] for chunk in chunks])


class EncoderDecoderRunner(ModelRunner):
    def __init__(
        self,
        manifest: Manifest,
        vocabulary: Vocabulary,
        functions: ModelFunctions,
        *,
        revision: str,
        engine_build: str,
        device: str,
        encodes_in_parallel: bool = False,
    ) -> None:
        self.manifest = manifest
        self.vocabulary = vocabulary
        self.functions = functions
        self.info = RunnerInfo(
            revision=revision,
            engine_build=engine_build,
            device=device,
            capabilities=BASE_CAPABILITIES,
            supports_preemption=True,
            encodes_in_parallel=encodes_in_parallel,
            needs_punctuation=True,
            beams=manifest.search.beams,
            length_penalty=manifest.search.length_penalty,
            max_batch_size=_MAX_BATCH_SIZE,
            max_tokens=manifest.max_words,
            eos_token_ids=frozenset({END_TOKEN_ID}),
        )

    def get_resize_spec(self, options: Options) -> ResizeSpec:
        return build_resize_spec(self.manifest.encoder.image_size)

    def get_max_sequences(self, model_input: ModelInput) -> int:
        return _MAX_SEQUENCES

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self.vocabulary.detokenize(token_ids)

    def preprocess_input(self, model_input: ModelInput) -> ModelInput:
        if not self.info.encodes_in_parallel:
            return model_input
        return model_input._replace(image_embeds=self._get_image_embeds([model_input])[0])

    def prefill(
        self, inputs: Sequence[ModelInput], *, max_steps: int, max_sequences: int
    ) -> PrefillOutput:
        logits, past, _, memory = self.functions.begin(np.stack(self._get_image_embeds(inputs)))
        return _DecodeBatch(self.functions.step, memory, past), _compute_word_logprobs(logits)

    def encode_images(self, images: Sequence[DecodedImage]) -> Array:
        return extract_features(self.functions.encode, [image.pixels for image in images])

    def compute_attention_maps(self, image: DecodedImage, caption: str) -> list[tuple[str, Array]]:
        """Return each word with the last layer's attention weights over the feature grid."""
        _, past, attention_weights, memory = self.functions.begin(self.encode_images([image]))
        grid_size = math.isqrt(attention_weights.shape[1])
        attention_maps = []
        for token_id in self.vocabulary.tokenize(caption):
            attention_map = attention_weights[0, -(grid_size**2) :].reshape(grid_size, grid_size)
            attention_maps.append((self.vocabulary.words[token_id], attention_map))
            _, past, attention_weights = self.functions.step(
                np.array([token_id], np.int32), memory, past
            )
        return attention_maps

    def _get_image_embeds(self, inputs: Sequence[ModelInput]) -> list[Array]:
        """Return each input's `image_embeds`, computing the missing ones in one batch."""
        images = [
            model_input.require_image()
            for model_input in inputs
            if model_input.image_embeds is None
        ]
        computed_embeds = iter(self.encode_images(images) if images else ())
        return [
            next(computed_embeds) if model_input.image_embeds is None else model_input.image_embeds
            for model_input in inputs
        ]


class _DecodeBatch:
    def __init__(self, step: Callable[..., list[Array]], memory: Array, past: Array) -> None:
        self._step = step
        self._memory = memory
        self._past = past

    def decode_step(self, token_ids: Sequence[int]) -> list[TopLogprobs]:
        logits, self._past, _ = self._step(np.array(token_ids, np.int32), self._memory, self._past)
        return _compute_word_logprobs(logits)

    def reorder_cache(self, indices: Sequence[int]) -> None:
        self._memory = self._memory[list(indices)]
        self._past = self._past[list(indices)]


def _compute_word_logprobs(logits: Array) -> list[TopLogprobs]:
    logits[:, [PAD_TOKEN_ID, START_TOKEN_ID, UNKNOWN_TOKEN_ID]] = -np.inf
    return compute_top_logprobs(logits)
