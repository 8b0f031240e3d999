"""The vision tower and its connector as an ONNX graph, from patches to image token embeddings."""

from pathlib import Path
from typing import Literal

import numpy as np

from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.models.smolvlm.config import SmolVlmConfig
from captiond_core.inference.onnx.build_config import BuildConfig
from captiond_core.inference.onnx.graph import Graph, Value
from captiond_core.inference.onnx.layers import Affine, ProjectionName, TransformerGraphBuilder
from captiond_core.inference.onnx.quantization import MatMulBuilder, Matrix, build_rotation

_PROJECTION_MODULES = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.out_proj",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}


def write_tower(
    path: Path, checkpoint: Checkpoint, config: SmolVlmConfig, build_config: BuildConfig
) -> None:
    _TowerBuilder(Graph(path), checkpoint, config, build_config).write_graph()


class _TowerBuilder(TransformerGraphBuilder):
    def __init__(
        self, graph: Graph, checkpoint: Checkpoint, config: SmolVlmConfig, build_config: BuildConfig
    ) -> None:
        self.vision_config = vision_config = config.vision_config
        super().__init__(
            MatMulBuilder(graph, build_config, for_openvino=build_config.uses_openvino),
            hidden_size=vision_config.hidden_size,
            num_heads=vision_config.num_attention_heads,
            epsilon=vision_config.layer_norm_eps,
            gelu="tanh",
        )
        self.checkpoint = checkpoint
        self.scale_factor = config.scale_factor
        self.grid_size = vision_config.grid_size
        self.decoder_rotation = build_rotation(config.text_config.hidden_size)

    def write_graph(self) -> None:
        x = self.add_layers(self._add_patch_embedding(), self.vision_config.num_hidden_layers)
        self.graph.add_output(self._add_connector(x))
        self.graph.save()

    def _add_patch_embedding(self) -> Value:
        shape = [1, self.grid_size**2, self.vision_config.patch_size**2 * 3]
        patches = self.graph.add_input("patches", np.float32, shape)
        kernel = self._load_tensor("embeddings.patch_embedding.weight").transpose(2, 3, 1, 0)
        bias = self._load_tensor("embeddings.patch_embedding.bias")
        position_embedding = self._load_tensor("embeddings.position_embedding.weight")
        embedding = Affine(kernel.reshape(-1, self.hidden_size), (bias + position_embedding)[None])
        return self.add_linear(
            self.matmul_builder.add_float_matmul, patches, embedding.rotate_output(self.rotation)
        )

    def _add_connector(self, x: Value) -> Value:
        """Project each square of neighboring patches to one image token (pixel shuffle)."""
        tokens_per_side = self.grid_size // self.scale_factor
        x = self.graph.add_node(
            "Reshape",
            self.add_normalization(x),
            [tokens_per_side, self.scale_factor, tokens_per_side, -1],
        )
        x = self.graph.add_node("Transpose", x, perm=[0, 2, 1, 3])
        x = self.graph.add_node("Reshape", x, [tokens_per_side**2, -1])
        projection = self.checkpoint.load_tensor("model.connector.modality_projection.proj.weight")
        patch_weights = (projection.T @ self.decoder_rotation).reshape(
            self.scale_factor**2, self.hidden_size, -1
        )
        norm = self._load_named_norm("post_layernorm")
        weight = np.concatenate(norm.weight @ patch_weights)
        return self.add_linear(
            self.matmul_builder.add_float_matmul,
            x,
            Affine(weight, (norm.bias @ patch_weights).sum(axis=0)),
        )

    def load_projection(self, layer_index: int, name: ProjectionName) -> Affine:
        prefix = f"encoder.layers.{layer_index}.{_PROJECTION_MODULES[name]}"
        return Affine(self._load_tensor(f"{prefix}.weight").T, self._load_tensor(f"{prefix}.bias"))

    def load_layer_norm(self, layer_index: int, norm_index: Literal[1, 2]) -> Affine:
        return self._load_named_norm(f"encoder.layers.{layer_index}.layer_norm{norm_index}")

    def _load_named_norm(self, name: str) -> Affine:
        return self.build_norm_affine(
            self._load_tensor(f"{name}.weight"), self._load_tensor(f"{name}.bias")
        )

    def _load_tensor(self, name: str) -> Matrix:
        return self.checkpoint.load_tensor(f"model.vision_model.{name}").astype(np.float64)
