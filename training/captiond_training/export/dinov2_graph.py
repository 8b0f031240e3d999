"""DINOv2 as an ONNX graph, with the same int8 quantization as SmolVLM's vision tower."""

from pathlib import Path
from typing import Literal

import numpy as np

from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.models.encoder_decoder.encoders import (
    DINOV2_SMALL,
    IMAGENET_MEAN,
    IMAGENET_STD,
)
from captiond_core.inference.models.encoder_decoder.manifest import DINOV2_PATCH_PX, EncoderSpec
from captiond_core.inference.onnx.build_config import BuildConfig
from captiond_core.inference.onnx.graph import Graph
from captiond_core.inference.onnx.layers import Affine, ProjectionName, TransformerGraphBuilder
from captiond_core.inference.onnx.quantization import MatMulBuilder, Matrix

_PROJECTION_PATHS = {
    **{name: f"attention/attention/{name}" for name in ("query", "key", "value")},
    "out": "attention/attention/attention_output",
    "up": "mlp/fc1",
    "down": "mlp/fc2",
}
_LAYER_SCALE_PATHS = {"out": "layer_scale1", "down": "layer_scale2"}


class Dinov2GraphBuilder(TransformerGraphBuilder):
    def __init__(
        self, path: Path, checkpoint: Checkpoint, build_config: BuildConfig, *, for_webgpu: bool
    ) -> None:
        matmul_builder = MatMulBuilder(
            Graph(path),
            build_config,
            for_openvino=build_config.uses_openvino,
            for_webgpu=for_webgpu,
        )
        super().__init__(
            matmul_builder,
            hidden_size=DINOV2_SMALL["hidden_dim"],
            num_heads=DINOV2_SMALL["num_heads"],
            epsilon=1e-6,
            gelu="none",
        )
        self._checkpoint = checkpoint

    def write_graph(self, spec: EncoderSpec) -> None:
        add_node = self.graph.add_node
        add_matmul = self.matmul_builder.add_float_matmul
        grid_size = spec.image_size // DINOV2_PATCH_PX
        input_shape = [1, spec.image_size, spec.image_size, 3]
        pixels = self.graph.add_input("pixels", np.float32, input_shape)
        pixels = add_node("Div", add_node("Sub", pixels, IMAGENET_MEAN), IMAGENET_STD)
        patches = add_node("Reshape", pixels, [grid_size, DINOV2_PATCH_PX, grid_size, -1])
        patches = add_node("Transpose", patches, perm=[0, 2, 1, 3])
        patches = add_node("Reshape", patches, [1, grid_size**2, -1])
        [position_embeds] = self._load_tensor("embeddings/interpolated_position_embeddings")
        prefix = "embeddings/patch_embeddings/projection"
        patch_embedding = Affine(
            self._load_tensor(f"{prefix}/kernel").reshape(-1, self.hidden_size),
            (self._load_tensor(f"{prefix}/bias") + position_embeds[1:])[None],
        )
        hidden_states = self.add_linear(
            add_matmul, patches, patch_embedding.rotate_output(self.rotation)
        )
        class_token = self._load_tensor("embeddings/cls_token") + position_embeds[:1]
        hidden_states = add_node("Concat", class_token @ self.rotation, hidden_states, axis=1)
        hidden_states = self.add_normalization(
            self.add_layers(hidden_states, DINOV2_SMALL["num_layers"])
        )
        pooled_states = add_node(
            "MatMul", _build_pooling_matrix(grid_size, spec.pool), hidden_states
        )
        self.graph.add_output(
            self.add_linear(add_matmul, pooled_states, self._load_norm("layernorm"))
        )
        self.graph.save(embed_weights=True)

    def load_projection(self, layer_index: int, name: ProjectionName) -> Affine:
        prefix = f"encoder/layers_{layer_index}"
        bias = self._load_tensor(f"{prefix}/{_PROJECTION_PATHS[name]}/bias").ravel()
        kernel = self._load_tensor(f"{prefix}/{_PROJECTION_PATHS[name]}/kernel")
        weight = kernel.reshape(-1, len(bias))
        if name not in _LAYER_SCALE_PATHS:
            return Affine(weight, bias)
        scale = self._load_tensor(f"{prefix}/{_LAYER_SCALE_PATHS[name]}/lambda1")
        return Affine(weight * scale, bias * scale)

    def load_layer_norm(self, layer_index: int, norm_index: Literal[1, 2]) -> Affine:
        return self._load_norm(f"encoder/layers_{layer_index}/norm{norm_index}")

    def _load_norm(self, name: str) -> Affine:
        gain = self._load_tensor(f"{name}/gamma")
        return self.build_norm_affine(gain, self._load_tensor(f"{name}/beta"))

    def _load_tensor(self, name: str) -> Matrix:
        return self._checkpoint.load_tensor(f"encoder/{name}").astype(np.float64)


def _build_pooling_matrix(grid_size: int, pool_size: int) -> Matrix:
    """Return a matrix that preserves the class token and average-pools the patch grid."""
    axis_pooling = np.kron(np.eye(grid_size // pool_size), np.full(pool_size, 1 / pool_size))
    matrix = np.pad(np.kron(axis_pooling, axis_pooling), ((1, 0), (1, 0)))
    matrix[0, 0] = 1
    return np.asarray(matrix, np.float64)
