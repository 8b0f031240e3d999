"""Detection of images that Pillow cannot open, because `datasets` raises on the first such row."""

from typing import IO

from captiond_core.errors import CaptiondError
from captiond_core.filesystem.allowlist import S3_SCHEME
from captiond_core.filesystem.base import FileSystem
from captiond_core.paths import IMAGE_SUFFIXES, get_suffix

_UNSUPPORTED_SUFFIXES = frozenset({".jxl", ".psb", ".svg", ".svgz"})
# Pillow opens only some of these formats' sample types and compression methods.
_PARTLY_SUPPORTED_SUFFIXES = frozenset({".psd", ".tif", ".tiff"})


def is_supported_by_pillow(filesystem: FileSystem, location: str) -> bool:
    """Return whether Pillow can open `location`, assuming that pillow-heif is registered."""
    image_suffix = get_suffix(location)
    if image_suffix in _UNSUPPORTED_SUFFIXES:
        return False
    is_suffix_conclusive = (
        image_suffix in IMAGE_SUFFIXES and image_suffix not in _PARTLY_SUPPORTED_SUFFIXES
    )
    if is_suffix_conclusive or location.startswith(S3_SCHEME):  # avoids a GET of the header
        return True
    try:
        with filesystem.open(location) as file:
            return _has_supported_header(file)
    except CaptiondError:  # an I/O error does not indicate an unsupported format
        return True


def _has_supported_header(file: IO[bytes]) -> bool:
    import pillow_heif  # both are slow to import, and rarely needed
    from PIL import Image

    try:
        Image.open(file)
    except Image.DecompressionBombError:  # the user can raise `MAX_IMAGE_PIXELS`
        return True
    except Exception:  # plugins raise many exception types; an I/O error recurs below
        file.seek(0)
        return bool(pillow_heif.is_supported(file))
    return True
