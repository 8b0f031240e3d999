"""The pixel digest, which identifies an image apart from its metadata.

Digests are stored in the database, so this definition must not change. A digest is the XXH3-128
hash, in hex, of:

- JPEG: every segment before the first scan except APPn and COM, then the bytes from the first
  scan up to the end marker. It is thus independent of the scale at which the file is decoded.
- Other raster formats: "WIDTHxHEIGHT", the palette and the transparent value if there are any,
  and the decoded samples row by row, before orientation and color conversion. For an
  animation this is repeated for each frame that `select_frame` scans.
- SVG: the file's bytes, as its pixels depend on the installed fonts.
"""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image

from captiond_core.images import jpeg_markers

_STRIP_PIXELS = 2**17


class PixelHasher:
    """The digest of a sequence of frames."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()

    def add_image(self, image: Image.Image) -> None:
        width, height = image.size
        self._hash.update(f"{width}x{height}".encode())
        if image.mode in {"P", "PA"}:
            self._hash.update(bytes(image.getpalette() or []))
        if "transparency" in image.info:
            self._hash.update(repr(image.info["transparency"]).encode())
        row_count = max(1, _STRIP_PIXELS // width)
        for top in range(0, height, row_count):
            self._hash.update(image.crop((0, top, width, min(top + row_count, height))).tobytes())

    def hexdigest(self) -> str:
        return self._hash.hexdigest()


def hash_image(image: Image.Image) -> str:
    hasher = PixelHasher()
    hasher.add_image(image)
    return hasher.hexdigest()


def hash_samples(samples: NDArray[Any]) -> str:
    """`samples` has the shape (height, width, ...), and may be a strided view."""
    height, width = samples.shape[:2]
    hasher = xxhash.xxh3_128(f"{width}x{height}".encode())
    if samples.ndim == 3 and samples.strides[2] == samples.itemsize:
        # numpy copies a rotated view faster by pixel than by sample.
        samples = samples.view(f"V{samples.shape[2] * samples.itemsize}")
    row_count = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, row_count):
        hasher.update(np.ascontiguousarray(samples[top : top + row_count]).data)
    return hasher.hexdigest()


def hash_jpeg(content: bytes) -> str:
    hasher = xxhash.xxh3_128()
    for segment in jpeg_markers.extract_image_segments(content):
        hasher.update(segment)
    return hasher.hexdigest()


def hash_bytes(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)
