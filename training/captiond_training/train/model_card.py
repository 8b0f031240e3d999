"""The README.md of a trained model."""

from collections.abc import Mapping, Sequence

from captiond_core import __version__
from captiond_training.common.history import HistoryRecord, find_best_record
from captiond_training.common.model_card import (
    FRONT_MATTER,
    PLOT_SECTION,
    USAGE_SECTION,
    format_data_section,
    format_markdown_table,
)
from captiond_training.data.splits import Splits
from captiond_training.evaluation.bootstrap import MetricResult
from captiond_training.train.recipe import TrainRecipe


def build_scores_table(
    scores_by_strategy: Mapping[str, Mapping[str, MetricResult]],
) -> list[list[str]]:
    """Return a header and one row per metric, with one column per decoding strategy."""
    rows = [
        [
            metric_name,
            *(
                format(results[metric_name].to_estimate())
                for results in scores_by_strategy.values()
            ),
        ]
        for metric_name in next(iter(scores_by_strategy.values()))
    ]
    return [["", *scores_by_strategy], *rows]


def format_model_card(
    recipe: TrainRecipe,
    splits: Splits,
    *,
    encoder_source: str,
    word_count: int,
    history: Sequence[HistoryRecord],
    scores_table: Sequence[Sequence[str]],
) -> str:
    best_record = find_best_record(history)
    return "\n".join(
        [
            FRONT_MATTER,
            f"# A {recipe.encoder.kind} and {recipe.decoder.kind} captioner\n",
            f"Trained by captiond {__version__} with `recipe.yaml`. The vocabulary has "
            f"{word_count:,} words. Use it only on images similar to its training data.\n",
            USAGE_SECTION,
            format_data_section(splits),
            f"- The encoder is frozen. Its weights are `{encoder_source}`, under their license.\n",
            "## Scores\n",
            f"Epoch {best_record['epoch']} of {len(history)} was selected on the validation split, "
            "so these scores are slightly optimistic. Validation perplexity is "
            f"{best_record['validation_perplexity']:.1f}, and token accuracy is "
            f"{best_record['validation_accuracy']:.1%}. Parentheses show 95% intervals.\n",
            format_markdown_table(scores_table),
            PLOT_SECTION,
        ]
    )
