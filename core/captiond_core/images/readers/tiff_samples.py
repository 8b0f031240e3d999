"""TIFF through tifffile: any sample type, with or without alpha, interleaved or planar."""

import io
import logging
import math
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from captiond_core.images import formats
from captiond_core.images.digest import hash_samples
from captiond_core.images.raster import Raster, ReadOptions
from captiond_core.images.samples import SampleFormat, estimate_range, estimate_unsigned_range

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs each invalid tag

_MODES = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.PALETTE: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.CIELAB: "LAB",
    PHOTOMETRIC.ICCLAB: "LAB",
}
_JPEG_COMPRESSIONS = {6, 7}


def read_raster(content: bytes, options: ReadOptions) -> Raster:
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        if not file.pages:
            raise ValueError("its header cannot be read")
        page = file.pages.first
        mode = _get_mode(page)
        _check_size(page, options)
        # The axes are: separate channels, depth, height, width, interleaved channels.
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        pixel_digest = hash_samples(samples)
        if mode == "LAB":
            samples = _convert_lab_to_8_bits(samples, page)
        elif page.photometric == PHOTOMETRIC.PALETTE:
            samples = _apply_palette(samples, page)
        sample_format = _get_sample_format(samples, page, mode)
        orientation = page.tags.valueof("Orientation")
    return Raster(
        (page.imagewidth, page.imagelength),
        lambda top, bottom: sample_format.to_image(samples[top:bottom]),
        sample_format.alpha_index is not None,
        pixel_digest,
        orientation=orientation if isinstance(orientation, int) else 1,
    )


def _get_mode(page: tifffile.TiffPage) -> str:
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG_COMPRESSIONS:
        return "RGB"  # the JPEG codec converts YCbCr to RGB
    if page.photometric in {PHOTOMETRIC.PALETTE, PHOTOMETRIC.YCBCR} and page.bitspersample <= 8:
        raise ValueError("its image data cannot be read")  # Pillow reads valid files of this type
    if page.photometric not in _MODES:
        raise formats.build_unsupported_error(
            f"a TIFF with PhotometricInterpretation {int(page.photometric)}"
        )
    return _MODES[PHOTOMETRIC(page.photometric)]


def _check_size(page: tifffile.TiffPage, options: ReadOptions) -> None:
    bytes_per_pixel = page.samplesperpixel * math.ceil(page.bitspersample / 8)
    for width, height in (
        (page.imagewidth, page.imagelength * page.imagedepth),
        (page.tilewidth, page.tilelength * page.tiledepth),
    ):
        options.check_size(width, height, bytes_per_pixel=bytes_per_pixel)


def _convert_lab_to_8_bits(samples: NDArray[Any], page: tifffile.TiffPage) -> NDArray[np.uint8]:
    """Convert to 8 bits with signed a* and b*, as Pillow reads them."""
    lab_samples: NDArray[np.uint8] = (samples >> (page.bitspersample - 8)).astype(np.uint8)
    if page.photometric == PHOTOMETRIC.ICCLAB:
        lab_samples[..., 1:3] ^= 0x80
    return lab_samples


def _apply_palette(samples: NDArray[Any], page: tifffile.TiffPage) -> NDArray[np.uint8]:
    if page.colormap is None:
        raise ValueError("it has no ColorMap tag")
    palette = (page.colormap.T >> 8).astype(np.uint8)
    return np.asarray(palette[samples[..., 0]])


def _get_sample_format(samples: NDArray[Any], page: tifffile.TiffPage, mode: str) -> SampleFormat:
    channel_count = Image.getmodebands(mode)
    if page.photometric == PHOTOMETRIC.PALETTE:
        return SampleFormat(mode, (0, 255), icc_profile=page.iccprofile)
    no_data_value = page.nodata if "GDAL_NODATA" in page.tags else None
    bit_depth = min(page.bitspersample, 8 * samples.itemsize)  # Lab is already 8-bit
    max_value = 2.0**bit_depth - 1
    if samples.dtype.kind in "ub" and bit_depth <= 16 and no_data_value is None:
        black_level, white_level = 0.0, max_value
        if mode != "CMYK":  # in CMYK, low values are light, so they need no stretching
            black_level, white_level = estimate_unsigned_range(
                samples[..., :channel_count], max_value
            )
    else:
        black_level, white_level = estimate_range(samples[..., :channel_count], no_data_value)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        black_level, white_level = white_level, black_level
    alpha_indexes = [
        channel_count + index
        for index, extrasample_type in enumerate(page.extrasamples)
        if extrasample_type != EXTRASAMPLE.UNSPECIFIED
    ]
    alpha_index = alpha_indexes[0] if alpha_indexes else None
    if alpha_index is not None and samples.dtype.kind in "if":  # alpha has no fixed maximum
        max_value = max(1.0, float(np.nanmax(samples[..., alpha_index])))
    return SampleFormat(
        mode,
        (black_level, white_level),
        alpha_index=alpha_index,
        max_alpha=max_value,
        is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
        icc_profile=page.iccprofile,
    )
