"""An evaluation's output: metrics.json, predictions.jsonl, report.html and the summary table."""

import base64
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated

import jinja2
from pydantic import BaseModel, ConfigDict, Field

from captiond_training.evaluation.bootstrap import Estimate
from captiond_training.evaluation.metrics import CIDER
from captiond_training.evaluation.scoring import RunSummary, ScoredPrediction

METRICS_FILE = "metrics.json"
PREDICTIONS_FILE = "predictions.jsonl"
REPORT_FILE = "report.html"
OUTPUT_FILES = (METRICS_FILE, PREDICTIONS_FILE, REPORT_FILE)

_MAX_THUMBNAILS = 1000  # limits report.html to about 10 MB
_TEXT_STAT_LABELS = {
    "distinct_1": "distinct-1",
    "distinct_2": "distinct-2",
    "unique_captions": "unique captions",
    "repetitive": "repetitive",
    "empty": "empty",
    "cut_off": "cut off",
}


class DatasetInfo(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    captions: str
    captions_sha256: str
    images: str
    split: str | None
    limit: int | None
    scored_images: int
    references_per_image: float
    # The reason for each excluded image, keyed by name.
    exclusions: Annotated[dict[str, str], Field(alias="left_out")]


class Evaluation(BaseModel):
    """The content of metrics.json."""

    captiond: str
    created_at: datetime
    data: DatasetInfo
    clip_model: str | None
    notes: list[str]
    runs: list[RunSummary]


def write_report(
    output_directory: Path,
    evaluation: Evaluation,
    rows_by_run: Sequence[Sequence[ScoredPrediction]],
    load_thumbnail: Callable[[str], bytes | None],
) -> None:
    """Write `OUTPUT_FILES`. Every list in `rows_by_run` must have the same image order.

    `load_thumbnail` maps a row's `file_name` to a JPEG, or to None if the image is unreadable.
    """
    metrics_json = evaluation.model_dump_json(indent=2) + "\n"
    (output_directory / METRICS_FILE).write_text(metrics_json, "utf-8")
    with (output_directory / PREDICTIONS_FILE).open("w", encoding="utf-8") as file:
        file.writelines(f"{row.model_dump_json()}\n" for rows in rows_by_run for row in rows)
    rows_by_image = sorted(
        zip(*rows_by_run, strict=True), key=lambda rows: sum(row.scores[CIDER] for row in rows)
    )
    thumbnails_and_rows = [
        (base64.b64encode(load_thumbnail(rows[0].file_name) or b"").decode(), rows)
        for rows in rows_by_image[:_MAX_THUMBNAILS]
    ]
    jinja_environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True
    )
    html = jinja_environment.get_template(REPORT_FILE).render(
        evaluation=evaluation,
        table=build_table(evaluation),
        images=thumbnails_and_rows,
        cider=CIDER,
    )
    (output_directory / REPORT_FILE).write_text(html, "utf-8")


def build_table(evaluation: Evaluation) -> list[list[str]]:
    """Return a header and one row per metric, with one column per run."""
    runs = evaluation.runs
    header = ["", *(run.name for run in runs)]
    estimates_by_label = {
        name: [_format_estimate(run.metrics[name]) for run in runs] for name in runs[-1].metrics
    }
    estimates_by_label[f"{CIDER} against the first"] = [
        f"{run.differences[CIDER]:+}" if run.differences else "" for run in runs
    ]
    estimates_by_label[f"confidence with {CIDER}, by rank"] = [
        _format_estimate(run.confidence_vs_cider) for run in runs
    ]
    rows = [[label, *cells] for label, cells in estimates_by_label.items() if any(cells)]
    return [header, *rows, *build_reference_free_rows(runs)]


def build_reference_free_rows(runs: Sequence[RunSummary]) -> list[list[str]]:
    """Return the table rows for text statistics and latency."""
    cells_by_label = {
        label: [f"{run.text[name]:.1%}" for run in runs]
        for name, label in _TEXT_STAT_LABELS.items()
    }
    cells_by_label["words per caption"] = [f"{run.text['mean_words']:.1f}" for run in runs]
    cells_by_label["ms per image, p50 / p95"] = [
        f"{run.latency.p50_ms:.0f} / {run.latency.p95_ms:.0f}" if run.latency else ""
        for run in runs
    ]
    cells_by_label["images per second"] = [
        f"{run.latency.images_per_second:.2f}" if run.latency else "" for run in runs
    ]
    return [[label, *cells] for label, cells in cells_by_label.items() if any(cells)]


def _format_estimate(estimate: Estimate | None) -> str:
    return "" if estimate is None else format(estimate)
