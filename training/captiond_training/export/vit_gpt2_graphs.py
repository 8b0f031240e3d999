"""ViT and GPT-2 as int8 graphs, with the inputs and outputs that Transformers.js expects."""

import math
from pathlib import Path
from typing import Literal

import numpy as np
from onnx import TensorProto

from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.devices.cpu import CpuClass
from captiond_core.inference.models.vit_gpt2.config import VitGpt2Config
from captiond_core.inference.onnx.build_config import BuildConfig
from captiond_core.inference.onnx.graph import MICROSOFT_DOMAIN, OMITTED_INPUT, Graph, Value
from captiond_core.inference.onnx.layers import Affine, ProjectionName, TransformerGraphBuilder
from captiond_core.inference.onnx.quantization import MatMulBuilder, Matrix, quantize_weights

_PORTABLE_BUILD_CONFIG = BuildConfig(cpu=CpuClass.X86)
_VIT_PROJECTION_PATHS = {
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    "out": "attention.output.dense",
    "up": "intermediate.dense",
    "down": "output.dense",
}
_GPT2_PROJECTION_PATHS = {"out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
_TOKEN_EMBEDDINGS = "decoder.transformer.wte.weight"
_LM_HEAD = "decoder.lm_head.weight"
_ENCODER_PROJECTION = "enc_to_dec_proj"
_OUTLIER_CHANNEL_COUNT = 16


class VitGraphBuilder(TransformerGraphBuilder):
    def __init__(
        self, path: Path, checkpoint: Checkpoint, config: VitGpt2Config, *, for_webgpu: bool = False
    ) -> None:
        super().__init__(
            MatMulBuilder(Graph(path), _PORTABLE_BUILD_CONFIG, for_webgpu=for_webgpu),
            hidden_size=config.encoder.hidden_size,
            num_heads=config.encoder.num_attention_heads,
            epsilon=config.encoder.layer_norm_eps,
            gelu="none",
        )
        self._config = config.encoder
        self._checkpoint = checkpoint

    def write_graph(self) -> None:
        add_node = self.graph.add_node
        image_size = self._config.image_size
        pixels = self.graph.add_input(
            "pixel_values", np.float32, ["batch_size", 3, image_size, image_size]
        )
        prefix = "embeddings.patch_embeddings.projection"
        kernel = np.tensordot(self.rotation.T, self._load_tensor(f"{prefix}.weight"), 1)
        hidden_states = add_node("Conv", pixels, kernel, strides=[self._config.patch_size] * 2)
        hidden_states = add_node(
            "Transpose", add_node("Reshape", hidden_states, [0, 0, -1]), perm=[0, 2, 1]
        )
        [offsets] = self._load_tensor("embeddings.position_embeddings")
        offsets[0] += self._load_tensor("embeddings.cls_token").ravel()
        offsets[1:] += self._load_tensor(f"{prefix}.bias")
        hidden_states = add_node("Pad", hidden_states, [0, 1, 0, 0, 0, 0])
        hidden_states = add_node("Add", hidden_states, offsets @ self.rotation)
        hidden_states = self.add_normalization(
            self.add_layers(hidden_states, self._config.num_hidden_layers)
        )
        final_norm = self._load_norm("layernorm")
        hidden_states = self.add_linear(
            self.matmul_builder.add_float_matmul, hidden_states, final_norm
        )
        self.graph.add_output(hidden_states, "last_hidden_state")
        self.graph.save(embed_weights=True)

    def load_projection(self, layer_index: int, name: ProjectionName) -> Affine:
        prefix = f"encoder.layer.{layer_index}.{_VIT_PROJECTION_PATHS[name]}"
        return Affine(self._load_tensor(f"{prefix}.weight").T, self._load_tensor(f"{prefix}.bias"))

    def load_layer_norm(self, layer_index: int, norm_index: Literal[1, 2]) -> Affine:
        suffix = "before" if norm_index == 1 else "after"
        return self._load_norm(f"encoder.layer.{layer_index}.layernorm_{suffix}")

    def _load_norm(self, name: str) -> Affine:
        gain = self._load_tensor(f"{name}.weight")
        return self.build_norm_affine(gain, self._load_tensor(f"{name}.bias"))

    def _load_tensor(self, name: str) -> Matrix:
        return self._checkpoint.load_tensor(f"encoder.{name}").astype(np.float64)


class Gpt2GraphBuilder(TransformerGraphBuilder):
    def __init__(self, path: Path, checkpoint: Checkpoint, config: VitGpt2Config) -> None:
        graph = Graph(path)
        super().__init__(
            MatMulBuilder(graph, _PORTABLE_BUILD_CONFIG),
            hidden_size=config.decoder.n_embd,
            num_heads=config.decoder.n_head,
            epsilon=config.decoder.layer_norm_epsilon,
            gelu="tanh",
        )
        self._checkpoint = checkpoint
        self._num_layers = config.decoder.n_layer
        self._head_dim = self.hidden_size // self.num_heads
        self._encoder_size = config.encoder.hidden_size
        self._input_ids = graph.add_input("input_ids", np.int64, ["batch_size", "sequence_length"])
        self._encoder_states = graph.add_input(
            "encoder_hidden_states", np.float32, ["images", "cells", self._encoder_size]
        )
        cache_shape = ("batch_size", self.num_heads, "past_sequence_length", self._head_dim)
        self._kv_cache = [
            [
                graph.add_input(f"past_key_values.{layer_index}.{name}", np.float32, cache_shape)
                for name in ("key", "value")
            ]
            for layer_index in range(self._num_layers)
        ]

    def write_graph(self) -> None:
        hidden_states = self._add_embeddings()
        for layer_index in range(self._num_layers):
            for add_block in (self.add_attention, self._add_cross_attention, self.add_mlp):
                hidden_states = self.graph.add_node(
                    "Add", hidden_states, add_block(hidden_states, layer_index)
                )
        hidden_states = self.add_normalization(hidden_states)
        final_norm = self._load_norm("ln_f")
        hidden_states = self.add_linear(
            self.matmul_builder.add_float_matmul, hidden_states, final_norm
        )
        self.graph.add_output(self._add_lm_head(hidden_states), "logits")
        self.graph.save(embed_weights=True)

    def add_attention_node(self, inputs: list[Value], layer_index: int) -> Value:
        cache_outputs = [f"present.{layer_index}.{name}" for name in ("key", "value")]
        for name in cache_outputs:
            self.graph.add_output(name)
        return self.graph.add_multi_output_node(
            "MultiHeadAttention",
            *(*inputs, OMITTED_INPUT, OMITTED_INPUT, OMITTED_INPUT, *self._kv_cache[layer_index]),
            outputs=[f"attention_output{layer_index}", *cache_outputs],
            num_heads=self.num_heads,
            unidirectional=1,
            domain=MICROSOFT_DOMAIN,
        )[0]

    def load_projection(self, layer_index: int, name: ProjectionName) -> Affine:
        if name in _GPT2_PROJECTION_PATHS:
            return self._load_affine(f"h.{layer_index}.{_GPT2_PROJECTION_PATHS[name]}")
        qkv_projection = self._load_affine(f"h.{layer_index}.attn.c_attn")
        split_index = ("query", "key", "value").index(name)
        return Affine(
            np.split(qkv_projection.weight, 3, 1)[split_index],
            np.split(qkv_projection.bias, 3)[split_index],
        )

    def load_layer_norm(self, layer_index: int, norm_index: Literal[1, 2]) -> Affine:
        return self._load_norm(f"h.{layer_index}.ln_{norm_index}")

    def _add_embeddings(self) -> Value:
        add_node = self.graph.add_node
        weight = self._load_tied_weight(_TOKEN_EMBEDDINGS, _LM_HEAD) @ self.rotation
        quantized_weight, scales = quantize_weights(weight, axis=1, limit=127)
        embeds = add_node("Gather", quantized_weight, self._input_ids)
        embeds = add_node("Cast", embeds, to=TensorProto.FLOAT)
        embeds = add_node("Mul", embeds, add_node("Gather", scales[:, None], self._input_ids))
        past_length = add_node("Gather", add_node("Shape", self._kv_cache[0][0]), 2)
        input_length = add_node("Gather", add_node("Shape", self._input_ids), 1)
        positions = add_node("Range", past_length, add_node("Add", past_length, input_length), 1)
        position_weight = self._load_tensor("wpe.weight") @ self.rotation
        return add_node("Add", embeds, add_node("Gather", position_weight, positions))

    def _add_lm_head(self, hidden_states: Value) -> Value:
        """Add the LM head in int8, with float32 for `outlier_channels` (over 100x larger)."""
        add_node = self.graph.add_node
        head_weight = self._load_tied_weight(_LM_HEAD, _TOKEN_EMBEDDINGS)
        # The mean over tokens does not affect the softmax, and would use most of the int8 range.
        weight = (head_weight - head_weight.mean(0)).T
        outlier_channels = np.argsort(np.abs(self._load_tensor("ln_f.weight")))[
            -_OUTLIER_CHANNEL_COUNT:
        ]
        int8_mask = np.isin(np.arange(self.hidden_size), outlier_channels, invert=True).astype(
            np.float64
        )
        float_logits = self.matmul_builder.add_float_matmul(
            add_node("Gather", hidden_states, outlier_channels, axis=-1), weight[outlier_channels]
        )
        int8_logits = self.matmul_builder.add_dynamic_quant_matmul(
            add_node("Mul", hidden_states, int8_mask), weight * int8_mask[:, None]
        )
        return add_node("Add", float_logits, int8_logits)

    def _add_cross_attention(self, hidden_states: Value, layer_index: int) -> Value:
        """Add attention over the encoder states, without materializing their keys and values.

        Transformers.js has no cross-attention KV cache, and recomputing it would cost 40 times the
        remainder of a step. So the key weights are applied to the query, and the value weights to
        the attention-weighted sum of the encoder states.
        """
        add_node = self.graph.add_node
        prefix = f"h.{layer_index}.crossattention"
        kv_projection = self._load_affine(f"{prefix}.c_attn")
        if f"{_ENCODER_PROJECTION}.weight" in self._checkpoint.files_by_tensor:
            weight, bias = (
                self._checkpoint.load_tensor(f"{_ENCODER_PROJECTION}.{name}").astype(np.float64)
                for name in ("weight", "bias")
            )
            kv_projection = Affine(weight.T, bias).compose_affine(kv_projection)
        kv_weights = kv_projection.weight.reshape(-1, 2, self.num_heads, self._head_dim)
        key_weights, value_weights = kv_weights.transpose(1, 2, 0, 3)
        norm = self._load_norm(f"h.{layer_index}.ln_cross_attn")
        query = self.add_linear(
            self.matmul_builder.add_static_quant_matmul,
            self.add_normalization(hidden_states),
            norm.compose_affine(self._load_affine(f"{prefix}.q_attn")),
        )
        projected_query = self._add_per_head_matmul(
            query, key_weights.transpose(0, 2, 1) / math.sqrt(self._head_dim)
        )
        shape = add_node(
            "Concat", add_node("Shape", query, end=1), [-1, self._encoder_size], axis=0
        )
        projected_query = add_node("Reshape", projected_query, shape)
        projected_query = add_node("Transpose", projected_query, perm=[0, 2, 1])
        scores = add_node("MatMul", self._encoder_states, projected_query)
        attention_weights = add_node("Softmax", add_node("Transpose", scores, perm=[0, 2, 1]))
        context = add_node("MatMul", attention_weights, self._encoder_states)
        context = self._add_per_head_matmul(context, value_weights)
        context = add_node("Reshape", context, add_node("Shape", query))
        value_bias = Affine(np.eye(self.hidden_size), kv_projection.bias[self.hidden_size :])
        output_projection = value_bias.compose_affine(self._load_affine(f"{prefix}.c_proj"))
        return self.add_linear(
            self.matmul_builder.add_dynamic_quant_matmul,
            context,
            output_projection.rotate_output(self.rotation),
        )

    def _add_per_head_matmul(self, activations: Value, weights: Matrix) -> Value:
        """Multiply each head by its matrix in `weights`, stored as int8 and cast to float32."""
        add_node = self.graph.add_node
        quantized_weights, scales = quantize_weights(weights, axis=1, limit=127)
        activations = add_node(
            "Transpose", add_node("Reshape", activations, [-1, *weights.shape[:2]]), perm=[1, 0, 2]
        )
        float_weights = add_node("Cast", quantized_weights, to=TensorProto.FLOAT)
        activations = add_node(
            "MatMul", activations, add_node("Mul", float_weights, scales[:, None])
        )
        return add_node("Transpose", activations, perm=[1, 0, 2])

    def _load_norm(self, name: str) -> Affine:
        parameters = self._load_affine(name)
        return self.build_norm_affine(parameters.weight, parameters.bias)

    def _load_tied_weight(self, name: str, tied_name: str) -> Matrix:
        """Load the tensor `name`, or `tied_name` if `name` is not in the checkpoint."""
        stored_names = self._checkpoint.files_by_tensor
        if name not in stored_names and tied_name in stored_names:
            name = tied_name
        return self._checkpoint.load_tensor(name).astype(np.float64)

    def _load_affine(self, name: str) -> Affine:
        return Affine(self._load_tensor(f"{name}.weight"), self._load_tensor(f"{name}.bias"))

    def _load_tensor(self, name: str) -> Matrix:
        return self._checkpoint.load_tensor(f"decoder.transformer.{name}").astype(np.float64)
