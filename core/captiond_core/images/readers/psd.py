"""Photoshop documents (PSD and PSB), from the composite image that they store."""

import io
import logging
import struct
import warnings
from dataclasses import replace

import numpy as np
from psd_tools import PSDDecompressionWarning, PSDImage
from psd_tools.constants import Compression

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.images.digest import hash_image
from captiond_core.images.raster import Raster, ReadOptions
from captiond_core.images.readers import pillow

# By default psd-tools replaces data that it cannot decompress with black.
warnings.filterwarnings("error", category=PSDDecompressionWarning)
logging.getLogger("psd_tools").setLevel(logging.CRITICAL)  # it logs each unknown resource

_SIZE_FIELDS = struct.Struct(">12xHIIH")


def read_raster(content: bytes, options: ReadOptions) -> Raster:
    channel_count, height, width, bit_depth = _SIZE_FIELDS.unpack_from(content)
    options.check_size(width, height, bytes_per_pixel=channel_count * bit_depth / 8)
    document = PSDImage.open(io.BytesIO(content))
    _check_rle_length(document)
    image = document.topil()
    if image is None:
        raise CaptiondError(
            ErrorCode.UNSUPPORTED_FORMAT,
            "The file is a Photoshop document without a composite image. "
            'Save it with "Maximize Compatibility".',
        )
    # psd-tools has already applied the ICC profile.
    return replace(pillow.to_raster(image, hash_image(image)), icc_profile=None)


def _check_rle_length(document: PSDImage) -> None:
    """psd-tools pads missing rows with black. RLE data starts with the length of every row."""
    composite_image = document.low_level.image_data
    if composite_image.compression != Compression.RLE:
        return
    dtype = ">u2" if document.version == 1 else ">u4"
    row_lengths = np.frombuffer(composite_image.data, dtype, document.channels * document.height)
    missing_byte_count = row_lengths.nbytes + int(row_lengths.sum()) - len(composite_image.data)
    if missing_byte_count > 0:
        raise ValueError(f"its composite image lacks {missing_byte_count:,} bytes")
