"""The token-level interface that each local model implements."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from captiond_core.images.decode import DecodedImage, ResizeSpec
from captiond_core.schemas.capabilities import ModelCapabilities
from captiond_core.schemas.options import MAX_TOKENS, Options

T = TypeVar("T")

# A computation that yields after each small unit of work, and returns its result.
Steps = Generator[None, None, T]

# Decoding considers only this many tokens per sequence, so a GPU need not copy all logits back.
TOP_K = 32


class ModelInput(NamedTuple):
    image: DecodedImage | None
    options: Options
    uses_alternate_prompt: bool = False  # must directly follow an input with the same image
    image_embeds: Any = None  # one image's encoder output, for a runner that accepts it

    def require_image(self) -> DecodedImage:
        if self.image is None:
            raise ValueError("image is None, and this runner does not accept image_embeds")
        return self.image


class TopLogprobs(NamedTuple):
    """The most probable next tokens of one sequence, in descending order."""

    token_ids: list[int]
    logprobs: list[float]


class BatchTooLargeError(Exception):
    """The device ran out of memory. The runner remains usable for a smaller batch."""


@dataclass(frozen=True, kw_only=True)
class RunnerInfo:
    revision: str  # of the weights
    engine_build: str  # identifies the other runner settings that affect a caption
    device: str = "cpu"
    capabilities: ModelCapabilities
    supports_alternate_prompt: bool = False
    supports_preemption: bool = False  # another batch may run between two steps of a batch
    encodes_in_parallel: bool = False  # `preprocess_input` runs the encoder, on one core per image
    needs_punctuation: bool = False  # the model emits no initial capital and no final period
    stops_on_eos: bool = False  # a caption ends only at EOS, not at the end of a sentence
    caption_tokens: int = 0  # raises the default token limit
    # Defaults for the options of the same names.
    beams: int = 1
    no_repeat_ngram: int | None = None
    length_penalty: float = 1
    max_batch_size: int
    max_tokens: int = MAX_TOKENS
    eos_token_ids: frozenset[int]

    def get_token_limit(self, options: Options) -> int:
        requested_limit = options.max_tokens or max(options.token_limit, self.caption_tokens)
        return min(requested_limit, self.max_tokens)


class DecodeBatch(Protocol):
    """Sequences and their KV cache. A sequence's output never depends on the other rows."""

    def decode_step(self, token_ids: Sequence[int]) -> list[TopLogprobs]:
        """Append `token_ids[i]` to row i, and run the decoder."""

    def reorder_cache(self, indices: Sequence[int]) -> None:
        """Make row i hold the old row `indices[i]`. Indices may repeat."""


PrefillOutput = tuple[DecodeBatch, list[TopLogprobs]]


class ModelRunner(ABC):
    info: RunnerInfo

    @abstractmethod
    def get_resize_spec(self, options: Options) -> ResizeSpec: ...

    @abstractmethod
    def get_max_sequences(self, model_input: ModelInput) -> int:
        """Return how many sequences of this input's length fit in memory together."""

    @abstractmethod
    def prefill(
        self, inputs: Sequence[ModelInput], *, max_steps: int, max_sequences: int
    ) -> PrefillOutput:
        """Start a batch with one row per input. Beam search may grow it to `max_sequences` rows."""

    @abstractmethod
    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Return the text of `token_ids`, including the first token's leading space."""

    def preprocess_input(self, model_input: ModelInput) -> ModelInput:
        """Preprocess `model_input` before batching. Must be thread-safe."""
        return model_input

    def prefill_in_steps(
        self, inputs: Sequence[ModelInput], *, max_steps: int, max_sequences: int
    ) -> Steps[PrefillOutput]:
        """Run `prefill`. A runner that can split it overrides this to yield between images."""
        yield from ()
        return self.prefill(inputs, max_steps=max_steps, max_sequences=max_sequences)

    def cancel_background_work(self) -> None:  # noqa: B027 - an optional override
        """Cancel background encoding on preemption. The preempted batch recomputes it later."""


def run_to_completion(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as stop_iteration:
        result: T = stop_iteration.value
        return result


def compute_top_logprobs(logits: NDArray[np.float32]) -> list[TopLogprobs]:
    """`logits` has the shape (sequences, vocabulary size). Ties are ordered by token id."""
    top_k = min(TOP_K, logits.shape[1])
    token_ids = np.argpartition(logits, -top_k)[:, -top_k:]
    top_logits = np.take_along_axis(logits, token_ids, 1)
    order = np.lexsort((token_ids, -top_logits))
    token_ids = np.take_along_axis(token_ids, order, 1)
    top_logits = np.take_along_axis(top_logits, order, 1)
    shifted_logits = logits - top_logits[:, :1]
    normalizers = np.exp(shifted_logits, out=shifted_logits).sum(1, keepdims=True)
    logprobs = top_logits - top_logits[:, :1] - np.log(normalizers)
    return list(map(TopLogprobs, token_ids.tolist(), logprobs.tolist()))


def get_eos_token_ids(tokenizer: Any, *extra_token_ids: int) -> frozenset[int]:
    """Treat every special token as EOS, because none belongs in a caption."""
    added_tokens = tokenizer.get_added_tokens_decoder()
    special_token_ids = (token_id for token_id, token in added_tokens.items() if token.special)
    return frozenset({*extra_token_ids, *special_token_ids})
