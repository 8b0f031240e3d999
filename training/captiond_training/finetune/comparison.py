"""Comparison of the tuned model with its base: the held-out splits and the formatted results."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from captiond_core import __version__
from captiond_training.common.history import HistoryRecord, find_best_record
from captiond_training.common.model_card import (
    FRONT_MATTER,
    PLOT_SECTION,
    USAGE_SECTION,
    format_data_section,
    format_markdown_table,
)
from captiond_training.data.datasets import Example
from captiond_training.data.errors import DatasetError
from captiond_training.data.splits import Splits
from captiond_training.evaluation.bootstrap import Estimate
from captiond_training.evaluation.metrics import CIDER
from captiond_training.evaluation.report import Evaluation, build_reference_free_rows

_MAX_VALIDATION_IMAGES = 200
_MAX_TEST_IMAGES = 500
_RECOMMENDED_TEST_IMAGES = 50
_RECOMMENDED_TRAIN_IMAGES = 50
_MIN_BOOTSTRAP_IMAGES = 10  # with fewer images, bootstrap intervals underestimate the variance
_TEST_IMAGES_PER_MINUTE = 15  # on two CPU cores, testing takes 1/8 of `max_minutes`
_CIDER_CHANGE_STD = 0.5  # the standard deviation of the per-image change in CIDEr-D
_SUMMARY_LABELS = {"better": "Better in", "WORSE": "Worse in", "unclear": "No clear change in"}


class EvalSplits(NamedTuple):
    """`validation` selects the best round, so the final comparison uses the disjoint `test`."""

    validation: dict[str, Example]
    validation_limit: int  # the number of validation images that fit the time limit
    test: list[Example]

    @classmethod
    def from_examples(
        cls, examples: Mapping[str, Example], max_minutes: float | None
    ) -> "EvalSplits":
        if len(examples) < 2:
            raise DatasetError(
                "Fine-tuning needs at least 2 held-out images, one for validation and one for "
                f"testing, but has {len(examples)}. Add more images."
            )
        test_limit = max(
            _RECOMMENDED_TEST_IMAGES, round(_TEST_IMAGES_PER_MINUTE * (max_minutes or 60))
        )
        digests = sorted(examples)
        validation_count = max(1, min(len(digests) // 3, _MAX_VALIDATION_IMAGES))
        test_digests = digests[validation_count:][: min(_MAX_TEST_IMAGES, test_limit)]
        return cls(
            validation={digest: examples[digest] for digest in digests[:validation_count]},
            validation_limit=test_limit // 2,
            test=[examples[digest] for digest in test_digests],
        )

    def get_warnings(self, train_image_count: int) -> list[str]:
        warnings = []
        if len(self.test) < _RECOMMENDED_TEST_IMAGES:
            min_detectable_change = 2 * _CIDER_CHANGE_STD / math.sqrt(len(self.test))
            warnings.append(
                f"The test split is small: on {len(self.test)} images, a change in {CIDER} under "
                f"about {min_detectable_change:.2f} is not significant. Detecting a modest gain "
                f"needs {_RECOMMENDED_TEST_IMAGES} test images, from a dataset of about 400."
            )
        if train_image_count < _RECOMMENDED_TRAIN_IMAGES:
            warnings.append(
                f"With {train_image_count} training images, the model may underfit or overfit."
            )
        return warnings


def build_table(evaluation: Evaluation) -> list[list[str]]:
    """Return a header and one row per metric. `evaluation.runs` is [base, tuned]."""
    base_run, tuned_run = evaluation.runs
    rows = [["", "base", "tuned", "change", ""]]
    for name, change in (tuned_run.differences or {}).items():
        scores = (format(run.metrics[name]) for run in (base_run, tuned_run))
        rows.append([name, *scores, f"{change:+}", _classify_change(change, evaluation)])
    return rows + [[*row, "", ""] for row in build_reference_free_rows(evaluation.runs)]


def format_summary(evaluation: Evaluation) -> str:
    changes_by_metric = evaluation.runs[1].differences or {}
    sentences = [f"On {evaluation.data.scored_images:,} held-out images:"]
    for outcome, label in _SUMMARY_LABELS.items():
        metric_names = [
            name
            for name in changes_by_metric
            if _classify_change(changes_by_metric[name], evaluation) == outcome
        ]
        if metric_names:
            sentences.append(f"{label} {', '.join(metric_names)}.")
    return " ".join(sentences)


def _classify_change(change: Estimate, evaluation: Evaluation) -> str:
    if evaluation.data.scored_images >= _MIN_BOOTSTRAP_IMAGES:
        if change.low > 0:
            return "better"
        if change.high < 0:
            return "WORSE"
    return "unclear"


def format_model_card(base_name: str, splits: Splits, history: Sequence[HistoryRecord]) -> str:
    best_record = find_best_record(history)
    return "\n".join(
        [
            FRONT_MATTER,
            "# A fine-tuned captioner\n",
            f"Fine-tuned from `{base_name}`, whose license applies, by captiond {__version__} "
            "with `recipe.yaml`.\n",
            USAGE_SECTION,
            format_data_section(splits),
            f"- The weights are from round {history.index(best_record) + 1} of {len(history)}, "
            f"after {best_record['epoch']:.2f} epochs.",
            PLOT_SECTION,
        ]
    )


def format_comparison_section(evaluation: Evaluation) -> str:
    return (
        f"\n## Comparison with the base model\n\n{format_summary(evaluation)} These images were "
        "not used for training or validation. Parentheses show 95% intervals.\n\n"
        f"{format_markdown_table(build_table(evaluation))}\n"
    )
