"""Conversion of an 8-bit image from its own color space to sRGB."""

import io
from contextlib import suppress
from functools import lru_cache

from PIL import Image, ImageCms


def convert_to_srgb(image: Image.Image, icc_profile: object) -> Image.Image:
    if isinstance(icc_profile, bytes) and (transform := _build_transform(icc_profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=4)  # the images of one source usually share a few ICC profiles
def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    # Ignore an `icc_profile` that is invalid or does not match `mode`, as image viewers do.
    with suppress(OSError, ValueError, ImageCms.PyCMSError):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if not (profile.profile.profile_description or "").startswith("sRGB"):
            return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
