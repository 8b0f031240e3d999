"""Exports a model from `captiond train` as ONNX graphs."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.images.decode import DecodedImage
from captiond_core.inference.checkpoints.checkpoint import TOKENIZER_FILE, Checkpoint
from captiond_core.inference.checkpoints.export_files import OPENVINO_GRAPH, TRAINED_GRAPHS
from captiond_core.inference.devices.cpu import CpuClass
from captiond_core.inference.models.encoder_decoder.framework import configure_device
from captiond_core.inference.models.encoder_decoder.loading import load_exported_functions
from captiond_core.inference.models.encoder_decoder.manifest import Manifest
from captiond_core.inference.models.encoder_decoder.network import Network
from captiond_core.inference.models.encoder_decoder.runner import (
    Array,
    EncoderDecoderRunner,
    ModelFunctions,
)
from captiond_core.inference.models.encoder_decoder.vocabulary import (
    PAD_TOKEN_ID,
    START_TOKEN_ID,
    UNKNOWN_TOKEN_ID,
    Vocabulary,
)
from captiond_core.inference.onnx.build_config import BuildConfig
from captiond_training.export.dinov2_graph import Dinov2GraphBuilder
from captiond_training.export.parity import WebBundle

_OPSET = 18
_COMPARED_STEP_COUNT = 4


class TrainedExporter:
    max_logit_error = 0.01

    def __init__(
        self, checkpoint: Checkpoint, directory: Path, *, int8: bool, thread_count: int
    ) -> None:
        self.int8 = int8
        self._checkpoint = checkpoint
        self._manifest = manifest = Manifest.from_checkpoint(checkpoint)
        is_dinov2 = manifest.encoder.kind == "dinov2-small"
        if int8 and not is_dinov2:  # static int8 reduces ResNet's feature cosine to 0.7
            raise CaptiondError(
                ErrorCode.INVALID_REQUEST, "Requires the dinov2-small encoder.", field="--int8"
            )
        configure_device("cpu", thread_count=thread_count)
        network = Network.load(checkpoint, manifest)
        self._graph_paths = {name: directory / path for name, path in TRAINED_GRAPHS.items()}
        for name, path in self._graph_paths.items():
            if name == "encode" and is_dinov2:
                self._write_dinov2_graph(path, CpuClass.X86)  # avoids int8 overflow on all CPUs
            else:
                _convert_to_onnx(network.graphs[name], path)
        if int8:
            self._write_dinov2_graph(directory / OPENVINO_GRAPH, CpuClass.X86_BF16)
        build_config = BuildConfig.from_host_cpu(int8=int8)
        exported_functions = load_exported_functions(
            directory, build_config, thread_count=thread_count
        )
        self._vocabulary = Vocabulary.load(checkpoint.directory / TOKENIZER_FILE)
        self.original, self.exported = (
            EncoderDecoderRunner(
                manifest, self._vocabulary, functions, revision="", engine_build="", device="cpu"
            )
            for functions in (network.get_functions(), exported_functions)
        )

    def compute_features(self, images: Sequence[DecodedImage]) -> tuple[Array, Array]:
        return self.original.encode_images(images), self.exported.encode_images(images)

    def compute_logit_error(self, images: Sequence[DecodedImage]) -> float:
        """Return the maximum absolute logit difference, with the same features in both decoders."""
        features = self.exported.encode_images(images)
        expected_logits = _compute_logits(self.original.functions, features)
        actual_logits = _compute_logits(self.exported.functions, features)
        return float(np.abs(expected_logits - actual_logits).max())

    def build_web_bundle(self) -> WebBundle:
        graph_paths = dict(self._graph_paths)
        if self.int8:
            graph_paths["encodeOnGpu"] = graph_paths["encode"].with_name("webgpu.onnx")
            self._write_dinov2_graph(graph_paths["encodeOnGpu"], CpuClass.X86, for_webgpu=True)
        token_bytes = [
            self._vocabulary.detokenize([token_id]).encode()
            for token_id in range(self._manifest.vocabulary_size)
        ]
        config = {
            "imageSize": self._manifest.encoder.image_size,
            "resample": Image.Resampling.LANCZOS.name,
            "suppressedTokenIds": [PAD_TOKEN_ID, START_TOKEN_ID, UNKNOWN_TOKEN_ID],
        }
        return WebBundle(graph_paths, token_bytes, config)

    def _write_dinov2_graph(
        self, path: Path, cpu_class: CpuClass, *, for_webgpu: bool = False
    ) -> None:
        build_config = BuildConfig(cpu=cpu_class, int8=self.int8)
        builder = Dinov2GraphBuilder(path, self._checkpoint, build_config, for_webgpu=for_webgpu)
        builder.write_graph(self._manifest.encoder)


def _compute_logits(functions: ModelFunctions, features: Array) -> Array:
    """Return the logits of the prefill and of several decode steps on fixed token ids."""
    logits, kv_cache, _, memory = functions.begin(features)
    logits_by_step = [logits]
    for step in range(_COMPARED_STEP_COUNT):
        token_ids = (np.arange(len(features), dtype=np.int32) + step) % logits.shape[1]
        logits, kv_cache, _ = functions.step(token_ids, memory, kv_cache)
        logits_by_step.append(logits)
    return np.stack(logits_by_step)


def _convert_to_onnx(tf_function: Any, path: Path) -> None:
    import tf2onnx

    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    tf2onnx.convert.from_function(
        tf_function, tf_function.input_signature, opset=_OPSET, output_path=str(path)
    )
