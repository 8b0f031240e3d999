"""Selection of the background on which a transparent image is flattened."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

WHITE = 255
_FALLBACK_LEVELS = (0, 128)
# A color is visible if it differs from the background by either threshold (range 0 to 255).
_MIN_LUMA_CONTRAST = 40
_MIN_CHANNEL_CONTRAST = 110
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_MIN_HIDDEN_OUTLINE = 0.25
_MIN_HIDDEN_AREA = 0.05
_MIN_TRANSPARENT_AREA = 0.1
_ALL_HIDDEN_AREA = 0.98


def select_background(rgba: Image.Image) -> int:
    """Return the background's gray level: white, unless that would hide white shapes.

    White pixels enclosed by other colors are visible on any background, so only the outline
    between visible and transparent pixels is tested.
    """
    pixels = np.asarray(rgba)
    alpha = pixels[..., 3]
    is_white = _is_near_level(pixels, WHITE)
    # Translucent white is usually text or a shape, whereas translucent black is a shadow.
    is_visible = (alpha > alpha.max() // 2) | (is_white & (alpha > alpha.max() // 5))
    if is_visible.all() or not is_visible.any():
        return WHITE
    is_hidden = is_visible & is_white
    hidden_fraction = is_hidden.sum() / is_visible.sum()
    is_outline = is_visible & _dilate_mask(~is_visible)
    # A white fringe around a dark shape is an anti-aliasing artifact, not a separate shape.
    is_fringe = _dilate_mask(is_visible & ~is_hidden)
    has_hidden_shapes = (
        1 - is_fringe[is_outline].mean() >= _MIN_HIDDEN_OUTLINE
        and hidden_fraction >= _MIN_HIDDEN_AREA
        and 1 - is_visible.mean() >= _MIN_TRANSPARENT_AREA  # excludes screenshots' rounded corners
    )
    if has_hidden_shapes or hidden_fraction >= _ALL_HIDDEN_AREA:
        return min(
            _FALLBACK_LEVELS, key=lambda level: _is_near_level(pixels[is_visible], level).sum()
        )
    return WHITE


def _is_near_level(pixels: NDArray[np.uint8], level: int) -> NDArray[np.bool_]:
    difference = pixels[..., :3].astype(np.float32) - level
    has_close_luma = np.abs(difference @ _LUMA_WEIGHTS) < _MIN_LUMA_CONTRAST
    is_close = np.abs(difference) < _MIN_CHANNEL_CONTRAST
    return np.asarray(has_close_luma & is_close[..., 0] & is_close[..., 1] & is_close[..., 2])


def _dilate_mask(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    padded_mask = np.pad(mask, 1)
    dilated_rows = padded_mask[:-2] | padded_mask[1:-1] | padded_mask[2:]
    return dilated_rows[:, :-2] | dilated_rows[:, 1:-1] | dilated_rows[:, 2:]
