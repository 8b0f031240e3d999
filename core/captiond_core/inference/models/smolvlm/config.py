"""A SmolVLM checkpoint's configuration. Defaults match transformers' configuration classes."""

from typing import Any, Literal

from pydantic import BaseModel, model_validator

from captiond_core.inference.checkpoints.checkpoint import Checkpoint

MODEL_TYPES = ("idefics3", "smolvlm")
MAX_POSITIONS = 4096  # fits 17 tiles, the longest prompt and the longest output
EMBEDDING_MODULE = "model.text_model.embed_tokens"


class VisionConfig(BaseModel):
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_size: int = 1152
    image_size: int = 224
    layer_norm_eps: float = 1e-6
    num_attention_heads: int = 16
    num_hidden_layers: int = 12
    patch_size: int = 32

    @property
    def grid_size(self) -> int:
        """Patches per side. Remainder pixels, as with 384 and 14, are ignored."""
        return self.image_size // self.patch_size


class TextConfig(BaseModel):
    model_type: Literal["llama"] = "llama"
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rope_type: Literal["default"] = "default"
    head_dim: int
    hidden_size: int
    num_attention_heads: int
    num_hidden_layers: int = 32
    num_key_value_heads: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000

    @model_validator(mode="before")
    @classmethod
    def _fill_derived_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        explicit_fields = {name: value for name, value in fields.items() if value is not None}
        fields_with_defaults = {"hidden_size": 4096, "num_attention_heads": 32} | explicit_fields
        num_heads = fields_with_defaults["num_attention_heads"]
        derived_fields = {
            "num_key_value_heads": num_heads,
            "head_dim": fields_with_defaults["hidden_size"] // num_heads,
        }
        return {
            **derived_fields,
            **fields_with_defaults,
            **explicit_fields.get("rope_scaling", {}),
            **explicit_fields.get("rope_parameters", {}),
        }

    @property
    def kv_values_per_position(self) -> int:
        """The number of KV cache elements for each sequence position."""
        return 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim


class SmolVlmConfig(BaseModel):
    image_token_id: int
    scale_factor: int = 2
    text_config: TextConfig
    vision_config: VisionConfig

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "SmolVlmConfig":
        return checkpoint.parse_config(cls, "SmolVLM")

    @property
    def image_token_count(self) -> int:
        return (self.vision_config.grid_size // self.scale_factor) ** 2


def get_lm_head_name(checkpoint: Checkpoint) -> str:
    """Return the embedding's name if the head is tied to it, as a tied head is not stored."""
    return "lm_head" if "lm_head.weight" in checkpoint.files_by_tensor else EMBEDDING_MODULE
