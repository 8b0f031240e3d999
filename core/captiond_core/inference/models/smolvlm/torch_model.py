"""SmolVLM on torch. `decode_step` has static shapes and no host sync, for CUDA graph capture."""

from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from torch.nn import functional

from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.models.smolvlm.config import (
    EMBEDDING_MODULE,
    MAX_POSITIONS,
    SmolVlmConfig,
    get_lm_head_name,
)

Tensor = Any  # torch is optional, so mypy cannot rely on its types
_AttentionFunction = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer, query, key, value

_VISION_PREFIX = "model.vision_model"
_TEXT_PREFIX = "model.text_model"
_QKV_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class TorchModel:
    def __init__(
        self, checkpoint: Checkpoint, config: SmolVlmConfig, device: str, dtype: Any
    ) -> None:
        self._config = config
        self._lm_head_name = get_lm_head_name(checkpoint)
        self._dtype = dtype
        self._weights: dict[str, Tensor] = {}
        for name, path in checkpoint.files_by_tensor.items():
            with safe_open(path, "pt") as weights:
                self._weights[name] = weights.get_tensor(name).to(device, dtype)
        text_config = config.text_config
        for index in range(config.vision_config.num_hidden_layers):
            self._fuse_linear_layers(
                f"{_VISION_PREFIX}.encoder.layers.{index}.self_attn", *_QKV_PROJECTIONS
            )
        for index in range(text_config.num_hidden_layers):
            self._fuse_linear_layers(f"{_TEXT_PREFIX}.layers.{index}.self_attn", *_QKV_PROJECTIONS)
            self._fuse_linear_layers(f"{_TEXT_PREFIX}.layers.{index}.mlp", "gate_proj", "up_proj")
        frequencies = text_config.rope_theta ** -(
            torch.arange(0, text_config.head_dim, 2) / text_config.head_dim
        )
        angles = torch.outer(torch.arange(MAX_POSITIONS), frequencies)
        self._cos = torch.cat([angles.cos(), angles.cos()], -1).to(device, dtype)
        self._sin = torch.cat([-angles.sin(), angles.sin()], -1).to(device, dtype)
        self.vocab_size = len(self._weights[f"{self._lm_head_name}.weight"])

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        """Map uint8 `tiles` of shape (tiles, height, width, 3) to image token embeddings."""
        vision_config = self._config.vision_config
        pixels = (tiles.permute(0, 3, 1, 2).float() / 127.5 - 1).to(self._dtype)
        parameters = self._get_parameters(f"{_VISION_PREFIX}.embeddings.patch_embedding")
        x = functional.conv2d(pixels, *parameters, stride=vision_config.patch_size).flatten(2).mT
        x = x + self._weights[f"{_VISION_PREFIX}.embeddings.position_embedding.weight"]
        for index in range(vision_config.num_hidden_layers):
            prefix = f"{_VISION_PREFIX}.encoder.layers.{index}"
            norm_output = self._apply_layer_norm(x, f"{prefix}.layer_norm1")
            qkv = self._apply_linear(norm_output, f"{prefix}.self_attn")
            qkv = qkv.unflatten(-1, (3, vision_config.num_attention_heads, -1)).permute(
                2, 0, 3, 1, 4
            )
            hidden_states = functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
            x = x + self._apply_linear(hidden_states, f"{prefix}.self_attn.out_proj")
            norm_output = self._apply_layer_norm(x, f"{prefix}.layer_norm2")
            hidden_states = self._apply_linear(norm_output, f"{prefix}.mlp.fc1")
            hidden_states = functional.gelu(hidden_states, approximate="tanh")
            x = x + self._apply_linear(hidden_states, f"{prefix}.mlp.fc2")
        x = self._apply_layer_norm(x, f"{_VISION_PREFIX}.post_layernorm")
        # Pixel shuffle: each square of neighboring patches becomes one token.
        scale_factor = self._config.scale_factor
        tokens_per_side = vision_config.grid_size // scale_factor
        x = x.reshape(len(x), tokens_per_side, scale_factor, tokens_per_side, -1)
        x = x.transpose(2, 3).reshape(len(x) * tokens_per_side**2, -1)
        return self._apply_linear(x, "model.connector.modality_projection.proj")

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        return functional.embedding(token_ids, self._weights[f"{EMBEDDING_MODULE}.weight"])

    def prefill(self, x: Tensor, last_positions: Tensor, kv_cache: Tensor) -> Tensor:
        """Fill `kv_cache` from the right-padded embeddings `x`, and return next-token logits.

        `kv_cache` has the shape (batch, layers, 2, heads, positions, head_dim).
        """

        def compute_attention(
            layer_index: int, query: Tensor, key: Tensor, value: Tensor
        ) -> Tensor:
            kv_cache[:, layer_index, :, :, : x.shape[1]] = torch.stack([key, value], 1)
            return functional.scaled_dot_product_attention(
                query, key, value, is_causal=True, enable_gqa=True
            )

        positions = torch.arange(x.shape[1], device=x.device)[None]
        hidden_states = self._run_decoder_layers(x, positions, compute_attention)
        return self._compute_logits(
            hidden_states[torch.arange(len(x), device=x.device), last_positions]
        )

    def decode_step(self, token_ids: Tensor, positions: Tensor, kv_cache: Tensor) -> Tensor:
        batch_size, _, _, num_heads, capacity, head_dim = kv_cache.shape
        cache_positions = positions.view(batch_size, 1, 1, 1)
        scatter_index = cache_positions.expand(batch_size, num_heads, 1, head_dim)
        mask = torch.arange(capacity, device=kv_cache.device) <= cache_positions

        def compute_attention(
            layer_index: int, query: Tensor, key: Tensor, value: Tensor
        ) -> Tensor:
            keys, values = kv_cache[:, layer_index].unbind(1)
            keys.scatter_(2, scatter_index, key)
            values.scatter_(2, scatter_index, value)
            # Put the query heads of each KV head on the sequence axis, so that no key is copied.
            grouped_query = query.reshape(batch_size, num_heads, -1, head_dim)
            output = functional.scaled_dot_product_attention(grouped_query, keys, values, mask)
            return output.reshape(query.shape)

        x = self.embed_tokens(token_ids)[:, None]
        hidden_states = self._run_decoder_layers(x, positions[:, None], compute_attention)
        return self._compute_logits(hidden_states[:, 0])

    def _run_decoder_layers(
        self, x: Tensor, positions: Tensor, compute_attention: _AttentionFunction
    ) -> Tensor:
        text_config = self._config.text_config
        cos = self._cos[positions][:, None]
        sin = self._sin[positions][:, None]
        query_end = text_config.num_attention_heads
        key_end = query_end + text_config.num_key_value_heads
        for index in range(text_config.num_hidden_layers):
            prefix = f"{_TEXT_PREFIX}.layers.{index}"
            norm_output = self._apply_rms_norm(x, f"{prefix}.input_layernorm")
            qkv = self._apply_linear(norm_output, f"{prefix}.self_attn")
            qkv = qkv.unflatten(-1, (-1, text_config.head_dim)).transpose(1, 2)
            qk = qkv[:, :key_end]
            qk = qk * cos + qk.roll(text_config.head_dim // 2, -1) * sin  # RoPE
            hidden_states = compute_attention(
                index, qk[:, :query_end], qk[:, query_end:], qkv[:, key_end:]
            )
            hidden_states = hidden_states.transpose(1, 2).flatten(2)
            x = x + self._apply_linear(hidden_states, f"{prefix}.self_attn.o_proj")
            norm_output = self._apply_rms_norm(x, f"{prefix}.post_attention_layernorm")
            gate_output, up_output = self._apply_linear(norm_output, f"{prefix}.mlp").chunk(2, -1)
            x = x + self._apply_linear(
                functional.silu(gate_output) * up_output, f"{prefix}.mlp.down_proj"
            )
        return x

    def _compute_logits(self, x: Tensor) -> Tensor:
        x = self._apply_rms_norm(x, f"{_TEXT_PREFIX}.norm")
        return self._apply_linear(x, self._lm_head_name)

    def _apply_linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, *self._get_parameters(name))

    def _apply_layer_norm(self, x: Tensor, name: str) -> Tensor:
        epsilon = self._config.vision_config.layer_norm_eps
        return functional.layer_norm(x, x.shape[-1:], *self._get_parameters(name), epsilon)

    def _apply_rms_norm(self, x: Tensor, name: str) -> Tensor:
        epsilon = self._config.text_config.rms_norm_eps
        return functional.rms_norm(x, x.shape[-1:], self._weights[f"{name}.weight"], epsilon)

    def _get_parameters(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")

    def _fuse_linear_layers(self, prefix: str, *names: str) -> None:
        """Replace the linear layers `names`, which share an input, with one named `prefix`."""
        for parameter in ("weight", "bias"):
            if f"{prefix}.{names[0]}.{parameter}" in self._weights:
                tensors = [self._weights.pop(f"{prefix}.{name}.{parameter}") for name in names]
                self._weights[f"{prefix}.{parameter}"] = torch.cat(tensors)
