"""Transformer layers as ONNX nodes, with the residual stream in a rotated basis."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from captiond_core.inference.onnx.graph import MICROSOFT_DOMAIN, Value
from captiond_core.inference.onnx.quantization import (
    MatMulBuilder,
    Matrix,
    build_head_rotation,
    build_rotation,
)

ProjectionName = Literal["query", "key", "value", "out", "up", "down"]


@dataclass(frozen=True)
class Affine:
    """`x @ weight + bias`."""

    weight: Matrix
    bias: Matrix

    def compose_affine(self, next_affine: "Affine") -> "Affine":
        """Return the map that applies `self`, then `next_affine`."""
        return Affine(
            self.weight @ next_affine.weight, self.bias @ next_affine.weight + next_affine.bias
        )

    def rotate_output(self, rotation: Matrix) -> "Affine":
        return Affine(self.weight @ rotation, self.bias @ rotation)


class TransformerGraphBuilder(ABC):
    """A subclass loads the weights, and adds the nodes before and after the layers."""

    def __init__(
        self,
        matmul_builder: MatMulBuilder,
        *,
        hidden_size: int,
        num_heads: int,
        epsilon: float,
        gelu: Literal["tanh", "none"],
    ) -> None:
        self.graph = matmul_builder.graph
        self.matmul_builder = matmul_builder
        self.hidden_size = hidden_size
        self.num_heads = num_heads
        self.epsilon = epsilon
        self.gelu = gelu
        self.rotation = build_rotation(hidden_size)
        self.head_rotation = build_head_rotation(num_heads, hidden_size // num_heads)

    @abstractmethod
    def load_projection(self, layer_index: int, name: ProjectionName) -> Affine: ...

    @abstractmethod
    def load_layer_norm(self, layer_index: int, norm_index: Literal[1, 2]) -> Affine:
        """Return the layer's first or second LayerNorm, converted by `build_norm_affine`."""

    def add_layers(self, x: Value, layer_count: int) -> Value:
        for layer_index in range(layer_count):
            x = self.graph.add_node("Add", x, self.add_attention(x, layer_index))
            x = self.graph.add_node("Add", x, self.add_mlp(x, layer_index))
        return x

    def add_attention(self, x: Value, layer_index: int) -> Value:
        query_proj = self.load_projection(layer_index, "query")
        key_proj = self.load_projection(layer_index, "key")
        value_proj = self.load_projection(layer_index, "value")
        out_proj = self.load_projection(layer_index, "out")
        # Attention weights sum to one, so the value bias can be folded into the output projection.
        out_proj = Affine(self.head_rotation.T, value_proj.bias).compose_affine(out_proj)
        value_proj = Affine(value_proj.weight, np.zeros(self.hidden_size)).rotate_output(
            self.head_rotation
        )
        norm = self.load_layer_norm(layer_index, 1)
        x = self.add_normalization(x)
        inputs = [
            self.add_linear(
                self.matmul_builder.add_static_quant_matmul, x, norm.compose_affine(affine)
            )
            for affine in (query_proj, key_proj, value_proj)
        ]
        x = self.add_attention_node(inputs, layer_index)
        out_proj = out_proj.rotate_output(self.rotation)
        return self.add_linear(self.matmul_builder.add_dynamic_quant_matmul, x, out_proj)

    def add_attention_node(self, inputs: list[Value], layer_index: int) -> Value:
        return self.graph.add_node(
            "MultiHeadAttention", *inputs, num_heads=self.num_heads, domain=MICROSOFT_DOMAIN
        )

    def add_mlp(self, x: Value, layer_index: int) -> Value:
        up_proj = self.load_layer_norm(layer_index, 2).compose_affine(
            self.load_projection(layer_index, "up")
        )
        down_proj = self.load_projection(layer_index, "down").rotate_output(self.rotation)
        x = self.add_normalization(x)
        x = self.add_linear(self.matmul_builder.add_static_quant_matmul, x, up_proj)
        x = self.graph.add_node("Gelu", x, approximate=self.gelu)
        return self.add_linear(self.matmul_builder.add_dynamic_quant_matmul, x, down_proj)

    def add_normalization(self, x: Value) -> Value:
        return self.graph.add_node(
            "LayerNormalization", x, np.ones(self.hidden_size), epsilon=self.epsilon
        )

    def add_linear(
        self, add_matmul: Callable[[Value, Matrix], Value], x: Value, affine: Affine
    ) -> Value:
        return self.graph.add_node("Add", add_matmul(x, affine.weight), affine.bias)

    def build_norm_affine(self, gain: Matrix, bias: Matrix) -> Affine:
        """Return the map from a normalized row in the rotated basis to a LayerNorm's output."""
        return Affine(self.rotation.T * gain, bias)
