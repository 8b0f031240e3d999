"""Consensus among the captions of one image. An n-gram that few of them share is often wrong."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from captiond_core.inference.decoding.beam_search import Hypothesis

_STOP_WORDS = frozenset("a an and are at in is it its of on the there to with".split())  # noqa: SIM905
_MIN_AGREEMENT = 0.01

_Ngrams = set[tuple[str, ...]]


def rerank_by_consensus(hypotheses: Sequence[Hypothesis]) -> list[Hypothesis]:
    """Score each hypothesis by its confidence-weighted mean similarity to all `hypotheses`."""
    ngram_sets = [_extract_ngrams(hypothesis.text) for hypothesis in hypotheses]
    weights = [hypothesis.confidence**2 for hypothesis in hypotheses]
    rescored_hypotheses = []
    for hypothesis, ngrams in zip(hypotheses, ngram_sets, strict=True):
        similarities = (
            _compute_cosine_similarity(ngrams, other_ngrams) for other_ngrams in ngram_sets
        )
        score = sum(map(operator.mul, weights, similarities)) / (sum(weights) or 1)
        # The geometric mean of `confidence` and `score` predicts quality better than either.
        confidence = round(math.sqrt(hypothesis.confidence * score), 4)
        rescored_hypotheses.append(replace(hypothesis, score=score, confidence=confidence))
    return rescored_hypotheses


def compute_sample_weights(captions: Sequence[str], *, power: float) -> list[float]:
    """Return each caption's agreement with the others raised to `power`, scaled to a mean of 1."""
    ngram_sets = list(map(_extract_ngrams, captions))
    weights = []
    for ngrams in ngram_sets:
        agreement = sum(
            _compute_cosine_similarity(ngrams, other_ngrams)
            for other_ngrams in ngram_sets
            if other_ngrams is not ngrams
        )
        weights.append(max(_MIN_AGREEMENT, agreement) ** power)
    return [weight * len(weights) / sum(weights) for weight in weights]


def _compute_cosine_similarity(left_ngrams: _Ngrams, right_ngrams: _Ngrams) -> float:
    return len(left_ngrams & right_ngrams) / math.sqrt(len(left_ngrams) * len(right_ngrams) or 1)


def _extract_ngrams(text: str) -> _Ngrams:
    """Return the unigrams and bigrams of `text`, except those made only of stop words."""
    words = re.findall(r"\w+", text.lower())
    return {ngram for ngram in (*zip(words), *pairwise(words)) if not _STOP_WORDS.issuperset(ngram)}
