"""TIFF sample types and layouts beyond 8-bit RGB."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from captiond_core.errors import ErrorCode
from captiond_core.settings import Settings
from tests.support.decoding import assert_decodes_to, decode_pixels, get_decode_error, make_gradient
from tests.support.sample_images import encode_tiff

RGB = make_gradient()
GRAY = RGB[..., 1]
ALPHA = np.full(GRAY.shape, 255, np.uint8)
ALPHA[:, :16] = 0
ALPHA[:, 16:24] = 128
SCALES = {"u1": 1, "u2": 257, "f2": 1 / 255, "f4": 1 / 255, "f8": 1 / 255}


def scale_samples(samples, dtype):
    return (samples * float(SCALES[dtype])).astype(dtype)


def flatten_alpha_on_white(pixels):
    opacity = ALPHA[..., None] / 255
    return np.atleast_3d(pixels) * opacity + 255 * (1 - opacity)


@pytest.mark.parametrize("dtype", SCALES)
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_rgb_is_decoded_for_every_sample_type(dtype, planarconfig, compression):
    samples = scale_samples(RGB if planarconfig == "contig" else np.moveaxis(RGB, -1, 0), dtype)
    options = {"planarconfig": planarconfig, "compression": compression}
    assert_decodes_to(encode_tiff(samples, photometric="rgb", **options), RGB)


@pytest.mark.parametrize(
    ("dtype", "white_level"), [("f4", 255), (">f4", 4000), ("i2", 900), ("u4", 1e9)]
)
def test_samples_without_a_fixed_range_are_stretched(dtype, white_level):
    assert_decodes_to(encode_tiff((RGB / 255 * white_level).astype(dtype), photometric="rgb"), RGB)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("extrasample", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize("photometric", ["minisblack", "rgb", "separated"])
def test_alpha_is_flattened_for_every_color_model(photometric, extrasample, dtype):
    cmyk_samples = np.dstack([255 - RGB, np.zeros_like(GRAY)])
    channels = {"minisblack": GRAY[..., None], "rgb": RGB, "separated": cmyk_samples}[photometric]
    if extrasample == "assocalpha":
        channels = channels * (ALPHA[..., None] / 255)
    samples = scale_samples(np.dstack([channels, ALPHA]), dtype)
    file_bytes = encode_tiff(samples, photometric=photometric, extrasamples=[extrasample])
    assert_decodes_to(
        file_bytes, flatten_alpha_on_white(GRAY if photometric == "minisblack" else RGB)
    )


@pytest.mark.parametrize("photometric", ["cielab", "icclab"])
def test_16_bit_lab_is_converted_to_rgb(photometric):
    lab_samples = np.frombuffer(Image.fromarray(RGB).convert("LAB").tobytes(), np.uint8).reshape(
        RGB.shape
    )
    samples = lab_samples.astype(np.uint16) << 8
    if photometric == "icclab":
        samples[..., 1:] ^= 0x8000
    assert_decodes_to(encode_tiff(samples, photometric=photometric), RGB, max_mean_error=2)


@pytest.mark.parametrize(
    ("dtype", "no_data", "is_declared"),
    [
        ("f4", np.nan, False),
        ("f8", -np.inf, False),
        ("f4", -3.4028235e38, False),
        ("f4", -9999, False),
        ("i2", -32768, False),
        ("i2", 32767, False),
        ("i4", -123456, False),
        ("i2", -1, True),
        ("u2", 65535, True),
        ("u2", 65535, False),
    ],
)
def test_no_data_values_do_not_set_the_range(dtype, no_data, is_declared):
    samples = (GRAY * 10.0 + 2000).astype(dtype)
    samples[20:40] = no_data
    expected = GRAY.copy()
    expected[20:40] = 255 if no_data > 0 else 0
    tags = [(42113, "s", 0, str(no_data))] if is_declared else []
    assert_decodes_to(encode_tiff(samples, extratags=tags), expected)


def test_interleaved_16_bit_rgb_with_no_data_is_stretched():
    samples = RGB.astype("u2") * 40
    samples[20:40] = 65535
    expected = RGB.copy()
    expected[20:40] = 255
    tags = [(42113, "s", 0, "65535"), (274, "H", 1, 6)]
    assert_decodes_to(encode_tiff(np.rot90(samples), photometric="rgb", extratags=tags), expected)


@pytest.mark.parametrize("encode_samples", [encode_tiff, imagecodecs.png_encode])
@pytest.mark.parametrize("pixels", [GRAY, RGB], ids=["gray", "rgb"])
def test_16_bit_samples_are_stretched_only_if_nearly_black(pixels, encode_samples):
    assert_decodes_to(encode_samples(pixels.astype("u2") * 16), pixels)
    assert_decodes_to(encode_samples(pixels.astype("u2") * 64), pixels / 4)


@pytest.mark.parametrize("white_level", [1, 4000])
def test_highlights_do_not_set_the_range(white_level):
    samples = (RGB / 255 * white_level).astype("f4")
    samples[:6, :20] = np.linspace(1, 50, 20)[:, None] * white_level
    expected = RGB.copy()
    expected[:6, :20] = 255
    assert_decodes_to(encode_tiff(samples, photometric="rgb"), expected, max_mean_error=12)


@pytest.mark.parametrize("noise_level", [0, 5])
def test_sparse_highlights_on_a_dark_background_set_the_range(noise_level):
    samples = np.random.default_rng(0).normal(100, noise_level, GRAY.shape).astype("f4")
    samples[0, :40] = np.linspace(90, 4000, 40)
    assert decode_pixels(encode_tiff(samples))[1:].max() < 5


def test_16_bit_palette_is_applied():
    colormap = np.zeros((3, 2**16), "u2")
    colormap[:, : GRAY.size] = scale_samples(RGB, "u2").reshape(-1, 3).T
    indexes = np.arange(GRAY.size, dtype="u2").reshape(GRAY.shape)
    assert_decodes_to(encode_tiff(indexes, photometric="palette", colormap=colormap), RGB)


def test_orientation_and_miniswhite_are_applied():
    samples = scale_samples(255 - np.rot90(GRAY), "f4")
    file_bytes = encode_tiff(samples, photometric="miniswhite", extratags=[(274, "H", 1, 6)])
    assert_decodes_to(file_bytes, GRAY)


def test_bands_count_toward_the_pixel_limit():
    samples = np.zeros((64, 96, 40), "f4")
    file_bytes = encode_tiff(samples, photometric="minisblack", planarconfig="contig")
    assert (
        get_decode_error(file_bytes, Settings(max_megapixels=0.01)).code
        == ErrorCode.TOO_MANY_PIXELS
    )


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_truncated_file_is_undecodable(dtype, compression):
    file_bytes = encode_tiff(scale_samples(RGB, dtype), photometric="rgb", compression=compression)
    assert get_decode_error(file_bytes[: len(file_bytes) // 2]).code == ErrorCode.UNDECODABLE_IMAGE
