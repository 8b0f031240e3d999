"""Bootstrap confidence intervals over images, and rank correlation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

FloatArray = NDArray[np.float64]

RESAMPLE_COUNT = 1000


class Estimate(BaseModel):
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __format__(self, sign: str) -> str:
        return f"{self.value:{sign}.3f} ({self.low:{sign}.3f} to {self.high:{sign}.3f})"


@dataclass(frozen=True)
class MetricResult:
    """One metric's score for the corpus, for each image, and for each bootstrap resample."""

    value: float
    per_image: FloatArray
    resampled: FloatArray

    @classmethod
    def from_image_scores(cls, image_scores: Sequence[float]) -> "MetricResult":
        """Use the mean of `image_scores` as the corpus score."""
        scores = np.asarray(image_scores, np.float64)
        resampled_means = bootstrap_statistic(lambda indices: scores[indices].mean(), len(scores))
        return cls(float(scores.mean()), scores, resampled_means)

    def to_estimate(self) -> Estimate:
        return _build_estimate(self.value, self.resampled)

    def compute_paired_difference(self, baseline: "MetricResult") -> Estimate:
        """Subtract `baseline` in each resample, which cancels the variance between images."""
        return _build_estimate(self.value - baseline.value, self.resampled - baseline.resampled)


def bootstrap_statistic(
    statistic: Callable[[NDArray[np.int64]], float | FloatArray], sample_size: int
) -> FloatArray:
    """Apply `statistic` to each resample's indices, which depend only on `sample_size`."""
    rng = np.random.default_rng(0)
    return np.array(
        [statistic(rng.integers(sample_size, size=sample_size)) for _ in range(RESAMPLE_COUNT)]
    )


def compute_rank_correlation(
    x_values: Sequence[float], y_values: Sequence[float]
) -> Estimate | None:
    """Return Spearman's correlation, or None if `x_values` or `y_values` is constant."""
    x_ranks, y_ranks = (
        np.unique(values, return_inverse=True)[1] for values in (x_values, y_values)
    )
    if not (x_ranks.any() and y_ranks.any()):
        return None

    def compute_sample_correlation(indices: NDArray[np.int64]) -> float:
        x_deviations = _center_ranks(x_ranks[indices])
        y_deviations = _center_ranks(y_ranks[indices])
        return float(
            x_deviations
            @ y_deviations
            / (np.sqrt((x_deviations @ x_deviations) * (y_deviations @ y_deviations)) or 1)
        )

    resampled_correlations = bootstrap_statistic(compute_sample_correlation, len(x_values))
    return _build_estimate(
        compute_sample_correlation(np.arange(len(x_values))), resampled_correlations
    )


def _build_estimate(value: float, resampled_values: FloatArray) -> Estimate:
    lower_bound, upper_bound = np.percentile(resampled_values, [2.5, 97.5])
    return Estimate(value=round(value, 4), low=round(lower_bound, 4), high=round(upper_bound, 4))


def _center_ranks(dense_ranks: NDArray[np.int64]) -> FloatArray:
    """Convert `dense_ranks` to fractional ranks with a mean of zero."""
    rank_counts = np.bincount(dense_ranks)
    return np.asarray(
        (np.cumsum(rank_counts) - rank_counts / 2)[dense_ranks] - len(dense_ranks) / 2
    )
