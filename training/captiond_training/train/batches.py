"""Batches of cached image features and tokenized captions."""

import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from more_itertools import chunked

from captiond_core.inference.models.encoder_decoder.framework import tf
from captiond_core.inference.models.encoder_decoder.manifest import Manifest
from captiond_core.inference.models.encoder_decoder.runner import Array
from captiond_core.inference.models.encoder_decoder.vocabulary import (
    END_TOKEN_ID,
    START_TOKEN_ID,
    Vocabulary,
)
from captiond_training.data.datasets import Example
from captiond_training.train.features import FeatureStore

_CAPTIONS_PER_ROW = 5
_BATCHES_PER_BUCKET = 16  # the rows of a bucket are sorted by length, to reduce padding


class BatchLoader:
    """A row is one image with several captions, so the image is processed once per row."""

    def __init__(
        self,
        examples: Mapping[str, Example],
        feature_store: FeatureStore,
        vocabulary: Vocabulary,
        manifest: Manifest,
        batch_size: int,
    ) -> None:
        self._feature_store = feature_store
        self._batch_size = batch_size
        self._rows: list[tuple[str, list[list[int]]]] = []
        for digest, example in examples.items():
            # Truncation also removes END_TOKEN_ID, so the model is not trained to stop early.
            captions = [
                [START_TOKEN_ID, *vocabulary.tokenize(text), END_TOKEN_ID][: manifest.max_words + 2]
                for text in example.references
            ]
            self._rows += [(digest, chunk) for chunk in chunked(captions, _CAPTIONS_PER_ROW)]
        self.signature = (
            tf.TensorSpec((None, *manifest.features), tf.float16),
            tf.TensorSpec((None, None, None), tf.int32),
        )

    def __len__(self) -> int:
        return math.ceil(len(self._rows) / self._batch_size)

    def build_dataset(self, *, seed: str = "", view_count: int = 1) -> Any:
        """Return a `tf.data.Dataset` of one shuffled epoch."""
        options = tf.data.Options()
        # Autotuning gives no speedup, and joining its sleeping thread delays the end of each epoch.
        options.autotune.enabled = False
        dataset = tf.data.Dataset.from_generator(
            lambda: self._generate_batches(random.Random(seed), view_count),
            output_signature=self.signature,
        )
        return dataset.prefetch(2).with_options(options)

    def _generate_batches(
        self, rng: random.Random, view_count: int
    ) -> Iterator[tuple[Array, Array]]:
        shuffled_rows = rng.sample(self._rows, len(self._rows))
        batches: list[list[tuple[str, list[list[int]]]]] = []
        for bucket in chunked(shuffled_rows, self._batch_size * _BATCHES_PER_BUCKET):
            bucket.sort(key=lambda row: max(map(len, row[1])))
            batches += chunked(bucket, self._batch_size)
        for batch in rng.sample(batches, len(batches)):
            max_caption_count = max(len(captions) for _, captions in batch)
            max_length = max(len(caption) for _, captions in batch for caption in captions)
            token_ids = np.zeros((len(batch), max_caption_count, max_length), np.int32)
            for row_index, (_, captions) in enumerate(batch):
                for caption_index, caption in enumerate(captions):
                    token_ids[row_index, caption_index, : len(caption)] = caption
            features = [
                self._feature_store.load_view(digest, rng.randrange(view_count))
                for digest, _ in batch
            ]
            yield np.stack(features), token_ids
