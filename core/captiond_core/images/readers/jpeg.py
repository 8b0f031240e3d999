"""JPEG, decoded at a reduced scale and rejected if its data covers too little of the image."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from captiond_core.images import jpeg_markers
from captiond_core.images.digest import hash_jpeg
from captiond_core.images.jpeg_markers import END_MARKER, Layout
from captiond_core.images.raster import Raster, ReadOptions
from captiond_core.images.readers import pillow

_MAX_MISSING_FRACTION = 0.1
_MAX_MISSING_FRACTION_OF_LAST_SCAN = 0.5
_FILL_LEVELS = range(127, 129)  # libjpeg fills blocks without data with 128; CMYK is inverted
_PROBE_SIDE_PX = 1024
# Arbitrary entropy-coded data, also after each restart marker that the decoder could expect.
_PROBE_DATA = b"".join(bytes(range(1, 255)) + bytes([0xFF, 0xD0 + index]) for index in range(8))


class _TruncatedError(Exception):
    pass


def read_raster(content: bytes, options: ReadOptions) -> Raster:
    content = content.rstrip(b"\0")  # an interrupted download can leave zero padding
    try:
        return _decode_and_validate_jpeg(content, options, is_repaired=False)
    except pillow.DECODE_ERRORS:
        layout = jpeg_markers.parse_layout(content)
        if not layout.scans:
            raise
    # Retry with END_MARKER after the last scan: image viewers accept a file that lacks it.
    return _decode_and_validate_jpeg(
        content[: layout.end_offset] + END_MARKER, options, is_repaired=True
    )


def _decode_and_validate_jpeg(content: bytes, options: ReadOptions, *, is_repaired: bool) -> Raster:
    image, original_size = _decode_scaled_jpeg(content, options)
    # libjpeg reports no error when a scan ends early at a marker.
    if image.info.get("progressive"):
        _check_progressive_coverage(content, options, is_repaired=is_repaired)
    elif is_repaired or _has_fill_in_last_block(image):
        _check_sequential_coverage(content, options)
    return replace(pillow.to_raster(image, hash_jpeg(content)), original_size=original_size)


def _decode_scaled_jpeg(
    content: bytes, options: ReadOptions
) -> tuple[Image.Image, tuple[int, int]]:
    image = pillow.open_image(content, ["JPEG"], options)
    original_size = image.size
    # `draft` selects DCT scaling by 1/2, 1/4 or 1/8, which is much faster than a full decode.
    image.draft(None, (options.side_px, options.side_px))
    image.decodermaxblock = len(content)  # one decoder call is faster than one for each 64 kB
    image.load()
    return image, original_size


def _has_fill_in_last_block(image: Image.Image) -> bool:
    pixel = image.crop((image.width - 1, image.height - 1, *image.size)).tobytes()
    return all(level in _FILL_LEVELS for level in pixel[:3])


def _check_sequential_coverage(content: bytes, options: ReadOptions) -> None:
    layout = jpeg_markers.parse_layout(content)
    missing_fraction = _measure_missing_fraction(content, layout, options)
    if missing_fraction > _MAX_MISSING_FRACTION:
        raise _TruncatedError(f"its data covers {1 - missing_fraction:.0%} of the image")


def _check_progressive_coverage(content: bytes, options: ReadOptions, *, is_repaired: bool) -> None:
    """Every scan covers the whole image, so check which scans the file contains."""
    layout = jpeg_markers.parse_layout(content)
    if layout.has_all_luminance_bits:
        is_usable = not is_repaired or (
            _measure_missing_fraction(content, layout, options)
            <= _MAX_MISSING_FRACTION_OF_LAST_SCAN
        )
    else:
        # An encoder may omit refinement scans, but not part of a scan or the end marker.
        is_usable = (
            not is_repaired
            and any(scan.first_coefficient > 0 for scan in layout.scans)
            and _measure_missing_fraction(content, layout, options) == 0
        )
    if not is_usable:
        raise _TruncatedError(f"its data ends in progressive scan {len(layout.scans)}")


def _measure_missing_fraction(content: bytes, layout: Layout, options: ReadOptions) -> float:
    """Return the fraction of pixels without data: those that `_PROBE_DATA` changes."""

    def decode_with_suffix(suffix: bytes) -> NDArray[np.uint8]:
        probe_content = content[: layout.end_offset] + suffix + END_MARKER
        image, _ = _decode_scaled_jpeg(probe_content, replace(options, side_px=_PROBE_SIDE_PX))
        return np.atleast_3d(np.asarray(image))

    pixels = decode_with_suffix(b"")
    changed_rows = np.flatnonzero((pixels != decode_with_suffix(_PROBE_DATA)).any(axis=(1, 2)))
    if not len(changed_rows):
        return 0
    trailing_rows = pixels[changed_rows[0] :, :, :3]
    fraction = len(trailing_rows) / len(pixels)
    if layout.has_gray_fill:
        # Count only fill pixels: a row count overestimates `fraction` for small images.
        is_fill = (trailing_rows >= _FILL_LEVELS.start) & (trailing_rows < _FILL_LEVELS.stop)
        fraction *= float(is_fill.all(axis=2).mean())
    return fraction
