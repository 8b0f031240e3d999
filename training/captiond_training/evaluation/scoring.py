"""Scoring of evaluation runs. A run is the captions of one model or one predictions file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from captiond_training.data.datasets import Example
from captiond_training.evaluation.bootstrap import Estimate, MetricResult, compute_rank_correlation
from captiond_training.evaluation.metrics import CIDER, CaptionScorer
from captiond_training.evaluation.text_stats import (
    compute_distinct_ratio,
    is_repetitive,
    split_words,
)


@dataclass(frozen=True)
class Prediction:
    caption: str
    confidence: float | None = None
    truncated: bool = False
    latency_ms: float | None = None


@dataclass
class EvaluationRun:
    name: str
    provenance: dict[str, Any]
    predictions: Mapping[str, Prediction]  # keyed by `Example.source`, as is `clip_scores`
    images_per_second: float | None = None
    clip_scores: dict[str, float] = field(default_factory=dict)


class ScoredPrediction(BaseModel):
    """A line of predictions.jsonl."""

    model: str
    file_name: str
    caption: str
    confidence: float | None
    scores: dict[str, float]
    flags: list[str]
    latency_ms: float | None
    references: list[str]


class LatencyStats(BaseModel):
    """An image's latency is its decode time plus its fraction of the batch's inference time."""

    p50_ms: float
    p95_ms: float
    images_per_second: float


class RunSummary(BaseModel):
    """An entry of `runs` in metrics.json."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    name: str
    provenance: Annotated[dict[str, Any], Field(alias="made_by")]
    metrics: dict[str, Estimate]
    # Paired differences from the first run.
    differences: Annotated[dict[str, Estimate] | None, Field(alias="lead_over_first")]
    text: dict[str, float]
    latency: LatencyStats | None
    confidence_vs_cider: Estimate | None  # Spearman's correlation


def score_runs(
    runs: Sequence[EvaluationRun], examples: Sequence[Example], scorer: CaptionScorer
) -> list[tuple[RunSummary, list[ScoredPrediction]]]:
    """Return a summary and per-image rows for every run. The first run is the baseline."""
    scored_runs = []
    baseline_results: dict[str, MetricResult] = {}
    for run in runs:
        predictions = [run.predictions[example.source] for example in examples]
        results = scorer.compute_metrics([prediction.caption for prediction in predictions])
        if run.clip_scores:
            clip_scores = [run.clip_scores[example.source] for example in examples]
            results["CLIPScore"] = MetricResult.from_image_scores(clip_scores)
        rows = [
            ScoredPrediction(
                model=run.name,
                file_name=example.name,
                scores={name: round(results[name].per_image[index], 4) for name in results},
                flags=_get_flags(prediction),
                references=list(example.references),
                **vars(prediction),
            )
            for index, (example, prediction) in enumerate(zip(examples, predictions, strict=True))
        ]
        differences = None
        if baseline_results:
            differences = {
                name: results[name].compute_paired_difference(baseline_results[name])
                for name in results
            }
        else:
            baseline_results = results
        confidences = [prediction.confidence or 0 for prediction in predictions]
        cider_scores = results[CIDER].per_image.tolist()
        summary = RunSummary(
            name=run.name,
            provenance=run.provenance,
            metrics={name: result.to_estimate() for name, result in results.items()},
            differences=differences,
            text=_compute_text_stats(rows),
            latency=_compute_latency_stats(predictions, run.images_per_second),
            confidence_vs_cider=compute_rank_correlation(confidences, cider_scores),
        )
        scored_runs.append((summary, rows))
    return scored_runs


def _get_flags(prediction: Prediction) -> list[str]:
    words = split_words(prediction.caption)
    flags = {
        "empty": not words,
        "repetitive": is_repetitive(words),
        "cut_off": prediction.truncated,
    }
    return [name for name, is_set in flags.items() if is_set]


def _compute_text_stats(rows: Sequence[ScoredPrediction]) -> dict[str, float]:
    tokenized_captions = [split_words(row.caption) for row in rows]
    stats = {
        "distinct_1": compute_distinct_ratio(tokenized_captions, 1),
        "distinct_2": compute_distinct_ratio(tokenized_captions, 2),
        "unique_captions": len(set(map(tuple, tokenized_captions))) / len(rows),
    }
    for flag in ("repetitive", "empty", "cut_off"):
        stats[flag] = sum(flag in row.flags for row in rows) / len(rows)
    stats["mean_words"] = sum(map(len, tokenized_captions)) / len(rows)
    return {name: round(value, 4) for name, value in stats.items()}


def _compute_latency_stats(
    predictions: Sequence[Prediction], images_per_second: float | None
) -> LatencyStats | None:
    latencies_ms = [
        prediction.latency_ms for prediction in predictions if prediction.latency_ms is not None
    ]
    if not latencies_ms or images_per_second is None:
        return None
    p50_ms, p95_ms = np.percentile(latencies_ms, [50, 95]).round(1)
    return LatencyStats(p50_ms=p50_ms, p95_ms=p95_ms, images_per_second=round(images_per_second, 2))
