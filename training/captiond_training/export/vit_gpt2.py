"""Exports a ViT-GPT-2 as int8 graphs, in the file layout of Transformers.js."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.convert_slow_tokenizer import bytes_to_unicode

from captiond_core.images.decode import DecodedImage
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.checkpoints.export_files import GPT2_GRAPH, VIT_GRAPH
from captiond_core.inference.models.transformers.runner import TransformersRunner
from captiond_core.inference.models.vit_gpt2.config import VitGpt2Config
from captiond_core.inference.models.vit_gpt2.runner import VitGpt2Runner
from captiond_core.inference.runner import ModelInput, TopLogprobs
from captiond_core.schemas.options import Options
from captiond_training.export.parity import WebBundle
from captiond_training.export.vit_gpt2_graphs import Gpt2GraphBuilder, VitGraphBuilder

_COMPARED_STEP_COUNT = 8
_COMPARED_TOKEN_COUNT = 5


class VitGpt2Exporter:
    int8 = True
    max_logit_error = 0.5

    def __init__(self, checkpoint: Checkpoint, directory: Path, *, thread_count: int) -> None:
        self._checkpoint = checkpoint
        self._directory = directory
        self._config = VitGpt2Config.from_checkpoint(checkpoint)
        torch.set_num_threads(thread_count)
        self.original = TransformersRunner(checkpoint, "cpu")
        (directory / VIT_GRAPH).parent.mkdir()
        VitGraphBuilder(directory / VIT_GRAPH, checkpoint, self._config).write_graph()
        Gpt2GraphBuilder(directory / GPT2_GRAPH, checkpoint, self._config).write_graph()
        self.exported = VitGpt2Runner(checkpoint, directory, thread_count=thread_count)

    def compute_features(self, images: Sequence[DecodedImage]) -> tuple[NDArray[Any], NDArray[Any]]:
        pixels = np.stack([self._config.compute_pixel_values(image) for image in images])
        expected_features = self.original.model.encoder(torch.from_numpy(pixels)).last_hidden_state
        actual_features = np.stack([self.exported.encode_image(image) for image in images])
        return expected_features.float().numpy(), actual_features

    def compute_logit_error(self, images: Sequence[DecodedImage]) -> float:
        """Return the mean logprob error of the top tokens, teacher-forced by `self.original`."""
        inputs = [ModelInput(image, Options()) for image in images]
        (original_batch, expected), (exported_batch, actual) = (
            runner.prefill(inputs, max_steps=_COMPARED_STEP_COUNT, max_sequences=len(inputs))
            for runner in (self.original, self.exported)
        )
        errors = list(map(_compute_logprob_error, expected, actual))
        for _ in range(_COMPARED_STEP_COUNT - 1):
            token_ids = [top_logprobs.token_ids[0] for top_logprobs in expected]
            expected = original_batch.decode_step(token_ids)
            actual = exported_batch.decode_step(token_ids)
            errors += map(_compute_logprob_error, expected, actual)
        return float(np.mean(errors))

    def build_web_bundle(self) -> WebBundle:
        graph_paths = {
            "encode": self._directory / VIT_GRAPH,
            "step": self._directory / GPT2_GRAPH,
            "encodeOnGpu": self._directory / "webgpu.onnx",
        }
        VitGraphBuilder(
            graph_paths["encodeOnGpu"], self._checkpoint, self._config, for_webgpu=True
        ).write_graph()
        tokenizer = self._checkpoint.load_tokenizer()
        byte_decoder = {char: bytes([byte]) for byte, char in bytes_to_unicode().items()}
        token_bytes = [
            b"".join(byte_decoder.get(char) or char.encode() for char in token)
            for token in map(tokenizer.id_to_token, range(tokenizer.get_vocab_size()))
        ]
        config = {
            "imageSize": self._config.encoder.image_size,
            "resample": self._config.preprocessing.resample.name,
            "gainAndOffset": self._config.preprocessing.gain_and_offset.tolist(),
            "startTokenId": self._config.start_token_id,
            "suppressedTokenIds": [],
        }
        return WebBundle(graph_paths, token_bytes, config)


def _compute_logprob_error(expected: TopLogprobs, actual: TopLogprobs) -> float:
    """Return the mean absolute error. Tokens not in `actual` default to its minimum logprob."""
    actual_logprobs = dict(zip(actual.token_ids, actual.logprobs, strict=True))
    errors = [
        abs(logprob - actual_logprobs.get(token_id, actual.logprobs[-1]))
        for token_id, logprob in zip(expected.token_ids, expected.logprobs, strict=True)
    ]
    return float(np.mean(errors[:_COMPARED_TOKEN_COUNT]))
