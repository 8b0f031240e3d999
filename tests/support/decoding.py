"""Helpers that decode a file and compare the result with its source image."""

import numpy as np
import pytest
from PIL import Image

from captiond_core.errors import CaptiondError
from captiond_core.images.decode import decode_full_size
from captiond_core.settings import Settings

SETTINGS = Settings()


def decode_pixels(content):
    return np.asarray(decode_full_size(content, settings=SETTINGS))


def get_decode_error(content, settings=SETTINGS):
    with pytest.raises(CaptiondError) as exc_info:
        decode_full_size(content, settings=settings)
    return exc_info.value


def make_gradient(width=96, height=64):
    """Return an RGB array that spans 0 to 255 and differs under every rotation."""
    corner_colors = np.array(
        [[(0, 0, 0), (220, 70, 60)], [(60, 90, 200), (255, 255, 255)]], np.uint8
    )
    return np.array(
        Image.fromarray(corner_colors).resize((width, height), Image.Resampling.BILINEAR)
    )


def assert_decodes_to(content, expected, *, max_mean_error=1):
    actual = decode_pixels(content).astype(int)
    expected = np.atleast_3d(expected)
    assert actual.shape[:2] == expected.shape[:2]
    assert np.abs(actual - expected).mean() <= max_mean_error
