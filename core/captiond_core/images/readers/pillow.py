"""Formats that Pillow decodes at full size, and the conversion of a Pillow image to a `Raster`."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageSequence
from PIL.ExifTags import Base as Tag

from captiond_core.images.animation import select_frame
from captiond_core.images.digest import hash_image
from captiond_core.images.raster import Raster, ReadOptions
from captiond_core.images.samples import (
    NEARLY_BLACK_FRACTION,
    SampleFormat,
    estimate_unsigned_range,
)

DECODE_ERRORS = (OSError, SyntaxError, ValueError)
_FORMATS = ["PNG", "WEBP", "GIF", "AVIF", "BMP", "ICO", "JPEG2000"]
_MAX_16_BIT = 2**16 - 1
_SAMPLE_SIZE = (512, 512)


def read_raster(content: bytes, options: ReadOptions) -> Raster:
    image = open_image(content, _FORMATS, options)
    if not getattr(image, "is_animated", False):
        image.load()
        return to_raster(image, hash_image(image))
    frame_index, pixel_digest = select_frame(_iterate_frames(image, options))
    image = open_image(content, _FORMATS, options)  # the scan may have ended at a corrupt frame
    image.seek(frame_index)
    image.load()
    return to_raster(image, pixel_digest)


def _iterate_frames(image: Image.Image, options: ReadOptions) -> Iterator[tuple[int, Image.Image]]:
    for index, frame in enumerate(ImageSequence.Iterator(image)):
        options.check_size(*frame.size)  # a GIF's frame can enlarge its canvas
        frame.load()
        yield index, frame


def open_image(content: bytes, formats: list[str], options: ReadOptions) -> ImageFile.ImageFile:
    image = Image.open(io.BytesIO(content), formats=formats)
    options.check_size(*image.size)
    return image


def to_raster(image: Image.Image, pixel_digest: str) -> Raster:
    value_range: tuple[float, float] = (0, _MAX_16_BIT)
    if image.mode.startswith("I;16"):
        value_range = estimate_unsigned_range(_subsample_pixels(image), _MAX_16_BIT)

    def read_rows(top: int, bottom: int) -> Image.Image:
        if bottom - top == image.height:
            return convert_samples_to_8_bits(image, value_range)
        return convert_samples_to_8_bits(image.crop((0, top, image.width, bottom)), value_range)

    return Raster(
        image.size,
        read_rows,
        image.has_transparency_data,
        pixel_digest,
        icc_profile=image.info.get("icc_profile"),
        orientation=get_orientation(image),
    )


def is_nearly_black(image: Image.Image) -> bool:
    """`image` is 8-bit RGB or RGBA. Saturated samples are ignored, as they may mean no data."""
    samples = _subsample_pixels(image)[..., :3]
    return bool(samples[samples < 255].max(initial=0) <= NEARLY_BLACK_FRACTION * 255)


def _subsample_pixels(image: Image.Image) -> NDArray[Any]:
    return np.asarray(image.resize(_SAMPLE_SIZE, Image.Resampling.NEAREST))


def convert_samples_to_8_bits(
    image: Image.Image, value_range: tuple[float, float] = (0, _MAX_16_BIT)
) -> Image.Image:
    """Scale 16-bit grayscale samples, which Pillow's `convert` would clip."""
    if not image.mode.startswith("I;16"):
        return image
    samples = np.asarray(image)
    gray_image = SampleFormat("L", value_range).to_image(samples[..., None])
    if "transparency" in image.info:
        gray_image.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return gray_image


def get_orientation(image: Image.Image) -> int:
    with suppress(Exception):  # invalid EXIF must not prevent decoding
        return int(image.getexif().get(Tag.Orientation, 1))
    return 1
