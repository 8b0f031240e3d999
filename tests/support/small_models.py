"""Small, seeded checkpoints of each architecture that captiond supports."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORDS = [f"{consonant}{vowel}n" for consonant in "bdfghklmnprstvz" for vowel in "aeiou"]
SPECIAL_TOKENS = [
    "<pad>",
    "<s>",
    "</s>",
    "<image>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<video>",
]
PAD_TOKEN_ID, BOS_TOKEN_ID, EOS_TOKEN_ID, IMAGE_TOKEN_ID = range(4)
LAYER_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
SMOLVLM_LAYER_CONFIG = LAYER_CONFIG | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "initializer_range": 0.1,
}
VISION_CONFIG = LAYER_CONFIG | {"image_size": 32, "patch_size": 8}
TOKEN_IDS = {
    "pad_token_id": PAD_TOKEN_ID,
    "bos_token_id": BOS_TOKEN_ID,
    "eos_token_id": EOS_TOKEN_ID,
}
IMAGE_SIZE = {"height": 32, "width": 32}
_QWEN_TOKEN_IDS = {
    "image_token_id": IMAGE_TOKEN_ID,
    "video_token_id": SPECIAL_TOKENS.index("<video>"),
    "vision_start_token_id": SPECIAL_TOKENS.index("<|vision_start|>"),
    "vision_end_token_id": SPECIAL_TOKENS.index("<|vision_end|>"),
}
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def build_tokenizer(words=WORDS, **extra_special_tokens):
    """Build a tokenizer that encodes text as bytes. `words` appear only in generated output."""
    byte_tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*SPECIAL_TOKENS, *(f"Ġ{word}" for word in words), *byte_tokens]
    tokenizer = Tokenizer(
        models.BPE({token: token_id for token_id, token in enumerate(tokens)}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    special_tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.TokenizersBackend(
        tokenizer_object=tokenizer, extra_special_tokens=extra_special_tokens, **special_tokens
    )


TEXT_CONFIG = LAYER_CONFIG | TOKEN_IDS | {"vocab_size": len(build_tokenizer())}


def build_vit_gpt2():
    decoder_options = {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    decoder_config = hf.GPT2Config(
        vocab_size=TEXT_CONFIG["vocab_size"], **decoder_options, **TOKEN_IDS
    )
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(**VISION_CONFIG),
        decoder_config,
        decoder_start_token_id=BOS_TOKEN_ID,
        **TOKEN_IDS,
    )
    return (
        hf.VisionEncoderDecoderModel(config),
        hf.ViTImageProcessorPil(size=IMAGE_SIZE),
        build_tokenizer(),
    )


def build_wide_vit_gpt2():
    """Build a model large enough to train, whose encoder is narrower than its decoder."""
    decoder_options = {"n_embd": 128, "n_layer": 2, "n_head": 2}
    vision_config = VISION_CONFIG | {"hidden_size": 64, "initializer_range": 0.05}
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(**vision_config),
        hf.GPT2Config(vocab_size=TEXT_CONFIG["vocab_size"], **decoder_options, **TOKEN_IDS),
        decoder_start_token_id=BOS_TOKEN_ID,
        **TOKEN_IDS,
    )
    return (
        hf.VisionEncoderDecoderModel(config),
        hf.ViTImageProcessorPil(size=IMAGE_SIZE),
        build_tokenizer(),
    )


def build_smolvlm():
    tokenizer = build_tokenizer(
        tile_separator="<fake_token_around_image>",
        global_image="<global-img>",
        end_of_utterance="<end_of_utterance>",
    )
    config = hf.Idefics3Config(
        text_config=TEXT_CONFIG
        | SMOLVLM_LAYER_CONFIG
        | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=VISION_CONFIG | SMOLVLM_LAYER_CONFIG,
        image_token_id=IMAGE_TOKEN_ID,
        pad_token_id=PAD_TOKEN_ID,
        initializer_range=0.1,
    )
    return hf.Idefics3ForConditionalGeneration(config), tokenizer


def build_blip():
    text_config = TEXT_CONFIG | {"sep_token_id": EOS_TOKEN_ID, "encoder_hidden_size": 32}
    model = hf.BlipForConditionalGeneration(
        hf.BlipConfig(text_config=text_config, vision_config=VISION_CONFIG)
    )
    return model, hf.BlipProcessor(hf.BlipImageProcessorPil(size=IMAGE_SIZE), build_tokenizer())


def build_git():
    model = hf.GitForCausalLM(hf.GitConfig(vision_config=VISION_CONFIG, **TEXT_CONFIG))
    return model, hf.GitProcessor(_build_clip_image_processor(), build_tokenizer())


def build_llava():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION_CONFIG),
        text_config=hf.LlamaConfig(**TEXT_CONFIG),
        image_token_index=IMAGE_TOKEN_ID,
    )
    processor = hf.LlavaProcessor(
        _build_clip_image_processor(),
        build_tokenizer(image_token="<image>"),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE.replace("IMAGE", "<image>"),
    )
    return hf.LlavaForConditionalGeneration(config), processor


def build_qwen_vl():
    rope_parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = hf.Qwen2VLConfig(
        text_config=TEXT_CONFIG | {"num_key_value_heads": 1, "rope_parameters": rope_parameters},
        vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
        **_QWEN_TOKEN_IDS,
    )
    return hf.Qwen2VLForConditionalGeneration(config), *_build_qwen_preprocessors()


def build_qwen3_vl():
    rope_parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision_config = {
        "depth": 2,
        "num_heads": 2,
        "out_hidden_size": 32,
        "deepstack_visual_indexes": [0],
    }
    config = hf.Qwen3VLConfig(
        text_config=TEXT_CONFIG
        | {"num_key_value_heads": 1, "head_dim": 16, "rope_parameters": rope_parameters},
        vision_config=vision_config
        | {"hidden_size": 32, "intermediate_size": 64, "patch_size": 14},
        **_QWEN_TOKEN_IDS,
    )
    return hf.Qwen3VLForConditionalGeneration(config), *_build_qwen_preprocessors()


def _build_qwen_preprocessors():
    """Return the image processor and the tokenizer: a complete processor requires torchvision."""
    tokenizer = build_tokenizer(image_token="<image>", video_token="<video>")
    tokenizer.chat_template = CHAT_TEMPLATE.replace(
        "IMAGE", "<|vision_start|><image><|vision_end|>"
    )
    return hf.Qwen2VLImageProcessorPil(), tokenizer


def build_large_smolvlm():
    """Mimic SmolVLM-2.2B (remainder pixels, no grouped-query attention), with a tied head."""
    config = hf.Idefics3Config(
        text_config=TEXT_CONFIG
        | SMOLVLM_LAYER_CONFIG
        | {"model_type": "llama", "rope_theta": 273_768.0},
        vision_config=SMOLVLM_LAYER_CONFIG | {"image_size": 90, "patch_size": 14},
        scale_factor=3,
        image_token_id=IMAGE_TOKEN_ID,
        pad_token_id=PAD_TOKEN_ID,
        tie_word_embeddings=True,
    )
    return hf.Idefics3ForConditionalGeneration(config), build_tokenizer()


def build_clip():
    model = hf.CLIPModel(
        hf.CLIPConfig(text_config=TEXT_CONFIG, vision_config=VISION_CONFIG, projection_dim=16)
    )
    model.text_projection.weight.data *= -1  # with this seed, every score would clamp to 0
    return model, hf.CLIPProcessor(_build_clip_image_processor(), build_tokenizer())


def _build_clip_image_processor():
    return hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=IMAGE_SIZE)


def write_small_model(directory, build_components):
    torch.manual_seed(0)
    for component in build_components():
        options = {"max_shard_size": "200KB"} if hasattr(component, "config") else {}
        component.save_pretrained(directory, **options)
    return directory
