"""Images whose stored samples differ from their displayed colors: transparency, animation, HDR."""

import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from captiond_core.errors import ErrorCode
from captiond_core.images.decode import ResizeSpec, decode_image
from tests.support.decoding import (
    SETTINGS,
    assert_decodes_to,
    decode_pixels,
    get_decode_error,
    make_gradient,
)
from tests.support.sample_images import encode_image, encode_tiff

ANIMATED_FORMATS = ["GIF", "WEBP", "PNG", "AVIF"]
PQ, HLG = 16, 18
SRGB_TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]


def make_logo(*shapes):
    logo = Image.new("RGBA", (200, 100))
    for box, color in shapes:
        ImageDraw.Draw(logo).rectangle(box, fill=color)
    return logo


LEFT, RIGHT, LABEL = (10, 10, 89, 89), (110, 10, 189, 89), (25, 25, 74, 74)


@pytest.mark.parametrize(
    ("shapes", "expected_level"),
    [
        pytest.param([(LEFT, "white")], 0, id="white"),
        pytest.param([(LEFT, "#f0f0e8")], 0, id="off-white"),
        pytest.param([(LEFT, "#ffffff60")], 0, id="translucent white"),
        pytest.param([(LEFT, "#fffacd")], 0, id="cream"),
        pytest.param([(LEFT, "yellow")], 255, id="yellow"),
        pytest.param([(LEFT, "red"), (RIGHT, "#ffffff60")], 0, id="red beside translucent white"),
        pytest.param([(LEFT, "#00000050"), (LABEL, "white")], 0, id="white with a shadow"),
        pytest.param([(LEFT, "red"), (RIGHT, "white")], 0, id="red beside white"),
        pytest.param([(LEFT, "black"), (RIGHT, "white")], 128, id="black beside white"),
        pytest.param([(LEFT, "blue"), (LABEL, "white")], 255, id="white inside blue"),
        pytest.param([((24, 24, 75, 75), "white"), (LABEL, "navy")], 255, id="white fringe"),
        pytest.param([((1, 1, 199, 99), "white"), (LABEL, "black")], 255, id="a window"),
        pytest.param([(LEFT, "black")], 255, id="black"),
        pytest.param([], 255, id="empty"),
    ],
)
def test_background_level_contrasts_with_opaque_pixels(shapes, expected_level):
    assert decode_pixels(encode_image(make_logo(*shapes)))[0, 0].tolist() == [expected_level] * 3


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("PNG", "LA"), ("PNG", "P")]
    + [(name, "RGBA") for name in ("GIF", "WEBP", "TIFF", "AVIF", "HEIF", "JPEG2000")],
)
def test_white_logo_is_visible_in_every_format(image_format, mode):
    logo = make_logo((LEFT, "white"))
    assert_decodes_to(
        encode_image(logo.convert(mode), image_format), logo.getchannel("A"), max_mean_error=3
    )


def test_thin_white_lines_in_a_large_image_are_visible():
    logo = Image.new("LA", (3000, 1500))
    ImageDraw.Draw(logo).line((0, 0, 3000, 1400), fill=(255, 255), width=3)
    pixels = decode_image(
        encode_image(logo), resize_spec=ResizeSpec.from_square_side(512), settings=SETTINGS
    ).pixels
    assert pixels.min() == 0 < pixels.max()


def encode_animation(frames, image_format):
    return encode_image(
        frames[0], image_format, save_all=True, append_images=frames[1:], duration=50
    )


@pytest.mark.parametrize("start_color", ["black", "white"])
@pytest.mark.parametrize("image_format", ANIMATED_FORMATS)
def test_fade_in_and_fade_out_are_skipped(image_format, start_color):
    image = Image.fromarray(make_gradient())
    blank_frame = Image.new("RGB", image.size, start_color)
    frames = [Image.blend(blank_frame, image, weight) for weight in (0, 0.1, 0.3, 0.6, 1, 0.5, 0)]
    assert_decodes_to(encode_animation(frames, image_format), image, max_mean_error=6)


@pytest.mark.parametrize("image_format", ["WEBP", "PNG"])
def test_fade_in_from_transparency_is_skipped(image_format):
    frames = [make_logo((LEFT, (0, 0, 0, alpha))) for alpha in (1, 60, 255)]
    assert decode_pixels(encode_animation(frames, image_format))[50, 50].max() < 5


def test_truncated_animation_uses_the_frames_that_decode():
    image = Image.fromarray(make_gradient())
    file_bytes = encode_animation([Image.new("RGB", image.size), image, image.rotate(180)], "GIF")
    assert_decodes_to(file_bytes[:-200], image, max_mean_error=6)
    # The first quarter of the file contains only the blank frame.
    assert get_decode_error(file_bytes[: len(file_bytes) // 4]).code == ErrorCode.UNDECODABLE_IMAGE


def test_animations_that_differ_in_a_later_frame_have_different_digests():
    image = Image.fromarray(make_gradient())
    files = [encode_animation([image, image.rotate(angle)], "GIF") for angle in (90, 180)]
    digests = {
        decode_image(
            file_bytes, resize_spec=ResizeSpec.from_square_side(8), settings=SETTINGS
        ).pixel_digest
        for file_bytes in files
    }
    assert len(digests) == 2


def to_nits(srgb):
    """Return BT.2020 linear light, with sRGB white at the reference level of BT.2408."""
    signal = srgb / 255
    linear_rgb = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return 203 * linear_rgb @ np.transpose(SRGB_TO_BT2020)


def apply_transfer_function(nits, transfer):
    if transfer == PQ:
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    luminance = np.maximum(nits @ [0.2627, 0.678, 0.0593] / 1000, 1e-9)[..., None]
    scene_light = nits / 1000 * luminance ** (-0.2 / 1.2)
    logarithmic_signal = (
        0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073
    )
    return np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), logarithmic_signal)


def encode_hdr(nits, image_format, transfer, tmp_path):
    signal = apply_transfer_function(nits, transfer)
    if image_format == "AVIF":
        samples = np.round(signal * 1023).astype(np.uint16)
        return imagecodecs.avif_encode(
            samples, 90, speed=10, bitspersample=10, primaries=9, transfer=transfer, matrix=9
        )
    if image_format == "HEIF":
        samples = np.round(signal * 65535).astype("<u2")
        pillow_heif.from_bytes("RGB;16", samples.shape[1::-1], samples.tobytes()).save(
            tmp_path / "hdr.heic",
            quality=90,
            color_primaries=9,
            transfer_characteristics=transfer,
            matrix_coefficients=9,
        )
        return (tmp_path / "hdr.heic").read_bytes()
    samples = np.round(signal * 255).astype(np.uint8)
    code_points = bytes([9, transfer, 0, 1])
    if image_format == "PNG":
        chunks = PngInfo()
        chunks.add(b"cICP", code_points)
        return encode_image(Image.fromarray(samples), pnginfo=chunks)
    icc_profile = struct.pack(">128xI4sII4s4x", 1, b"cicp", 144, 12, b"cicp") + code_points
    return encode_tiff(samples, iccprofile=icc_profile)


@pytest.mark.parametrize("transfer", [PQ, HLG])
@pytest.mark.parametrize("image_format", ["AVIF", "HEIF", "PNG", "TIFF"])
def test_hdr_image_matches_its_sdr_source(image_format, transfer, tmp_path):
    sdr_pixels = make_gradient()
    file_bytes = encode_hdr(to_nits(sdr_pixels), image_format, transfer, tmp_path)
    assert_decodes_to(file_bytes, sdr_pixels, max_mean_error=4)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_highlights_are_compressed_and_not_clipped(transfer, tmp_path):
    nits = np.kron([[36, 203, 450, 900]], np.ones((32, 32)))[..., None].repeat(3, axis=2)
    levels = decode_pixels(encode_hdr(nits, "AVIF", transfer, tmp_path))[16, 16::32, 1].astype(int)
    assert 100 < levels[0] < 125  # middle gray is 118 in sRGB
    assert np.diff(levels).min() > 15
    assert levels[-1] > 240
