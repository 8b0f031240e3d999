"""Validation of a model in training, with the same decoding as in serving."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from more_itertools import chunked

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.captioner import generate_captions
from captiond_core.inference.runner import ModelInput, ModelRunner
from captiond_core.schemas.options import Options
from captiond_training.common.history import HistoryRecord
from captiond_training.data.datasets import Example
from captiond_training.evaluation.bootstrap import FloatArray, MetricResult
from captiond_training.evaluation.metrics import CIDER, CaptionScorer

LossTotals = FloatArray  # [nll_sum, correct_count, token_count]

_DIVERGENCE_THRESHOLD = 100


class Validator:
    """`get_image_embeds` maps keys of `examples` to a batch of encoder outputs."""

    def __init__(
        self,
        examples: Mapping[str, Example],
        runner: ModelRunner,
        get_image_embeds: Callable[[Sequence[str]], Any],
    ) -> None:
        self._digests = list(examples)
        self._runner = runner
        self._get_image_embeds = get_image_embeds
        references = [example.references for example in examples.values()]
        self._scorer = CaptionScorer(references, with_meteor=False)

    def score_captions(self, options: Options) -> dict[str, MetricResult]:
        """Generate a caption for every example, and score the captions against the references."""
        inputs = (
            ModelInput(None, options, image_embeds=image_embeds)
            for digests in chunked(self._digests, self._runner.info.max_batch_size)
            for image_embeds in self._get_image_embeds(digests)
        )
        captions = generate_captions(self._runner, inputs)
        return self._scorer.compute_metrics([caption.text for caption in captions])

    def compute_metrics(
        self, loss_totals: LossTotals, options: Options, *, recipe_section: str
    ) -> HistoryRecord:
        """Return the history's validation columns, given the validation set's `loss_totals`."""
        check_divergence(loss_totals, recipe_section)
        nll_sum, correct_count, token_count = loss_totals
        return {
            "validation_loss": nll_sum / token_count,
            "validation_perplexity": math.exp(nll_sum / token_count),
            "validation_accuracy": correct_count / token_count,
            "validation_cider": self.score_captions(options)[CIDER].value,
        }


def compute_train_metrics(loss_totals: LossTotals) -> HistoryRecord:
    nll_sum, correct_count, token_count = loss_totals
    return {"train_loss": nll_sum / token_count, "train_accuracy": correct_count / token_count}


def check_divergence(loss_totals: LossTotals, recipe_section: str) -> None:
    """Raise if the mean loss is NaN or reaches `_DIVERGENCE_THRESHOLD`."""
    nll_sum, _, token_count = loss_totals
    if not nll_sum / token_count < _DIVERGENCE_THRESHOLD:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST, f"Training diverged. Lower {recipe_section}.learning_rate."
        )
