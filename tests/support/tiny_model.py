"""A SmolVLM checkpoint with small seeded weights. Its output is meaningless but deterministic."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from captiond_core.inference.postprocess import ALLOWED_FIRST_WORDS

HIDDEN_SIZE = 64
SPECIAL_TOKENS = [
    "<|im_start|>",
    "<fake_token_around_image>",
    "<global-img>",
    "<image>",
    "<end_of_utterance>",
]


def write_tiny_model(directory, seed=0):
    directory.mkdir(parents=True, exist_ok=True)
    words = ["?", *ALLOWED_FIRST_WORDS.split(), *(f"w{index}" for index in range(51))]
    tokenizer = Tokenizer(
        models.WordLevel({word: token_id for token_id, word in enumerate(words)}, "?")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(directory / "tokenizer.json"))

    layer_config = {"hidden_size": HIDDEN_SIZE, "num_hidden_layers": 1, "num_attention_heads": 2}
    text_config = {
        "head_dim": 32,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
    }
    config = {
        "model_type": "idefics3",
        "image_token_id": tokenizer.token_to_id("<image>"),
        "scale_factor": 2,
        "vision_config": layer_config | {"image_size": 32, "patch_size": 8},
        "text_config": layer_config | text_config,
    }
    (directory / "config.json").write_text(json.dumps(config))

    rng = np.random.RandomState(seed)
    weight_shapes = _build_weight_shapes(tokenizer.get_vocab_size())
    weights = {
        name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in weight_shapes.items()
    }
    save_file(weights, directory / "model.safetensors")
    return directory


def _build_weight_shapes(vocab_size):
    matrix_shape, vector_shape = (HIDDEN_SIZE, HIDDEN_SIZE), (HIDDEN_SIZE,)
    vision_shapes = {
        "embeddings.patch_embedding": (HIDDEN_SIZE, 3, 8, 8),
        "post_layernorm": vector_shape,
    }
    vision_shapes |= {f"encoder.layers.0.layer_norm{index}": vector_shape for index in (1, 2)}
    vision_shapes |= {f"encoder.layers.0.mlp.fc{index}": matrix_shape for index in (1, 2)}
    vision_shapes |= {
        f"encoder.layers.0.self_attn.{name}_proj": matrix_shape for name in ("q", "k", "v", "out")
    }
    text_shapes = {"embed_tokens": (vocab_size, HIDDEN_SIZE), "norm": vector_shape}
    text_shapes |= {
        f"layers.0.{name}_layernorm": vector_shape for name in ("input", "post_attention")
    }
    text_shapes |= {f"layers.0.self_attn.{name}_proj": matrix_shape for name in "qkvo"}
    text_shapes |= {f"layers.0.mlp.{name}_proj": matrix_shape for name in ("gate", "up", "down")}
    return {
        **{f"model.vision_model.{name}.weight": shape for name, shape in vision_shapes.items()},
        **{f"model.vision_model.{name}.bias": vector_shape for name in vision_shapes},
        **{f"model.text_model.{name}.weight": shape for name, shape in text_shapes.items()},
        "model.vision_model.embeddings.position_embedding.weight": (16, HIDDEN_SIZE),
        "model.connector.modality_projection.proj.weight": (HIDDEN_SIZE, 4 * HIDDEN_SIZE),
        "lm_head.weight": (vocab_size, HIDDEN_SIZE),
    }
