"""Builds SmolVLM's image tiles and prompt tokens, for both of its runners."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from captiond_core.images.decode import DecodedImage, ResizeSpec
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.checkpoints.finetune_config import FinetuneConfig
from captiond_core.inference.models.smolvlm.config import SmolVlmConfig
from captiond_core.inference.postprocess import ALLOWED_FIRST_WORDS
from captiond_core.inference.prompts import build_instruction
from captiond_core.inference.runner import (
    ModelInput,
    get_eos_token_ids,
)
from captiond_core.schemas.options import Options

END_OF_UTTERANCE = "<end_of_utterance>"
_ALTERNATE_RESPONSE_PREFIX = " A picture of"
_IMAGE_DELIMITER = "<fake_token_around_image>"
_MAX_TILES_PER_SIDE = 4
_MAX_INSTRUCTION_TOKENS = 1536


class SmolVlmProcessor:
    def __init__(self, checkpoint: Checkpoint, config: SmolVlmConfig) -> None:
        self._tile_px = config.vision_config.image_size
        self._image_placeholder = "<image>" * config.image_token_count
        self._tokenizer = checkpoint.load_tokenizer()
        self._tokenize = lru_cache(maxsize=256)(self._tokenize_text)
        is_finetuned = FinetuneConfig.from_checkpoint(checkpoint) is not None
        self._first_token_ids = None if is_finetuned else self._tokenize(ALLOWED_FIRST_WORDS)
        self.eos_token_ids = get_eos_token_ids(self._tokenizer)

    def get_resize_spec(self, options: Options) -> ResizeSpec:
        if options.detail == "low":
            return ResizeSpec.from_square_side(self._tile_px)
        return ResizeSpec(self._tile_px * (_MAX_TILES_PER_SIDE - 1), self._get_tiled_size)

    def split_into_tiles(self, image: DecodedImage) -> list[NDArray[np.uint8]]:
        """Return the tiles in row-major order, followed by the whole image scaled to one tile."""
        tile_px = self._tile_px
        pixels = image.pixels
        if image.image.size == (tile_px, tile_px):
            return [pixels]
        global_image = image.image.resize((tile_px, tile_px), Image.Resampling.LANCZOS)
        y_offsets, x_offsets = (range(0, extent, tile_px) for extent in pixels.shape[:2])
        tiles = [pixels[y : y + tile_px, x : x + tile_px] for y in y_offsets for x in x_offsets]
        return [*tiles, np.asarray(global_image)]

    def build_prompt(self, model_input: ModelInput) -> list[int]:
        """Return the token ids that the checkpoint's chat template would produce."""
        width, height = model_input.require_image().image.size
        columns = range(1, width // self._tile_px + 1)
        rows = range(1, height // self._tile_px + 1)
        placeholder = self._image_placeholder
        prefix = "<|im_start|>User:"
        if len(rows) * len(columns) > 1:
            for row in rows:
                for column in columns:
                    prefix += f"{_IMAGE_DELIMITER}<row_{row}_col_{column}>{placeholder}"
                prefix += "\n"
            prefix += "\n"
        prefix += f"{_IMAGE_DELIMITER}<global-img>{placeholder}{_IMAGE_DELIMITER}"
        suffix = f"{END_OF_UTTERANCE}\nAssistant:"
        if model_input.uses_alternate_prompt:
            suffix += _ALTERNATE_RESPONSE_PREFIX
        instruction_ids = self._tokenize(build_instruction(model_input.options), as_plain_text=True)
        instruction_ids = instruction_ids[-_MAX_INSTRUCTION_TOKENS:]
        return self._tokenize(prefix) + instruction_ids + self._tokenize(suffix)

    def get_allowed_first_token_ids(self, model_input: ModelInput) -> list[int] | None:
        """Return None if the response may start with any token."""
        if model_input.options.is_one_sentence and not model_input.uses_alternate_prompt:
            return self._first_token_ids
        return None

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids)))

    def _get_tiled_size(self, width: int, height: int) -> tuple[int, int]:
        """Round the size up to whole tiles, at least 2 on the long side to resolve small text."""
        long_side_px = max(width, height)
        tile_count = max(2, min(_MAX_TILES_PER_SIDE, math.ceil(long_side_px / self._tile_px)))
        column_count, row_count = (
            math.ceil(tile_count * extent / long_side_px) for extent in (width, height)
        )
        return column_count * self._tile_px, row_count * self._tile_px

    def _tokenize_text(self, text: str, *, as_plain_text: bool = False) -> list[int]:
        self._tokenizer.encode_special_tokens = as_plain_text
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
