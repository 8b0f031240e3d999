"""The exporter protocol, and the parity check between an exported model and its original."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from more_itertools import chunked
from numpy.typing import NDArray
from pydantic import BaseModel

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.images.decode import DecodedImage
from captiond_core.inference.captioner import generate_captions
from captiond_core.inference.runner import ModelInput, ModelRunner
from captiond_core.schemas.options import Options
from captiond_training.evaluation.bootstrap import Estimate
from captiond_training.evaluation.metrics import CIDER, CaptionScorer

_MIN_FLOAT_COSINE = 0.9999
_MIN_INT8_COSINE = 0.97
_MIN_EQUAL_CAPTION_FRACTION = 0.9
_BATCH_SIZE = 8


class ParitySample(NamedTuple):
    images: Sequence[DecodedImage]
    references: Sequence[Sequence[str]] | None = None


@dataclass(frozen=True)
class WebBundle:
    graphs: dict[str, Path]  # keyed by the names that worker.js uses
    token_bytes: Sequence[bytes]  # indexed by token id
    config: dict[str, Any]


class Exporter(Protocol):
    """An exporter writes its graphs on construction."""

    int8: bool
    max_logit_error: float

    @property
    def original(self) -> ModelRunner: ...

    @property
    def exported(self) -> ModelRunner: ...

    def compute_features(self, images: Sequence[DecodedImage]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the outputs of the original encoder and of the exported encoder."""

    def compute_logit_error(self, images: Sequence[DecodedImage]) -> float: ...

    def build_web_bundle(self) -> WebBundle: ...


class ParityReport(BaseModel):
    """The content of export.json."""

    int8: bool
    pictures: int
    feature_cosine: float  # the mean over all feature vectors
    logit_error: float
    equal_captions: float
    cider: Estimate | None = None  # of the original model
    cider_change: Estimate | None = None


def check_parity(exporter: Exporter, sample: ParitySample) -> ParityReport:
    """Compare both models on `sample`. Raise if the difference exceeds the tolerances."""
    cosines = []
    logit_errors = []
    expected_captions: list[str] = []
    actual_captions: list[str] = []
    for images in chunked(sample.images, _BATCH_SIZE):
        expected_features, actual_features = exporter.compute_features(images)
        norm_products = np.linalg.norm(expected_features, axis=-1) * np.linalg.norm(
            actual_features, axis=-1
        )
        cosines.append(
            (expected_features * actual_features).sum(-1) / np.maximum(norm_products, 1e-30)
        )
        logit_errors.append(exporter.compute_logit_error(images))
        expected_captions += _caption_images(exporter.original, images)
        actual_captions += _caption_images(exporter.exported, images)
    report = ParityReport(
        int8=exporter.int8,
        pictures=len(sample.images),
        feature_cosine=round(float(np.concatenate(cosines).mean()), 6),
        logit_error=round(float(np.max(logit_errors)), 6),
        equal_captions=round(float(np.mean(np.equal(actual_captions, expected_captions))), 4),
    )
    if sample.references:
        scorer = CaptionScorer(sample.references, with_meteor=False)
        original_cider = scorer.compute_metrics(expected_captions)[CIDER]
        exported_cider = scorer.compute_metrics(actual_captions)[CIDER]
        report.cider = original_cider.to_estimate()
        report.cider_change = exported_cider.compute_paired_difference(original_cider)
    if report.int8:
        # On solid-color images, int8 lowers `feature_cosine` much more than `equal_captions`.
        is_within_tolerance = (
            report.feature_cosine >= _MIN_INT8_COSINE
            or report.equal_captions >= _MIN_EQUAL_CAPTION_FRACTION
        )
    else:
        is_within_tolerance = report.feature_cosine >= _MIN_FLOAT_COSINE
    if not (is_within_tolerance and report.logit_error <= exporter.max_logit_error):
        raise CaptiondError(
            ErrorCode.MODEL_UNAVAILABLE,
            "The exported graphs failed the parity check and were discarded: "
            f"{report.model_dump_json(exclude_none=True)}",
        )
    return report


def _caption_images(runner: ModelRunner, images: Sequence[DecodedImage]) -> list[str]:
    inputs = [ModelInput(image, Options()) for image in images]
    return [caption.text for caption in generate_captions(runner, inputs)]
