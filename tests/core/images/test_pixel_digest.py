"""The digest that identifies an image apart from its metadata."""

import io
import subprocess

import numpy as np
import pytest
import xxhash
from PIL import Image
from PIL.ExifTags import Base as Tag

from captiond_core.images.decode import ResizeSpec, decode_image
from captiond_core.settings import Settings
from tests.support.sample_images import encode_image, encode_tiff, make_noise_image

SETTINGS = Settings()
SUFFIXES = {
    "JPEG": "jpg",
    "PNG": "png",
    "WEBP": "webp",
    "TIFF": "tif",
    "HEIF": "heic",
    "AVIF": "avif",
    "GIF": "gif",
}


def get_digest(file_bytes, side_px=16):
    return decode_image(
        file_bytes, resize_spec=ResizeSpec.from_square_side(side_px), settings=SETTINGS
    ).pixel_digest


def make_image():
    return Image.open(io.BytesIO(make_noise_image(0, (96, 64)))).copy()


def make_exif(orientation):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    return exif.tobytes()


@pytest.mark.heavy
def test_digest_is_unchanged_by_exiftool_edits(tmp_path):
    expected = {}
    for image_format, suffix in SUFFIXES.items():
        path = tmp_path / f"image.{suffix}"
        path.write_bytes(encode_image(make_image(), image_format, exif=make_exif(3)))
        expected[path] = get_digest(path.read_bytes())
    for arguments in (
        ["-Rating=5", "-Keywords=cat", "-Subject=cat", "-Description=A cat", "-Comment=A cat"],
        ["-Orientation#=6", "-XMP:Orientation#=6", "-QuickTime:Rotation#=1"],
        ["-all="],
    ):
        previous_contents = {path: path.read_bytes() for path in expected}
        subprocess.run(["exiftool", "-q", "-overwrite_original", *arguments, *expected], check=True)
        assert all(
            path.read_bytes() != file_bytes for path, file_bytes in previous_contents.items()
        )
        assert {path: get_digest(path.read_bytes()) for path in expected} == expected


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_digest_is_independent_of_orientation_and_scale(image_format):
    files = [
        encode_image(make_image(), image_format, exif=make_exif(orientation))
        for orientation in range(1, 9)
    ]
    assert (
        len({get_digest(file_bytes, side_px) for file_bytes in files for side_px in (8, 512)}) == 1
    )


@pytest.mark.parametrize("image_format", SUFFIXES)
def test_digest_differs_when_one_pixel_differs(image_format):
    image = Image.new("RGB", (96, 64), "gray")
    original_bytes = encode_image(image, image_format)
    image.putpixel((95, 63), (255, 255, 255))
    assert get_digest(encode_image(image, image_format)) != get_digest(original_bytes)


def test_digest_matches_its_documented_definition():
    image = make_image()
    assert get_digest(encode_image(image)) == xxhash.xxh3_128_hexdigest(b"96x64" + image.tobytes())
    jpeg = encode_image(image, "JPEG")
    assert get_digest(jpeg) == xxhash.xxh3_128_hexdigest(jpeg[jpeg.index(b"\xff\xdb") : -2])


def test_digest_of_16_bit_rgb_tiff_is_independent_of_stretching():
    samples = np.asarray(make_image(), np.uint16) * 16
    expected = xxhash.xxh3_128_hexdigest(b"96x64" + (samples >> 8).astype(np.uint8).tobytes())
    assert get_digest(encode_tiff(samples, photometric="rgb")) == expected


def test_digest_covers_palette_and_transparency():
    image = Image.new("P", (8, 8))
    digests = set()
    for color in ([255, 0, 0], [0, 0, 255]):
        image.putpalette(color)
        digests |= {
            get_digest(encode_image(image)),
            get_digest(encode_image(image, transparency=0)),
        }
    assert len(digests) == 4


def test_jpeg_digest_ignores_trailer_and_missing_end_marker():
    file_bytes = encode_image(make_image(), "JPEG")
    assert (
        get_digest(file_bytes)
        == get_digest(file_bytes + make_noise_image(1, image_format="JPEG"))
        == get_digest(file_bytes[:-2])
    )
