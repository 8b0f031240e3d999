"""The export pipeline. Graphs are built in a temporary directory, and saved if they pass parity."""

import random
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from captiond_core import model_registry
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.walk import find_images
from captiond_core.images.decode import DecodedImage, ResizeSpec
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.checkpoints.export_files import ALL_GRAPHS, EXPORT_REPORT
from captiond_core.inference.checkpoints.hub import find_checkpoint
from captiond_core.inference.devices import selection
from captiond_core.inference.devices.cpu import count_usable_cores
from captiond_core.inference.models.encoder_decoder import manifest
from captiond_core.inference.models.vit_gpt2 import config as vit_gpt2
from captiond_core.settings import Settings
from captiond_training.data.datasets import Dataset, load_image
from captiond_training.export import conflicts, web
from captiond_training.export.parity import Exporter, ParityReport, ParitySample, check_parity

_SYNTHETIC_SAMPLE_SIZE = 8
_UNSCORED_SAMPLE_SIZE = 64
_SCORED_SAMPLE_SIZE = 200


def run_export(
    model: str,
    *,
    settings: Settings,
    int8: bool = False,
    images_directory: Path | None = None,
    captions_path: Path | None = None,
    output_directory: Path | None = None,
    web_directory: Path | None = None,
    runtime_archive: Path | None = None,
    overwrite: bool = False,
) -> ParityReport:
    """Export `model` in place, as a copy in `output_directory`, or as a page in `web_directory`.

    Parity is checked on a sample of `images_directory`, or on synthetic images if it is None.
    """
    checkpoint = find_checkpoint(model, settings)
    if captions_path and not images_directory:
        raise CaptiondError(ErrorCode.INVALID_REQUEST, "Requires --images.", field="--captions")
    if web_directory and output_directory:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST, "Cannot be combined with --output.", field="--web"
        )
    destination = _resolve_destination(
        model, settings, output_directory, web_directory, overwrite=overwrite
    )
    create_exporter, resize_spec = _select_exporter(checkpoint, int8=int8, settings=settings)
    if images_directory:
        sample = _load_sample(images_directory, captions_path, resize_spec, settings)
    else:
        sample = _generate_sample(resize_spec)
    runtime_archive_path = None
    if web_directory:
        runtime_archive_path = runtime_archive or web.fetch_npm_package(
            web.RUNTIME_PACKAGE, settings.cache_dir
        )
        web.validate_runtime_archive(runtime_archive_path)

    destination.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".export", dir=destination) as staging_directory:
        exporter = create_exporter(Path(staging_directory))
        report = check_parity(exporter, sample)
        if runtime_archive_path:
            bundle = exporter.build_web_bundle()
            web.write_page(destination, bundle, exporter.exported.info, runtime_archive_path)
            conflicts.write_page_digests(destination)
        else:
            _install_graphs(checkpoint, Path(staging_directory), destination, report)
    return report


def _resolve_destination(
    model: str,
    settings: Settings,
    output_directory: Path | None,
    web_directory: Path | None,
    *,
    overwrite: bool,
) -> Path:
    """Return the directory to write to. Raise if it contains files that must not be replaced."""
    model_directory = model_registry.find_model_directory(
        model_registry.resolve_source(model, settings)
    )
    destination = web_directory or output_directory or model_directory
    if destination is None:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST, f"{model} is in the hub cache, so --output is required."
        )
    if web_directory:
        is_reusable = (destination / web.CONFIG_FILE).is_file()
        conflicting_paths = conflicts.find_edited_page_files(destination)
    else:
        is_reusable = (
            model_directory is not None and model_directory.resolve() == destination.resolve()
        )
        conflicting_paths = conflicts.find_third_party_graphs(destination)
    if not is_reusable and any(destination.glob("[!.]*")):
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST,
            f"{destination} contains other files. Use a new or empty directory.",
        )
    if conflicting_paths and not overwrite:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST,
            f"{conflicting_paths[0]} was not written by captiond, or was edited since. "
            "Export to another directory, or replace it with --overwrite.",
        )
    return destination


def _select_exporter(
    checkpoint: Checkpoint, *, int8: bool, settings: Settings
) -> tuple[Callable[[Path], Exporter], ResizeSpec]:
    """Return a factory that writes graphs to a directory, and the model's input size."""
    thread_count = settings.threads or count_usable_cores()
    model_type = checkpoint.read_config().get("model_type")
    if model_type == manifest.MODEL_TYPE:
        from captiond_training.export.trained import TrainedExporter

        image_size = manifest.Manifest.from_checkpoint(checkpoint).encoder.image_size
        create_exporter = partial(TrainedExporter, checkpoint, int8=int8, thread_count=thread_count)
        return create_exporter, ResizeSpec.from_square_side(image_size)
    if model_type == vit_gpt2.MODEL_TYPE:
        selection.require_extra("Exporting a ViT-GPT-2")
        from captiond_training.export.vit_gpt2 import VitGpt2Exporter

        return partial(VitGpt2Exporter, checkpoint, thread_count=thread_count), vit_gpt2.RESIZE_SPEC
    raise CaptiondError(
        ErrorCode.INVALID_REQUEST,
        "Only ViT-GPT-2 and models from `captiond train` can be exported, but model_type is "
        f"{model_type!r}. SmolVLM, fine-tuned or not, runs in int8 without an export.",
    )


def _load_sample(
    images_directory: Path, captions_path: Path | None, resize_spec: ResizeSpec, settings: Settings
) -> ParitySample:
    references_by_source: dict[str, tuple[str, ...]]
    if captions_path:
        examples = Dataset(captions_path, images_directory, default_split="test").examples
        references_by_source = {example.source: example.references for example in examples}
    else:
        entries = find_images([images_directory])
        references_by_source = {
            entry.source: () for entry in entries if entry.entry_type == "image"
        }
    sample_size = min(
        len(references_by_source), _SCORED_SAMPLE_SIZE if captions_path else _UNSCORED_SAMPLE_SIZE
    )
    decoded_images = {}
    for source in random.Random(0).sample(sorted(references_by_source), sample_size):
        with suppress(CaptiondError):
            decoded_images[source] = load_image(source, resize_spec, settings)
    if not decoded_images:
        raise CaptiondError(
            ErrorCode.NOT_FOUND, f"{images_directory} has no readable image.", field="--images"
        )
    sample_references = (
        [references_by_source[source] for source in decoded_images] if captions_path else None
    )
    return ParitySample(list(decoded_images.values()), sample_references)


def _generate_sample(resize_spec: ResizeSpec) -> ParitySample:
    """Return images of upscaled, seeded noise."""
    image_size = resize_spec.compute_size(224, 224)
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(_SYNTHETIC_SAMPLE_SIZE, 7, 7, 3), dtype="u1")
    return ParitySample(
        [DecodedImage(Image.fromarray(pixels).resize(image_size), *image_size) for pixels in noise]
    )


def _install_graphs(
    checkpoint: Checkpoint, staging_directory: Path, destination: Path, report: ParityReport
) -> None:
    """Move the graphs to `destination`, and copy the model if it is in another directory."""
    if not destination.samefile(checkpoint.directory):
        for path in filter(Path.is_file, checkpoint.directory.iterdir()):
            shutil.copyfile(path, destination / path.name)
    for name in (EXPORT_REPORT, *ALL_GRAPHS):
        (destination / name).unlink(missing_ok=True)
    for name in ALL_GRAPHS:
        if (staging_directory / name).is_file():
            (destination / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).replace(destination / name)
    (destination / EXPORT_REPORT).write_text(report.model_dump_json(indent=2) + "\n")
