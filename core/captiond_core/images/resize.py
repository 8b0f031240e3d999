"""Lanczos resizing of RGB images. Pillow's resize is several times slower than JPEG decoding."""

from importlib.util import find_spec

from PIL import Image


def _resize_with_pillow(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)


def _resize_with_simd(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    # Copy the pixels as bytes, because `Resizer.resize_pil` accesses Pillow's private structures.
    from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    source = ImageData(*image.size, PixelType.U8x4, image.tobytes("raw", "RGBX"))
    target = ImageData(*size, PixelType.U8x4)
    options = ResizeOptions(ResizeAlg.convolution(FilterType.lanczos3), use_alpha=False)
    Resizer().resize(source, target, options)
    return Image.frombytes("RGB", size, target.get_buffer(), "raw", "RGBX")


# cykooz_resizer has no wheel for Arm Linux.
resize_image = _resize_with_simd if find_spec("cykooz_resizer") else _resize_with_pillow
