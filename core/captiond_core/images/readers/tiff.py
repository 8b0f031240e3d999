"""TIFF. Pillow reads the common layouts in less memory; tifffile reads all the others."""

import io
from contextlib import suppress
from dataclasses import replace

from PIL import Image
from PIL.ExifTags import Base as Tag

from captiond_core.images import formats
from captiond_core.images.digest import hash_image
from captiond_core.images.raster import ORIENTATION_TRANSPOSES, Raster, ReadOptions
from captiond_core.images.readers import pillow

_RAW_PHOTOMETRICS = {32803, 34892}  # a color filter array, and linear raw
_UNSIGNED_INTEGER = 1
_RGB = 2
_INTERLEAVED = 1
_GDAL_NODATA = 42113


def read_raster(content: bytes, options: ReadOptions) -> Raster:
    if _is_camera_raw(content):
        raise formats.build_unsupported_error(formats.CAMERA_RAW)
    with suppress(*pillow.DECODE_ERRORS):
        image = pillow.open_image(content, ["TIFF"], options)
        if _is_common_layout(image):
            raster = _to_raster(image)
            if not _needs_contrast_stretch(image):
                return raster
            # For 16-bit RGB, `pixel_digest` is defined on the 8-bit samples that Pillow returns.
            return replace(_read_samples(content, options), pixel_digest=raster.pixel_digest)
    return _read_samples(content, options)


def _read_samples(content: bytes, options: ReadOptions) -> Raster:
    from captiond_core.images.readers import tiff_samples

    return tiff_samples.read_raster(content, options)


def _is_common_layout(image: Image.Image) -> bool:
    """Accept only unsigned 8-bit or interleaved RGB: Pillow clips or misreads other layouts."""
    tags = image.tag_v2  # type: ignore[attr-defined]
    if set(tags.get(Tag.SampleFormat, ())) - {_UNSIGNED_INTEGER}:
        return False
    if max(tags.get(Tag.BitsPerSample, (1,))) <= 8:
        return True
    is_interleaved = tags.get(Tag.PlanarConfiguration, _INTERLEAVED) == _INTERLEAVED
    return bool(is_interleaved and tags.get(Tag.PhotometricInterpretation) == _RGB)


def _needs_contrast_stretch(image: Image.Image) -> bool:
    tags = image.tag_v2  # type: ignore[attr-defined]
    if max(tags.get(Tag.BitsPerSample, (1,))) <= 8:
        return False
    return _GDAL_NODATA in tags or pillow.is_nearly_black(image)


def _to_raster(image: Image.Image) -> Raster:
    orientation = pillow.get_orientation(image)
    image.load()  # applies the orientation and removes its tag
    stored_image = image
    if orientation in ORIENTATION_TRANSPOSES:
        inverse_orientation = {6: 8, 8: 6}.get(orientation, orientation)
        stored_image = image.transpose(ORIENTATION_TRANSPOSES[inverse_orientation])
    return pillow.to_raster(image, hash_image(stored_image))


def _is_camera_raw(content: bytes) -> bool:
    """DNG, NEF, ARW and others are TIFFs whose first image is only a small preview."""
    with suppress(Exception):  # the decoder reports an invalid file
        tags = Image.Exif()
        tags.load_from_fp(io.BytesIO(content))
        is_preview = bool(tags.get(Tag.NewSubfileType, 0) & 1) and Tag.SubIFDs in tags
        is_sensor_data = tags.get(Tag.PhotometricInterpretation) in _RAW_PHOTOMETRICS
        return Tag.DNGVersion in tags or is_preview or is_sensor_data
    return False
