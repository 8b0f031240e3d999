"""Decoding of a file's bytes to the upright RGB image that is a model's input."""

import io
import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.images import formats
from captiond_core.images.raster import Raster, ReadOptions
from captiond_core.images.resize import resize_image
from captiond_core.settings import Settings

# Pillow warns about invalid metadata, and about image sizes that this module checks itself.
warnings.filterwarnings("ignore", module=r"PIL\.")

_Reader = Callable[[bytes, ReadOptions], Raster]

THUMBNAIL_SIDE_PX = 192
_NO_REDUCTION_PX = 2**30
# Readers are imported lazily, so that a worker loads only the codecs that it uses.
_READERS = {
    "AVIF": "heif:read_avif",
    "BMP": "pillow:read_raster",
    "GIF": "pillow:read_raster",
    "HEIF": "heif:read_heic",
    "ICO": "pillow:read_raster",
    "JPEG": "jpeg:read_raster",
    "JPEG2000": "pillow:read_raster",
    "JXL": "jxl:read_raster",
    "PNG": "png:read_raster",
    "PSD": "psd:read_raster",
    "SVG": "svg:read_raster",
    "SVGZ": "svg:read_raster",
    "TIFF": "tiff:read_raster",
    "WEBP": "pillow:read_raster",
}


@dataclass(frozen=True)
class ResizeSpec:
    """The size of the images that a model takes as input."""

    side_px: int  # the minimum side length to which a reader may reduce a large image
    compute_size: Callable[[int, int], tuple[int, int]]  # from the upright original size

    @classmethod
    def from_square_side(cls, side_px: int) -> "ResizeSpec":
        return cls(side_px, lambda *_: (side_px, side_px))

    @classmethod
    def from_max_side(cls, side_px: int, *, min_side_px: int = 1) -> "ResizeSpec":
        """Fit an image within `side_px`, keeping its aspect ratio and never enlarging it."""

        def compute_size(width: int, height: int) -> tuple[int, int]:
            scale = min(1, side_px / max(width, height))
            return max(min_side_px, round(width * scale)), max(min_side_px, round(height * scale))

        return cls(side_px, compute_size)


@dataclass(frozen=True, eq=False)
class DecodedImage:
    image: Image.Image  # resized to the model's `ResizeSpec`, without cropping
    width: int  # of the upright original
    height: int
    pixel_digest: str = ""  # see digest.py; set only by `decode_image`

    @property
    def pixels(self) -> NDArray[np.uint8]:
        return np.asarray(self.image)

    def encode_thumbnail(self) -> bytes:
        size = ResizeSpec.from_max_side(THUMBNAIL_SIDE_PX).compute_size(self.width, self.height)
        jpeg_buffer = io.BytesIO()
        resize_image(self.image, size).save(jpeg_buffer, "JPEG", quality=70)
        return jpeg_buffer.getvalue()


def decode_image(content: bytes, *, resize_spec: ResizeSpec, settings: Settings) -> DecodedImage:
    """Decode the primary image or a representative frame. Raise `CaptiondError` if invalid."""
    image, (width, height), pixel_digest = _decode_upright_image(
        content, resize_spec.side_px, settings
    )
    image = _remove_metadata(resize_image(image, resize_spec.compute_size(width, height)))
    return DecodedImage(image, width, height, pixel_digest)


def decode_full_size(content: bytes, *, settings: Settings) -> Image.Image:
    """Decode the same image as `decode_image`, without resizing it."""
    image, _, _ = _decode_upright_image(content, _NO_REDUCTION_PX, settings)
    return _remove_metadata(image.copy())


def _remove_metadata(image: Image.Image) -> Image.Image:
    image.info = {}  # otherwise a file's comment would be saved in its thumbnail
    return image


def _decode_upright_image(
    content: bytes, side_px: int, settings: Settings
) -> tuple[Image.Image, tuple[int, int], str]:
    """Return the reduced image, the upright size of the original and the pixel digest."""
    image_format = formats.detect_format(content)
    setting_name = "max_jpeg_megapixels" if image_format == "JPEG" else "max_megapixels"
    limit_px = getattr(settings, setting_name) * 1e6
    # Pillow raises at twice this limit, which bounds allocations before `check_size` runs.
    Image.MAX_IMAGE_PIXELS = round(max(settings.max_jpeg_megapixels, settings.max_megapixels) * 1e6)

    read_raster = _import_reader(image_format)
    try:
        raster = read_raster(content, ReadOptions(side_px, limit_px))
        return raster.render_srgb(side_px), raster.upright_size, raster.pixel_digest
    except Image.DecompressionBombError:
        raise CaptiondError(
            ErrorCode.TOO_MANY_PIXELS,
            f"The image has more than {limit_px / 1e6:g} megapixels "
            f"(CAPTIOND_{setting_name.upper()}).",
        ) from None
    except (CaptiondError, MemoryError):
        raise
    except Exception as error:  # decoders raise many exception types for corrupt data
        has_invalid_header = isinstance(error, UnidentifiedImageError)
        reason = "its header cannot be read" if has_invalid_header else str(error).strip(" .\n")
        raise CaptiondError(
            ErrorCode.UNDECODABLE_IMAGE,
            f"The {image_format} file is corrupt or truncated: {reason}.",
        ) from error


@cache
def _import_reader(image_format: str) -> _Reader:
    reader: _Reader = pkgutil.resolve_name(f"{__package__}.readers.{_READERS[image_format]}")
    return reader
