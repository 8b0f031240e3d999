"""Builds a transformers model's input tensors, for image-only models and for chat models."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from babel import Locale, UnknownLocaleError
from jinja2 import TemplateError
from PIL import Image

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.images.decode import DecodedImage
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.models.transformers import loading
from captiond_core.inference.prompts import build_instruction
from captiond_core.inference.runner import (
    ModelInput,
)
from captiond_core.schemas.capabilities import (
    BASE_CAPABILITIES,
    INSTRUCT_CAPABILITIES,
    Capability,
    ModelCapabilities,
)
from captiond_core.schemas.options import Options

IMAGE_ONLY_MODEL_TYPES = ("vision-encoder-decoder", "blip", "git")
MAX_SIDE_PX = {"low": 768, "high": 1536}  # by `Options.detail`
_MAX_IMAGE_POSITIONS = 600  # of an image-only model; BLIP has the largest count
# Prefixes of the language model's type. A checkpoint does not list the languages it supports.
_MULTILINGUAL_TYPE_PREFIXES = ("qwen", "gemma", "cohere")
_PROBE_TEXT = "Line one.\nLine two."  # the repr of a list that contains it escapes the newline


class ImageInputBuilder:
    """For a model whose only input is an image."""

    capabilities = BASE_CAPABILITIES

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.prompt_lengths = dict.fromkeys(MAX_SIDE_PX, _MAX_IMAGE_POSITIONS)
        self._processor, self.tokenizer = loading.load_image_processor_and_tokenizer(checkpoint)

    def build_tensors(self, inputs: Sequence[ModelInput]) -> Any:
        images = [model_input.require_image().image for model_input in inputs]
        return self._processor(images, return_tensors="pt")


class ChatInputBuilder:
    def __init__(self, checkpoint: Checkpoint, language_model_type: str) -> None:
        self._processor = loading.load_processor(checkpoint)
        self.tokenizer = self._processor.tokenizer
        self._template = self._processor.chat_template or self.tokenizer.chat_template
        if not self._template:
            raise CaptiondError(
                ErrorCode.MODEL_UNAVAILABLE,
                f"The model in {checkpoint.directory} has no chat template, and its model_type "
                f"is not one of {', '.join(IMAGE_ONLY_MODEL_TYPES)}.",
            )
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self._special_tokens = [
            token for token in self.tokenizer.get_added_vocab() if len(token.strip()) > 2
        ]
        self._uses_content_list = self._accepts_content_list()
        self.prompt_lengths = {
            detail: self._measure_prompt_length(side_px) for detail, side_px in MAX_SIDE_PX.items()
        }
        capabilities = set(INSTRUCT_CAPABILITIES.supported)
        if language_model_type.startswith(_MULTILINGUAL_TYPE_PREFIXES):
            capabilities.add(Capability.LANGUAGE)
        if self.prompt_lengths["high"] > self.prompt_lengths["low"]:
            capabilities.add(Capability.HIGH_DETAIL)
        self.capabilities = ModelCapabilities(frozenset(capabilities))

    def build_tensors(self, inputs: Sequence[ModelInput]) -> Any:
        prompts = [self.render_prompt(model_input.options) for model_input in inputs]
        bos_token = self.tokenizer.bos_token
        return self._processor(
            images=[[model_input.require_image().image] for model_input in inputs],
            text=prompts,
            add_special_tokens=not (bos_token and prompts[0].startswith(bos_token)),
            padding=True,
            padding_side="left",
            return_tensors="pt",
        )

    def render_prompt(self, options: Options) -> str:
        language = _get_language_name(options.foreign_language)
        instruction = build_instruction(options, language=language).strip()
        for token in self._special_tokens:  # so that a user's "<image>" is tokenized as plain text
            instruction = instruction.replace(token, f"{token[0]} {token[1:]}")
        if self._uses_content_list:
            return self._render_chat(_build_content_list(instruction))
        # Some templates (JoyCaption) insert `image_token`; others require it in the content.
        prompt = self._render_chat(instruction)
        image_token = str(getattr(self._processor, "image_token", ""))
        if image_token in prompt:
            return prompt
        return self._render_chat(f"{image_token}\n{instruction}")

    def _accepts_content_list(self) -> bool:
        """Probe the template: one that expects a string `content` raises or renders a repr."""
        with suppress(TemplateError, TypeError):
            return _PROBE_TEXT in self._render_chat(_build_content_list(_PROBE_TEXT))
        return False

    def _render_chat(self, content: str | list[dict[str, str]]) -> str:
        chat = [{"role": "user", "content": content}]
        return str(
            self._processor.apply_chat_template(chat, self._template, add_generation_prompt=True)
        )

    def _measure_prompt_length(self, side_px: int) -> int:
        blank_image = DecodedImage(Image.new("RGB", (side_px, side_px)), side_px, side_px)
        return int(self.build_tensors([ModelInput(blank_image, Options())])["input_ids"].shape[1])


def _build_content_list(text: str) -> list[dict[str, str]]:
    return [{"type": "image"}, {"type": "text", "text": text}]


def _get_language_name(language: str | None) -> str | None:
    """Return the English name for a language code. Return any other `language` unchanged."""
    try:
        return language and Locale.parse(language.replace("-", "_")).english_name
    except (ValueError, UnknownLocaleError):
        return language
