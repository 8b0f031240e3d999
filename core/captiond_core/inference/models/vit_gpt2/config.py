"""A ViT-GPT-2 checkpoint's configuration. Defaults match transformers' configuration classes."""

import json
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel

from captiond_core.images.decode import DecodedImage, ResizeSpec
from captiond_core.inference.checkpoints.checkpoint import Checkpoint

MODEL_TYPE = "vision-encoder-decoder"
# Matches the transformers runner, whose image processor does the final resize.
RESIZE_SPEC = ResizeSpec.from_max_side(768, min_side_px=32)


class VitConfig(BaseModel):
    model_type: Literal["vit"]
    hidden_act: Literal["gelu"] = "gelu"
    qkv_bias: Literal[True] = True
    hidden_size: int = 768
    image_size: int = 224
    layer_norm_eps: float = 1e-12
    num_attention_heads: int = 12
    num_hidden_layers: int = 12
    patch_size: int = 16


class Gpt2Config(BaseModel):
    model_type: Literal["gpt2"]
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh"] = "gelu_new"
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    scale_attn_weights: Literal[True] = True
    layer_norm_epsilon: float = 1e-5
    n_embd: int = 768
    n_head: int = 12
    n_layer: int = 12
    n_positions: int = 1024


class Preprocessing(BaseModel):
    do_normalize: bool = True
    do_rescale: Literal[True] = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    resample: Image.Resampling = Image.Resampling.BILINEAR
    rescale_factor: float = 1 / 255

    @property
    def gain_and_offset(self) -> NDArray[np.float32]:
        """The per-channel affine map from a uint8 sample to the encoder's input."""
        mean = self.image_mean if self.do_normalize else (0, 0, 0)
        std = self.image_std if self.do_normalize else (1, 1, 1)
        coefficients = np.stack([np.full(3, self.rescale_factor), np.negative(mean)])
        return np.array(coefficients / std, np.float32)


class VitGpt2Config(BaseModel):
    encoder: VitConfig
    decoder: Gpt2Config
    preprocessing: Preprocessing
    start_token_id: int
    eos_token_id: int

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "VitGpt2Config":
        config = checkpoint.read_config()
        generation_config = _read_optional_json(checkpoint, "generation_config")
        merged_config = {
            name: value
            for source in (config.get("decoder", {}), config, generation_config)  # by precedence
            for name, value in source.items()
            if value is not None
        }
        return checkpoint.parse_config(
            cls,
            "ViT-GPT-2",
            preprocessing=_read_optional_json(checkpoint, "preprocessor_config"),
            start_token_id=merged_config.get(
                "decoder_start_token_id", merged_config.get("bos_token_id")
            ),
            eos_token_id=merged_config.get("eos_token_id"),
        )

    def compute_pixel_values(self, decoded_image: DecodedImage) -> NDArray[np.float32]:
        """Return the encoder's input, of shape (channels, height, width)."""
        side_px = self.encoder.image_size
        gain, offset = self.preprocessing.gain_and_offset
        pixels = np.asarray(
            decoded_image.image.resize((side_px, side_px), self.preprocessing.resample)
        )
        return np.ascontiguousarray((pixels * gain + offset).transpose(2, 0, 1), np.float32)


def _read_optional_json(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    path = checkpoint.directory / f"{name}.json"
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
