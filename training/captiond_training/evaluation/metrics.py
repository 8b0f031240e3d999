"""BLEU, ROUGE-L, CIDEr-D and METEOR, computed by pycocoevalcap."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import numpy as np
from pycocoevalcap.bleu.bleu_scorer import BleuScorer
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge

from captiond_training.evaluation.bootstrap import FloatArray, MetricResult, bootstrap_statistic
from captiond_training.evaluation.text_stats import split_words

CIDER = "CIDEr-D"


class CaptionScorer:
    """Scores captions against fixed references. Exiting the context stops METEOR's JVM."""

    def __init__(self, references: Sequence[Sequence[str]], *, with_meteor: bool = True) -> None:
        self._references = {
            index: list(map(_normalize_text, captions)) for index, captions in enumerate(references)
        }
        self._meteor = None
        self.meteor_warning: str | None = None
        if with_meteor and shutil.which("java"):
            self._meteor = Meteor()
        elif with_meteor:
            self.meteor_warning = "METEOR is omitted: it needs Java, which is not on PATH."

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_meteor()

    def compute_metrics(self, captions: Sequence[str]) -> dict[str, MetricResult]:
        """Return the results by metric name. `captions` has the order of the references."""
        hypotheses = {index: [_normalize_text(text)] for index, text in enumerate(captions)}
        results = self._compute_bleu(hypotheses)
        for name, scorer in (("ROUGE-L", Rouge()), (CIDER, Cider())):
            _, image_scores = scorer.compute_score(self._references, hypotheses)
            results[name] = MetricResult.from_image_scores(image_scores)
        if self._meteor is not None:
            try:
                corpus_score, image_scores = self._meteor.compute_score(
                    self._references, hypotheses
                )
            except (OSError, ValueError):
                self._meteor.lock.release()  # otherwise Meteor.__del__ deadlocks on this lock
                self._stop_meteor()
                self.meteor_warning = "METEOR is omitted: its Java process failed."
            else:
                # METEOR's `corpus_score` is not a mean, so offset the resampled means to match it.
                mean_result = MetricResult.from_image_scores(image_scores)
                resampled_scores = np.clip(
                    mean_result.resampled + corpus_score - mean_result.value, 0, 1
                )
                results["METEOR"] = MetricResult(
                    corpus_score, mean_result.per_image, resampled_scores
                )
        return results

    def _stop_meteor(self) -> None:
        if self._meteor is not None:
            with suppress(OSError), self._meteor.meteor_p as java_process:
                java_process.kill()
            self._meteor = None

    def _compute_bleu(self, hypotheses: dict[int, list[str]]) -> dict[str, MetricResult]:
        scorer = BleuScorer(n=4)
        for index, [caption] in hypotheses.items():
            scorer += (caption, self._references[index])
        corpus_scores, image_scores = scorer.compute_score(option="closest")
        count_rows = []
        for stats in scorer.ctest:
            reference_length = _find_closest_length(stats["reflen"], stats["testlen"])
            count_rows.append(
                [*stats["correct"], *stats["guess"], stats["testlen"], reference_length]
            )
        count_matrix = np.array(count_rows, np.float64)
        image_count = len(count_matrix)
        resampled_scores = bootstrap_statistic(
            lambda indices: _compute_corpus_bleu(
                np.bincount(indices, minlength=image_count) @ count_matrix
            ),
            image_count,
        )
        return {
            f"BLEU-{index + 1}": MetricResult(
                corpus_score, np.array(image_scores[index]), resampled_scores[:, index]
            )
            for index, corpus_score in enumerate(corpus_scores)
        }


def _compute_corpus_bleu(summed_counts: FloatArray) -> FloatArray:
    """Return BLEU-1 to BLEU-4 from `summed_counts`, without recounting n-grams per resample."""
    match_counts, ngram_counts, (hypothesis_length, reference_length) = np.split(
        summed_counts, [4, 8]
    )
    precisions = (match_counts + 1e-15) / (ngram_counts + 1e-9)
    brevity_penalty = np.exp(min(0, 1 - reference_length / max(hypothesis_length, 1)))
    return np.asarray(np.cumprod(precisions) ** (1 / np.arange(1, 5)) * brevity_penalty)


def _find_closest_length(lengths: Sequence[int], target_length: int) -> int:
    return min(lengths, key=lambda length: (abs(length - target_length), length))


def _normalize_text(text: str) -> str:
    return " ".join(split_words(text))
