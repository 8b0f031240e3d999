"""A grid of images that shows a model's attention weights for each word."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from captiond_core.images.decode import ResizeSpec
from captiond_core.images.overlay import draw_caption

_TILE_PX = 320
_COLUMN_COUNT = 4
_MIN_BRIGHTNESS = 0.15


def render_attention_maps(
    image: Image.Image,
    caption: str,
    attention_maps: Sequence[tuple[str, NDArray[Any]]],
    *,
    font_path: Path | None,
) -> Image.Image:
    """Return a grid of the captioned `image`, then a copy masked by each word's attention map."""
    resize_spec = ResizeSpec.from_max_side(_TILE_PX, min_side_px=_TILE_PX // 4)
    tile_size = width, height = resize_spec.compute_size(*image.size)
    thumbnail = image.resize(tile_size)
    background = Image.new("RGB", tile_size)
    tiles = [(caption, thumbnail.copy())]
    for word, weights in attention_maps:
        max_weight = max(float(weights.max()), 1e-12)
        brightness = _MIN_BRIGHTNESS + (1 - _MIN_BRIGHTNESS) * weights / max_weight
        mask = Image.fromarray((255 * brightness).astype(np.uint8))
        mask = mask.resize(tile_size, Image.Resampling.BICUBIC)
        tiles.append((word, Image.composite(thumbnail, background, mask)))
    row_count = math.ceil(len(tiles) / _COLUMN_COUNT)
    grid = Image.new("RGB", (_COLUMN_COUNT * width, row_count * height), "white")
    for index, (label, tile) in enumerate(tiles):
        draw_caption(tile, label, font_path=font_path)
        row, column = divmod(index, _COLUMN_COUNT)
        grid.paste(tile, (column * width, row * height))
    return grid
