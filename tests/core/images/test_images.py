"""Decoding of the common image formats to a model's input."""

import io
import random
import struct
from contextlib import suppress

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import Base as Tag
from PIL.PngImagePlugin import PngInfo

from captiond_core.errors import CaptiondError
from captiond_core.images.decode import ResizeSpec, decode_full_size, decode_image
from captiond_core.images.resize import resize_image
from captiond_core.settings import Settings
from tests.support.sample_images import encode_image, make_noise_image, make_png_with_declared_size

SIDE_PX = 64
SETTINGS = Settings()
QUADRANT_COLORS = [(200, 60, 50), (70, 180, 80), (60, 70, 190), (230, 220, 90)]
IMAGE_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"]


def make_quadrant_image(size=(96, 64)):
    image = Image.fromarray(np.array(QUADRANT_COLORS, np.uint8).reshape(2, 2, 3))
    return image.resize(size, Image.Resampling.NEAREST)


def decode_square_image(file_bytes, side_px=SIDE_PX):
    return decode_image(
        file_bytes, resize_spec=ResizeSpec.from_square_side(side_px), settings=SETTINGS
    )


def assert_quadrant_colors(file_bytes, expected=QUADRANT_COLORS, *, tolerance=10):
    centers = slice(SIDE_PX // 4, None, SIDE_PX // 2)
    actual = decode_square_image(file_bytes).pixels[centers, centers].reshape(4, 3).astype(int)
    np.testing.assert_allclose(actual, np.broadcast_to(expected, (4, 3)), atol=tolerance)


def get_error_text(file_bytes, settings=SETTINGS):
    with pytest.raises(CaptiondError) as exc_info:
        decode_image(
            file_bytes, resize_spec=ResizeSpec.from_square_side(SIDE_PX), settings=settings
        )
    return f"{exc_info.value.code}: {exc_info.value.message}"


def encode_exif(orientation):
    tags = Image.Exif()
    tags[Tag.Orientation] = orientation
    return tags.tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_exif_orientation_is_applied(image_format, orientation):
    stored_image = make_quadrant_image()
    # Store the pixels with the inverse of `orientation` applied.
    stored_image.info["exif"] = encode_exif({6: 8, 8: 6}.get(orientation, orientation))
    stored_image = ImageOps.exif_transpose(stored_image)
    stored_image.info.clear()
    file_bytes = encode_image(stored_image, image_format, exif=encode_exif(orientation))
    assert_quadrant_colors(file_bytes)
    assert (decode_square_image(file_bytes).width, decode_square_image(file_bytes).height) == (
        96,
        64,
    )


@pytest.mark.parametrize("image_format", ["GIF", "WEBP", "PNG", "TIFF", "MPO", "AVIF", "HEIF"])
def test_multi_frame_file_decodes_to_first_frame(image_format):
    assert_quadrant_colors(
        encode_image(
            make_quadrant_image(),
            image_format,
            save_all=True,
            append_images=[Image.new("RGB", (96, 64))],
        )
    )


def test_heic_decodes_to_primary_image():
    secondary_image = Image.new("RGB", (96, 64))
    assert_quadrant_colors(
        encode_image(
            secondary_image,
            "HEIF",
            save_all=True,
            append_images=[make_quadrant_image()],
            primary_index=1,
        )
    )


@pytest.mark.parametrize(
    ("mode", "image_format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "TIFF"), ("RGBA", "WEBP")]
)
def test_color_of_transparent_pixels_is_ignored(mode, image_format):
    def encode_logo(background):
        image = background.convert(mode)
        image.putalpha(0)
        image.paste(Image.new("RGB", (300, 300)).convert(mode))
        return encode_image(image, image_format, lossless=True, exact=True)

    noise_image = Image.frombytes("RGB", (600, 600), random.Random(0).randbytes(600 * 600 * 3))
    black_logo = encode_logo(Image.new("RGB", (600, 600)))
    assert np.array_equal(
        decode_square_image(encode_logo(noise_image)).pixels, decode_square_image(black_logo).pixels
    )
    assert_quadrant_colors(black_logo, [[0], [255], [255], [255]], tolerance=0)


@pytest.mark.parametrize("image_format", ["PNG", "GIF"])
def test_transparent_palette_color_is_flattened_to_white(image_format):
    image = make_quadrant_image().quantize(4)
    assert_quadrant_colors(
        encode_image(image, image_format, transparency=image.getpixel((0, 0))),
        [(255,) * 3, *QUADRANT_COLORS[1:]],
    )


@pytest.mark.parametrize(
    ("dtype", "white_level", "image_format"),
    [
        ("<u2", 65535, "PNG"),
        ("<u2", 65535, "TIFF"),
        (">u2", 65535, "TIFF"),
        ("<f4", 1, "TIFF"),
        ("<i4", 9000, "TIFF"),
    ],
)
def test_high_bit_depth_gray_is_scaled_without_clipping(dtype, white_level, image_format):
    levels = np.kron([[0, 0.25], [0.5, 1]], np.ones((32, 32)))
    file_bytes = encode_image(Image.fromarray((levels * white_level).astype(dtype)), image_format)
    assert_quadrant_colors(file_bytes, [[0], [64], [128], [255]], tolerance=1)


@pytest.mark.parametrize("byte_order", "<>")
def test_16_bit_rgb_tiff_is_decoded_in_both_byte_orders(byte_order):
    tiff_buffer = io.BytesIO()
    tifffile.imwrite(
        tiff_buffer, np.asarray(make_quadrant_image(), np.uint16) * 257, byteorder=byte_order
    )
    assert_quadrant_colors(tiff_buffer.getvalue(), tolerance=1)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF"), ("YCbCr", "TIFF")],
)
def test_non_rgb_color_space_is_converted_to_rgb(mode, image_format):
    assert_quadrant_colors(encode_image(make_quadrant_image().convert(mode), image_format))


@pytest.mark.parametrize(
    ("mode", "value", "expected_level"), [("L", 90, 90), ("I;16", 90 * 257, 90), ("RGBA", 0, 255)]
)
def test_heic_decodes_gray_16_bit_and_alpha_modes(mode, value, expected_level):
    assert_quadrant_colors(
        encode_image(Image.new(mode, (67, 65), value), "HEIF"), expected_level, tolerance=3
    )


def test_bilevel_group4_tiff_is_decoded():
    assert_quadrant_colors(
        encode_image(Image.new("1", (9, 9), 1), "TIFF", compression="group4"), 255
    )


def test_icc_profile_is_applied_unless_truncated():
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = (
        srgb_profile.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    )
    swapped_profile = swapped_profile.replace(
        "sRGB".encode("utf-16-be"), "BGR!".encode("utf-16-be")
    )
    assert_quadrant_colors(
        encode_image(make_quadrant_image(), icc_profile=swapped_profile),
        [rgb[::-1] for rgb in QUADRANT_COLORS],
    )
    assert_quadrant_colors(encode_image(make_quadrant_image(), icc_profile=swapped_profile[:200]))


@pytest.mark.parametrize(
    "invalid_exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\xff\x7f", encode_exif(99)]
)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_invalid_exif_is_ignored(image_format, invalid_exif):
    assert_quadrant_colors(encode_image(make_quadrant_image(), image_format, exif=invalid_exif))


@pytest.mark.parametrize(
    ("size", "image_format"),
    [
        ((8660, 5774), "JPEG"),
        ((20_000, 300), "PNG"),
        ((301, 20_001), "PNG"),
        ((2301, 1101), "HEIF"),
    ],
)
def test_large_or_narrow_image_is_decoded_with_its_original_size(size, image_format):
    file_bytes = encode_image(make_quadrant_image(size), image_format)
    assert_quadrant_colors(file_bytes)
    decoded_image = decode_square_image(file_bytes)
    assert (decoded_image.width, decoded_image.height) == size
    assert max(Image.open(io.BytesIO(decoded_image.encode_thumbnail())).size) == 192


@given(
    st.integers(1, 300),
    st.integers(1, 300),
    st.sampled_from(["1", "L", "LA", "P", "RGB", "RGBA", "I;16"]),
)
def test_any_size_and_mode_decodes_to_model_input_shape(width, height, mode):
    decoded_image = decode_square_image(encode_image(Image.new(mode, (width, height))), side_px=16)
    assert (decoded_image.pixels.shape, decoded_image.width, decoded_image.height) == (
        (16, 16, 3),
        width,
        height,
    )


def test_pixel_limit_is_enforced_from_the_header():
    jpeg = make_noise_image(0, image_format="JPEG")
    offset = jpeg.index(b"\xff\xc0") + 5
    oversized_jpeg = jpeg[:offset] + struct.pack(">HH", 16_000, 16_000) + jpeg[offset + 4 :]
    assert "250 megapixels (CAPTIOND_MAX_JPEG_MEGAPIXELS)" in get_error_text(oversized_jpeg)
    assert "100 megapixels (CAPTIOND_MAX_MEGAPIXELS)" in get_error_text(
        make_png_with_declared_size(10_001, 10_000)
    )
    assert get_error_text(make_png_with_declared_size(2**30, 2**30)).startswith("too_many_pixels")
    for image_format in IMAGE_FORMATS[1:]:
        assert get_error_text(
            encode_image(make_quadrant_image(), image_format), Settings(max_megapixels=0.006)
        ).startswith("too_many_pixels")


@pytest.mark.parametrize(
    ("data", "expected_text"),
    [
        (b"", "empty"),
        (b"\n<!-- a -->\n<HTML><body><svg>", "HTML page"),
        (b'\xef\xbb\xbf<?xml version="1.0"?>\n<svg>', "SVG file is corrupt"),
        (b'<?xml version="1.0"?><Error>', "XML"),
        (b'{"error": 1}', "JSON"),
        (b"BMW is not a bitmap", "text"),
        (b"%PDF-1.4", "PDF"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "PostScript"),
        (b"\0\0\0\x18ftypmp42", "video"),
        (b"II*\0\x10\0\0\0CR\x02\0", "camera RAW"),
        (b"\0\0\0\x18ftypcrx ", "camera RAW"),
        (
            encode_image(make_quadrant_image(), "TIFF", tiffinfo={Tag.DNGVersion: b"\1\4\0\0"}),
            "camera RAW",
        ),
        (
            encode_image(
                make_quadrant_image(), "TIFF", tiffinfo={Tag.NewSubfileType: 1, Tag.SubIFDs: 8}
            ),
            "camera RAW",
        ),
        (b"\0\1\2\3", "unknown type"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_error_message_names_the_detected_file_type(data, expected_text):
    assert expected_text in get_error_text(data)


@pytest.mark.parametrize("image_format", ["AVIF", "HEIF"])
def test_unparsable_exif_in_heif_container_is_ignored(image_format):
    tags = Image.Exif()
    tags[Tag.Make] = "A camera"
    file_bytes = encode_image(make_quadrant_image(), image_format, exif=tags.tobytes())
    assert file_bytes.count(b"MM\0*") == 1
    assert_quadrant_colors(file_bytes.replace(b"MM\0*", b"junk"))


def test_png_text_chunk_with_invalid_checksum_is_ignored():
    png_info = PngInfo()
    png_info.add_text("Comment", "before")
    assert_quadrant_colors(
        encode_image(make_quadrant_image(), pnginfo=png_info).replace(b"before", b"edited")
    )


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_decodes_without_end_marker_but_fails_without_scan_data(progressive):
    jpeg_bytes = encode_image(
        Image.open(io.BytesIO(make_noise_image(0, (128, 128)))), "JPEG", progressive=progressive
    )
    for padding in (b"", bytes(9000)):
        assert np.array_equal(
            decode_square_image(jpeg_bytes[:-2] + padding).pixels,
            decode_square_image(jpeg_bytes).pixels,
        )
        for percent in range(5, 60, 3):
            assert get_error_text(
                jpeg_bytes[: len(jpeg_bytes) * percent // 100] + padding
            ).startswith("undecodable_image")


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_file_truncated_to_half_is_undecodable(image_format):
    file_bytes = make_noise_image(0, (128, 128), image_format)
    assert get_error_text(file_bytes[: len(file_bytes) // 2]).startswith("undecodable_image")


@given(
    st.sampled_from(
        [make_noise_image(0, image_format=image_format) for image_format in IMAGE_FORMATS]
    ),
    st.integers(0, 400),
    st.binary(max_size=4),
)
def test_corrupted_file_decodes_or_raises_captiond_error(file_bytes, offset, replacement):
    with suppress(CaptiondError):
        assert decode_square_image(
            file_bytes[:offset] + replacement + file_bytes[offset + 2 :]
        ).pixels.shape == (
            SIDE_PX,
            SIDE_PX,
            3,
        )


def test_decoded_image_has_no_metadata():
    file_bytes = encode_image(make_quadrant_image(), "JPEG", comment="Private")
    assert decode_full_size(file_bytes, settings=SETTINGS).info == {}


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 300), st.integers(1, 300))
def test_resize_image_matches_pillow_lanczos(width, height, target_width, target_height):
    # Reduce the contrast, as the two implementations clip overshoot in different passes.
    image = make_quadrant_image().resize((width, height)).point(lambda value: 64 + value // 2)
    expected = np.asarray(
        image.resize((target_width, target_height), Image.Resampling.LANCZOS), int
    )
    assert (
        np.abs(np.asarray(resize_image(image, (target_width, target_height))) - expected).max() <= 2
    )
