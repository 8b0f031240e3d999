"""The language model as an ONNX graph, from embeddings and a KV cache to next-token logits."""

from pathlib import Path

import numpy as np

from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.devices.cpu import CpuClass
from captiond_core.inference.models.smolvlm.config import (
    EMBEDDING_MODULE,
    MAX_POSITIONS,
    TextConfig,
    get_lm_head_name,
)
from captiond_core.inference.onnx.build_config import BuildConfig
from captiond_core.inference.onnx.graph import MICROSOFT_DOMAIN, OMITTED_INPUT, Graph, Value
from captiond_core.inference.onnx.quantization import (
    MatMulBuilder,
    Matrix,
    build_head_rotation,
    build_rotation,
)


def write_decoder(
    path: Path, checkpoint: Checkpoint, config: TextConfig, build_config: BuildConfig
) -> None:
    _DecoderBuilder(Graph(path), checkpoint, config, build_config).write_graph()


def write_embeddings(path: Path, checkpoint: Checkpoint, build_config: BuildConfig) -> None:
    """Save the token embeddings in the decoder's rotated basis, as an array to memory-map."""
    embeddings = checkpoint.load_tensor(f"{EMBEDDING_MODULE}.weight")
    rotation = build_rotation(embeddings.shape[1])
    dtype = np.float16 if build_config.int8 else np.float32
    chunks = [(chunk @ rotation).astype(dtype) for chunk in np.array_split(embeddings, 8)]
    np.save(path, np.concatenate(chunks))


class _DecoderBuilder:
    def __init__(
        self, graph: Graph, checkpoint: Checkpoint, config: TextConfig, build_config: BuildConfig
    ) -> None:
        self.graph = graph
        self.checkpoint = checkpoint
        self.config = config
        # The decoder loses the most accuracy with 7-bit weights, and its matrix multiplications
        # are a small fraction of the run time, so it uses the slower unsigned kernels instead.
        use_uint8 = build_config.cpu is CpuClass.X86
        self.matmul_builder = MatMulBuilder(graph, build_config, use_uint8_weights=use_uint8)
        self.rotation = build_rotation(config.hidden_size)
        self.embeddings = graph.add_input(
            "embeddings", np.float32, ["rows", "new", config.hidden_size]
        )
        self.length_inputs = [
            graph.add_input("last_positions", np.int32, ["rows"]),
            graph.add_input("length", np.int32, [1]),
        ]
        frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        angles = np.outer(np.arange(MAX_POSITIONS), frequencies)
        self.rope_caches = [graph.add_constant(np.cos(angles)), graph.add_constant(np.sin(angles))]

    def write_graph(self) -> None:
        add_node = self.graph.add_node
        x = self.embeddings
        for layer_index in range(self.config.num_hidden_layers):
            prefix = f"model.text_model.layers.{layer_index}"
            x = add_node("Add", x, self._add_attention(x, prefix, layer_index))
            if layer_index == self.config.num_hidden_layers - 1:
                x = add_node("Gather", x, -1, axis=1)  # later nodes need only the last position
            x = add_node("Add", x, self._add_mlp(x, prefix))
        lm_head = self._load_weight(get_lm_head_name(self.checkpoint))
        lm_head = self._fold_norm("model.text_model.norm", lm_head)
        logits = self.matmul_builder.add_block_quant_matmul(self._add_rms_norm(x), lm_head)
        self.graph.add_output(logits)
        self.graph.save()

    def _add_attention(self, x: Value, prefix: str, layer_index: int) -> Value:
        config = self.config
        query_weight, key_weight, value_weight, output_weight = (
            self._load_weight(f"{prefix}.self_attn.{name}_proj") for name in "qkvo"
        )
        value_weight = value_weight @ build_head_rotation(
            config.num_key_value_heads, config.head_dim
        )
        head_rotation = build_head_rotation(config.num_attention_heads, config.head_dim)
        output_weight = head_rotation.T @ output_weight @ self.rotation
        qkv_weight = self._fold_norm(
            f"{prefix}.input_layernorm", np.hstack([query_weight, key_weight, value_weight])
        )
        qkv = self.matmul_builder.add_static_quant_matmul(self._add_rms_norm(x), qkv_weight)
        cache_indices = (2 * layer_index, 2 * layer_index + 1)  # keys, then values
        shape: list[int | str] = ["rows", config.num_key_value_heads, "capacity", config.head_dim]
        past_kv = [
            self.graph.add_input(f"past{index}", np.float32, shape) for index in cache_indices
        ]
        attention_output, *present_kv = self.graph.add_multi_output_node(
            "GroupQueryAttention",
            *(qkv, OMITTED_INPUT, OMITTED_INPUT, *past_kv, *self.length_inputs, *self.rope_caches),
            outputs=[
                f"attention_output{layer_index}",
                *(f"present{index}" for index in cache_indices),
            ],
            num_heads=config.num_attention_heads,
            kv_num_heads=config.num_key_value_heads,
            do_rotary=1,
            domain=MICROSOFT_DOMAIN,
        )
        for cache in present_kv:
            self.graph.add_output(cache)
        return self.matmul_builder.add_dynamic_quant_matmul(attention_output, output_weight)

    def _add_mlp(self, x: Value, prefix: str) -> Value:
        x = self._add_rms_norm(x)
        norm_name = f"{prefix}.post_attention_layernorm"
        gate_output, up_output = (
            self.matmul_builder.add_static_quant_matmul(
                x, self._fold_norm(norm_name, self._load_weight(f"{prefix}.mlp.{name}"))
            )
            for name in ("gate_proj", "up_proj")
        )
        silu = self.graph.add_node("QuickGelu", gate_output, alpha=1.0, domain=MICROSOFT_DOMAIN)
        hidden_states = self.graph.add_node("Mul", silu, up_output)
        down_weight = self._load_weight(f"{prefix}.mlp.down_proj") @ self.rotation
        return self.matmul_builder.add_block_quant_matmul(hidden_states, down_weight)

    def _add_rms_norm(self, x: Value) -> Value:
        gain = np.ones(self.config.hidden_size)
        epsilon = self.config.rms_norm_eps
        return self.graph.add_node("SimplifiedLayerNormalization", x, gain, epsilon=epsilon)

    def _fold_norm(self, norm_name: str, weight: Matrix) -> Matrix:
        """Return `weight` with the inverse rotation and the gain of `norm_name` folded into it."""
        return (self.rotation.T * self._load_weight(norm_name)) @ weight

    def _load_weight(self, name: str) -> Matrix:
        return self.checkpoint.load_tensor(f"{name}.weight").T.astype(np.float64)
