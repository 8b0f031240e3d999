"""PNG and APNG, with the chunks that Pillow ignores or rejects."""

import zlib
from collections.abc import Iterator
from dataclasses import replace

from PIL import PngImagePlugin

from captiond_core.images.hdr import Cicp
from captiond_core.images.raster import Raster, ReadOptions
from captiond_core.images.readers import pillow
from captiond_core.images.samples import SampleFormat, estimate_unsigned_range

# Pillow's 1 MB limit would reject the profiles and XMP that editors write.
PngImagePlugin.MAX_TEXT_CHUNK = 16 * 2**20

_SIGNATURE_BYTES = 8
_16_BIT_COLOR_TYPES = {b"\x10\x02", b"\x10\x06"}  # IHDR's bit depth and color type: RGB, RGBA
_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}


def read_raster(content: bytes, options: ReadOptions) -> Raster:
    try:
        raster = pillow.read_raster(content, options)
    except pillow.DECODE_ERRORS:
        if (repaired_content := _remove_corrupt_metadata(content)) == content:
            raise
        content = repaired_content
        raster = pillow.read_raster(content, options)
    cicp = _read_cicp(content)
    if cicp is None and _needs_contrast_stretch(content, raster):
        return _stretch_contrast(content, raster)
    return replace(raster, cicp=cicp)


def _needs_contrast_stretch(content: bytes, raster: Raster) -> bool:
    if content[24:26] not in _16_BIT_COLOR_TYPES:
        return False
    if not pillow.is_nearly_black(raster.read_rows(0, raster.size[1])):
        return False
    return all(chunk[4:8] != b"acTL" for chunk in _iterate_chunks(content))  # not an APNG


def _stretch_contrast(content: bytes, raster: Raster) -> Raster:
    """Decode with libpng, as Pillow keeps only the high byte of 16-bit RGB samples."""
    import imagecodecs

    try:
        samples = imagecodecs.png_decode(content)
    except imagecodecs.PngError:  # libpng rejects some files that Pillow reads
        return raster
    max_value = 2**16 - 1
    sample_format = SampleFormat(
        "RGB",
        estimate_unsigned_range(samples[..., :3], max_value),
        alpha_index=3 if samples.shape[2] == 4 else None,
        max_alpha=max_value,
    )
    return replace(
        raster, read_rows=lambda top, bottom: sample_format.to_image(samples[top:bottom])
    )


def _iterate_chunks(content: bytes) -> Iterator[bytes]:
    """Yield each chunk, with its length, type, data and checksum."""
    start_offset = _SIGNATURE_BYTES
    while start_offset < len(content):
        end_offset = start_offset + 12 + int.from_bytes(content[start_offset : start_offset + 4])
        yield content[start_offset:end_offset]
        start_offset = end_offset


def _read_cicp(content: bytes) -> Cicp | None:
    for chunk in _iterate_chunks(content):
        if chunk[4:8] == b"IDAT":
            break
        if chunk[4:8] == b"cICP":
            return Cicp(chunk[8], chunk[9])
    return None


def _remove_corrupt_metadata(content: bytes) -> bytes:
    chunks = [
        chunk
        for chunk in _iterate_chunks(content)
        if chunk[4:8] in _PIXEL_CHUNKS or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
    ]
    return content[:_SIGNATURE_BYTES] + b"".join(chunks)
