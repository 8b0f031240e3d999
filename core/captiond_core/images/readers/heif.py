"""HEIC and AVIF, which share the HEIF container."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import Image

from captiond_core.images.digest import hash_samples
from captiond_core.images.hdr import Cicp
from captiond_core.images.raster import Raster, ReadOptions
from captiond_core.images.readers import pillow


def read_heic(content: bytes, options: ReadOptions) -> Raster:
    return _retry_without_exif(_read_heic, content, options)


def read_avif(content: bytes, options: ReadOptions) -> Raster:
    raster = _retry_without_exif(pillow.read_raster, content, options)
    # Pillow does not report the color space. libheif does, although it has no AV1 decoder.
    with suppress(*pillow.DECODE_ERRORS, EOFError, RuntimeError):
        return replace(raster, cicp=_get_cicp(pillow_heif.open_heif(content)))
    return raster


def _retry_without_exif(
    read_raster: Callable[[bytes, ReadOptions], Raster], content: bytes, options: ReadOptions
) -> Raster:
    """Pillow and libheif reject invalid EXIF, which is optional: `irot` stores the rotation."""
    try:
        return read_raster(content, options)
    except pillow.DECODE_ERRORS:
        if b"Exif" not in content:
            raise
    return read_raster(content.replace(b"Exif", b"junk", 1), options)


def _read_heic(content: bytes, options: ReadOptions) -> Raster:
    """Read libheif's already rotated buffer directly, as its Pillow plugin would copy it."""
    heif = pillow_heif.open_heif(content)
    options.check_size(*heif.size)
    pixels = memoryview(heif.data)

    def read_rows(top: int, bottom: int) -> Image.Image:
        size = heif.size[0], bottom - top
        rows = pixels[top * heif.stride :]
        strip = Image.frombytes(heif.mode, size, rows, "raw", heif.mode, heif.stride)
        return pillow.convert_samples_to_8_bits(strip)

    return Raster(
        heif.size,
        read_rows,
        heif.has_alpha,
        hash_samples(_get_stored_samples(heif)),
        icc_profile=heif.info.get("icc_profile"),
        cicp=_get_cicp(heif),
    )


def _get_stored_samples(heif: pillow_heif.HeifFile) -> NDArray[Any]:
    """Return a view of the samples that reverses libheif's rotation and mirroring."""
    samples = np.asarray(heif)[:, : heif.size[0]]
    for box_type, value, *_ in reversed(heif[heif.primary_index]._c_image.transformations):
        if box_type == "irot":
            samples = np.rot90(samples, -value // 90)
        elif box_type == "imir":
            samples = np.flip(samples, value)
    return samples


def _get_cicp(heif: pillow_heif.HeifFile) -> Cicp | None:
    if profile := heif.info.get("nclx_profile"):
        return Cicp(profile["color_primaries"], profile["transfer_characteristics"])
    return None
