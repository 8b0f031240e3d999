"""Loading a trained model: on ONNX Runtime if it is exported, otherwise on TensorFlow."""

import json
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from captiond_core.inference.checkpoints.checkpoint import TOKENIZER_FILE, Checkpoint
from captiond_core.inference.checkpoints.export_files import (
    EXPORT_REPORT,
    OPENVINO_GRAPH,
    TRAINED_GRAPHS,
)
from captiond_core.inference.devices import selection
from captiond_core.inference.models.encoder_decoder.manifest import Manifest
from captiond_core.inference.models.encoder_decoder.runner import (
    Array,
    EncoderDecoderRunner,
    ModelFunctions,
)
from captiond_core.inference.models.encoder_decoder.vocabulary import Vocabulary
from captiond_core.inference.onnx import runtimes
from captiond_core.inference.onnx.build_config import BUILD_VERSION, BuildConfig


def load_encoder_decoder_runner(
    checkpoint: Checkpoint, device: str, *, thread_count: int
) -> EncoderDecoderRunner:
    """`device` is the unresolved setting, because TensorFlow, not torch, must detect the GPU."""
    manifest = Manifest.from_checkpoint(checkpoint)
    report_path = checkpoint.directory / EXPORT_REPORT
    if device == "auto" and not (selection.has_driver() and find_spec("tensorflow")):
        device = "cpu"
    if device != "cpu" or not report_path.is_file():
        from captiond_core.inference.models.encoder_decoder.framework import configure_device

        device = configure_device(device, thread_count=thread_count)
    uses_exported_graphs = device == "cpu" and report_path.is_file()
    if uses_exported_graphs:
        build_config = BuildConfig.from_host_cpu(int8=json.loads(report_path.read_bytes())["int8"])
        functions = load_exported_functions(
            checkpoint.directory, build_config, thread_count=thread_count
        )
        engine_build = f"onnx-{build_config.name}"
    else:
        from captiond_core.inference.models.encoder_decoder.network import Network

        functions = Network.load(checkpoint, manifest).get_functions()
        engine_build = f"tensorflow-v{BUILD_VERSION}-{device.partition(':')[0]}"
    vocabulary = Vocabulary.load(checkpoint.directory / TOKENIZER_FILE)
    return EncoderDecoderRunner(
        manifest,
        vocabulary,
        functions,
        revision=checkpoint.revision,
        engine_build=engine_build,
        device=device,
        encodes_in_parallel=uses_exported_graphs,
    )


def load_exported_functions(
    directory: Path, build_config: BuildConfig, *, thread_count: int
) -> ModelFunctions:
    """Load the graphs with one thread per image, which is faster than intra-op parallelism."""
    if build_config.uses_openvino:
        encode_image = runtimes.load_openvino_function(
            directory / OPENVINO_GRAPH, thread_count=thread_count, max_concurrency=thread_count
        )
    else:
        encode_image = runtimes.load_onnxruntime_function(
            directory / TRAINED_GRAPHS["encode"], thread_count=1
        )
    return ModelFunctions(
        encode=lambda pixels: [np.concatenate([encode_image(image[None]) for image in pixels])],
        begin=_load_graph_function(directory / TRAINED_GRAPHS["begin"]),
        step=_load_graph_function(directory / TRAINED_GRAPHS["step"]),
    )


def _load_graph_function(graph_path: Path) -> Callable[..., list[Array]]:
    session = runtimes.create_onnxruntime_session(graph_path, thread_count=1)
    input_names = [graph_input.name for graph_input in session.get_inputs()]
    return lambda *arrays: list(session.run(None, dict(zip(input_names, arrays, strict=True))))
