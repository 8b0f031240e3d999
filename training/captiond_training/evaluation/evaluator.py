"""The evaluation pipeline: caption a dataset with each model, score it, and write the report."""

import gc
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryFile

from captiond_core import __version__
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.entries import Entry
from captiond_core.images.decode import THUMBNAIL_SIDE_PX, ResizeSpec
from captiond_core.inference.captioner import Captioner
from captiond_core.inference.factory import load_runner
from captiond_core.offline import caption_files
from captiond_core.paths import escape_path
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings
from captiond_training.common.reporter import NULL_REPORTER, Reporter
from captiond_training.data.datasets import Dataset, Example, load_image
from captiond_training.evaluation import report
from captiond_training.evaluation.clip_score import ClipScorer
from captiond_training.evaluation.metrics import CaptionScorer
from captiond_training.evaluation.scoring import EvaluationRun, Prediction, score_runs

_MIN_RELIABLE_IMAGE_COUNT = 50
_MAX_EXCLUSION_WARNINGS = 5


def run_evaluation(
    captions_path: Path,
    images_directory: Path,
    output_directory: Path,
    *,
    settings: Settings,
    models: Sequence[str] = (),
    prediction_files: Sequence[Path] = (),
    options: Options | None = None,
    split: str | None = None,
    limit: int | None = None,
    encoding: str | None = None,
    clip_model: str | None = None,
    reporter: Reporter = NULL_REPORTER,
) -> report.Evaluation:
    """Score `models` and `prediction_files`, or `settings.model` if both are empty."""
    output_paths = {(output_directory / name).resolve() for name in report.OUTPUT_FILES}
    for path in (captions_path, *prediction_files):
        if path.resolve() in output_paths:
            raise CaptiondError(
                ErrorCode.INVALID_REQUEST, f"The report would overwrite {path}.", field="--output"
            )
    options = options or Options()
    models = list(dict.fromkeys(models)) if models or prediction_files else [settings.model]
    if not models and options.model_fields_set:
        raise CaptiondError(ErrorCode.INVALID_REQUEST, "Caption options require --model.")
    evaluator = Evaluator(
        captions_path,
        images_directory,
        split=split,
        encoding=encoding,
        settings=settings,
        reporter=reporter,
    )

    # Validate the inputs and write access to `output_directory` before running inference.
    file_runs = [evaluator.load_predictions(path) for path in prediction_files]
    for model in models[1:]:
        _load_captioner(model, settings).validate_options(options)
    clip_scorer = ClipScorer(clip_model, settings) if clip_model else None
    output_directory.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=output_directory).close()

    evaluator.sample_examples(limit)
    try:
        runs = [evaluator.run_model(model, options) for model in models] + file_runs
    except BaseException:
        with suppress(OSError):
            output_directory.rmdir()
        raise
    if clip_scorer is not None:
        evaluator.add_clip_scores(clip_scorer, runs)
        clip_model = f"{clip_model}@{clip_scorer.revision}"
    return evaluator.write_report(runs, output_directory, clip_model=clip_model)


class Evaluator:
    """Scores all runs on the same examples: an image missing from one run is excluded from all."""

    def __init__(
        self,
        captions_path: Path,
        images_directory: Path,
        *,
        split: str | None,
        encoding: str | None,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._captions_path = captions_path
        self._images_directory = images_directory
        self._settings = settings
        self._reporter = reporter
        self._dataset = Dataset(
            captions_path, images_directory, split=split, default_split="test", encoding=encoding
        )
        self._split = self._dataset.split
        self._examples = self._dataset.examples
        self._exclusions = dict(self._dataset.exclusions)
        self._limit: int | None = None

    def select_examples(self, examples: list[Example], *, split: str) -> None:
        """Evaluate only `examples`, and report them under the name `split`."""
        self._examples = examples
        self._exclusions = {}
        self._split = split

    def sample_examples(self, limit: int | None) -> None:
        """Reduce the examples to a seeded sample of at most `limit`."""
        self._limit = limit
        if limit and limit < len(self._examples):
            sorted_examples = sorted(self._examples, key=lambda example: example.name)
            self._examples = random.Random(0).sample(sorted_examples, limit)

    def load_predictions(self, path: Path) -> EvaluationRun:
        captions_by_source = self._dataset.read_predictions(path)
        run_name = escape_path(path)
        missing_sources = {example.source for example in self._examples} - captions_by_source.keys()
        self._exclude_sources(dict.fromkeys(missing_sources, f"No caption in {run_name}."))
        predictions = {
            source: Prediction(caption) for source, caption in captions_by_source.items()
        }
        return EvaluationRun(run_name, {"predictions": run_name}, predictions)

    def run_model(
        self, model: str, options: Options, *, use_exported_graphs: bool = True
    ) -> EvaluationRun:
        captioner = _load_captioner(model, self._settings, use_exported_graphs=use_exported_graphs)
        entries = [Entry(example.source) for example in self._examples]
        predictions = {}
        error_messages = {}
        start_time = time.perf_counter()
        with self._reporter.open_progress() as update_progress:
            for item in caption_files(captioner, entries, options):
                if item.error:
                    error_messages[item.source] = item.error.message
                else:
                    latency_ms = None if item.cached else item.timings_ms.total
                    predictions[item.source] = Prediction(
                        item.caption or "", item.confidence, item.truncated, latency_ms
                    )
                update_progress(item.index + 1, len(entries), "")
        elapsed_s = time.perf_counter() - start_time
        inference_count = sum(
            prediction.latency_ms is not None for prediction in predictions.values()
        )
        self._exclude_sources(error_messages)
        runner_info = captioner.runner.info
        provenance = {
            "model": model,
            "revision": runner_info.revision,
            "recipe": runner_info.engine_build,
            "device": runner_info.device,
            "options": options.model_dump(exclude={"model"}),
        }
        return EvaluationRun(model, provenance, predictions, inference_count / elapsed_s)

    def add_clip_scores(self, scorer: ClipScorer, runs: Sequence[EvaluationRun]) -> None:
        error_messages = {}
        resize_spec = ResizeSpec.from_max_side(scorer.max_side_px)
        sources = [example.source for example in self._examples]
        with self._reporter.open_progress() as update_progress:
            for completed_count, source in enumerate(sources, start=1):
                try:
                    image = load_image(source, resize_spec, self._settings).image
                except CaptiondError as error:
                    error_messages[source] = error.message
                    continue
                captions = [run.predictions[source].caption for run in runs]
                for run, score in zip(runs, scorer.score_captions(image, captions), strict=True):
                    run.clip_scores[source] = score
                update_progress(completed_count, len(sources), "")
        self._exclude_sources(error_messages)

    def write_report(
        self,
        runs: Sequence[EvaluationRun],
        output_directory: Path,
        *,
        clip_model: str | None = None,
    ) -> report.Evaluation:
        """Score `runs` and write the report files."""
        output_directory.mkdir(exist_ok=True)
        with CaptionScorer([example.references for example in self._examples]) as scorer:
            summaries, rows_by_run = zip(*score_runs(runs, self._examples, scorer), strict=True)
        warnings = self._build_warnings()
        if scorer.meteor_warning:
            warnings.append(scorer.meteor_warning)
        evaluation = report.Evaluation(
            captiond=__version__,
            created_at=datetime.now(UTC),
            data=self._build_dataset_info(),
            clip_model=clip_model,
            notes=warnings,
            runs=list(summaries),
        )
        sources_by_name = {example.name: example.source for example in self._examples}
        report.write_report(
            output_directory,
            evaluation,
            rows_by_run,
            lambda name: self._load_thumbnail(sources_by_name[name]),
        )
        return evaluation

    def _exclude_sources(self, reasons_by_source: dict[str, str]) -> None:
        for example in self._examples:
            if example.source in reasons_by_source:
                self._exclusions[example.name] = reasons_by_source[example.source]
        self._examples = [
            example for example in self._examples if example.source not in reasons_by_source
        ]
        if not self._examples:
            image_name, reason = self._exclusions.popitem()
            raise CaptiondError(
                ErrorCode.NOT_FOUND, f"All images were excluded. {image_name}: {reason}"
            )

    def _load_thumbnail(self, source: str) -> bytes | None:
        try:
            resize_spec = ResizeSpec.from_max_side(THUMBNAIL_SIDE_PX)
            return load_image(source, resize_spec, self._settings).encode_thumbnail()
        except CaptiondError:  # a predictions file can be scored without a decodable image
            return None

    def _build_dataset_info(self) -> report.DatasetInfo:
        reference_count = sum(len(example.references) for example in self._examples)
        return report.DatasetInfo(
            captions=escape_path(self._captions_path),
            captions_sha256=self._dataset.sha256,
            images=escape_path(self._images_directory),
            split=self._split,
            limit=self._limit,
            scored_images=len(self._examples),
            references_per_image=round(reference_count / len(self._examples), 2),
            exclusions=self._exclusions,
        )

    def _build_warnings(self) -> list[str]:
        warnings = list(self._dataset.warnings)
        if self._split in self._dataset.splits:
            warnings.append(f"Scored the {self._split} split. `--split all` scores every image.")
        names_by_reason = defaultdict(list)
        for name, reason in self._exclusions.items():
            names_by_reason[reason].append(name)
        for reason, image_names in list(names_by_reason.items())[:_MAX_EXCLUSION_WARNINGS]:
            suffix = f" and {len(image_names) - 1:,} more" if len(image_names) > 1 else ""
            warnings.append(f"Excluded: {image_names[0]}{suffix}. {reason}")
        if len(names_by_reason) > _MAX_EXCLUSION_WARNINGS:
            warnings.append(
                f"{report.METRICS_FILE} lists all {len(self._exclusions):,} exclusions."
            )
        if len(self._examples) < _MIN_RELIABLE_IMAGE_COUNT:
            warnings.append(
                "CIDEr-D weights n-grams by their frequency in the dataset, so it is unreliable "
                f"on fewer than {_MIN_RELIABLE_IMAGE_COUNT} images."
            )
        return warnings


def _load_captioner(
    model_name: str, settings: Settings, *, use_exported_graphs: bool = True
) -> Captioner:
    gc.collect()  # free the previous model's memory before loading `model_name`
    settings = settings.model_copy(update={"model": model_name})
    return Captioner(load_runner(settings, use_exported_graphs=use_exported_graphs), settings)
