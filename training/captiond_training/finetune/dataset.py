"""The fine-tuning dataset: tokenized captions and image embeddings."""

import random
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from more_itertools import chunked

from captiond_core.images.decode import DecodedImage
from captiond_core.inference.checkpoints.finetune_config import FinetuneConfig
from captiond_core.inference.decoding.logits_processors import get_banned_tokens
from captiond_core.schemas.options import MAX_TOKENS
from captiond_core.settings import Settings
from captiond_training.data.datasets import Example, load_image
from captiond_training.data.feature_cache import FeatureCache
from captiond_training.finetune.architectures import Tensor, TrainableModel

_MAX_CAPTIONS_PER_SAMPLE = 5
_NGRAM_SIZES = (None, 4, 6, 8, 12, 16, 32)  # `no_repeat_ngram` candidates, strictest first
_NGRAM_CHECK_CAPTION_COUNT = 300
_MAX_BANNED_CAPTION_FRACTION = 0.05
_SPACE_BEFORE_PUNCTUATION = re.compile(r" (?=[.,](?: |$)|'s\b)")  # as in Flickr's token files


class Sample(NamedTuple):
    """One image with a subset of its captions, as token ids and as text."""

    digest: str
    caption_ids: list[list[int]]
    texts: Sequence[str] = ()

    @property
    def token_count(self) -> int:
        return sum(map(len, self.caption_ids))


class CaptionDataset:
    def __init__(
        self, model: TrainableModel, examples: Mapping[str, Example], settings: Settings
    ) -> None:
        self.model = model
        self._examples = examples
        self._settings = settings
        self._cache = FeatureCache(f"{model.checkpoint.revision}-{model.encoder_build}", settings)
        self._caption_ids = {
            digest: [self._tokenize_caption(text) for text in example.references]
            for digest, example in examples.items()
        }

    def __len__(self) -> int:
        return len(self._examples)

    def build_finetune_config(self, base_name: str) -> FinetuneConfig:
        """Return the strictest decoding limits that can still generate this dataset's captions."""
        captions = [
            tuple(token_ids)
            for caption_ids in self._caption_ids.values()
            for token_ids in caption_ids
        ]
        p99_length = float(np.percentile(list(map(len, captions)), 99))
        return FinetuneConfig(
            base=base_name,
            caption_tokens=min(MAX_TOKENS, round(1.25 * p99_length)),
            no_repeat_ngram=_select_ngram_size(captions[:_NGRAM_CHECK_CAPTION_COUNT]),
        )

    def build_batches(self, batch_size: int, *, seed: str = "") -> list[list[Sample]]:
        """Return the batches of one epoch, shuffled with `seed`."""
        rng = random.Random(seed)
        samples = []
        for digest, caption_ids in self._caption_ids.items():
            caption_count = min(len(caption_ids), _MAX_CAPTIONS_PER_SAMPLE)
            indices = rng.sample(range(len(caption_ids)), caption_count)
            texts = [self._examples[digest].references[index] for index in indices]
            samples.append(Sample(digest, [caption_ids[index] for index in indices], texts))
        rng.shuffle(samples)
        return list(chunked(samples, batch_size))

    def get_image_embeds(self, digests: Sequence[str]) -> Tensor:
        """Return the encoder's output, from the feature cache while the encoder is frozen."""
        model = self.model
        if next(model.encoder_output_modules[0].parameters()).requires_grad:
            with model.enable_autocast():
                return model.encode_images(list(map(self._load_image, digests)))
        for digest in digests:
            if digest not in self._cache:
                self._cache[digest] = model.encode_frozen_image(self._load_image(digest))
        return model.to_tensor(np.stack([self._cache[digest] for digest in digests])).float()

    def _tokenize_caption(self, caption: str) -> list[int]:
        text = _SPACE_BEFORE_PUNCTUATION.sub("", " ".join(caption.split()))
        # Truncation also removes the EOS token, so the model is not trained to stop at MAX_TOKENS.
        return [*self.model.tokenize_caption(text), self.model.eos_token_id][:MAX_TOKENS]

    def _load_image(self, digest: str) -> DecodedImage:
        return load_image(self._examples[digest].source, self.model.resize_spec, self._settings)


def _select_ngram_size(captions: Sequence[tuple[int, ...]]) -> int | None:
    """Return the first size that bans at most `_MAX_BANNED_CAPTION_FRACTION`, or 0 (disabled)."""
    for ngram_size in _NGRAM_SIZES:
        banned_count = sum(
            any(
                token_id in get_banned_tokens(caption[:index], ngram_size)
                for index, token_id in enumerate(caption)
            )
            for caption in captions
        )
        if banned_count <= _MAX_BANNED_CAPTION_FRACTION * len(captions):
            return ngram_size
    return 0
