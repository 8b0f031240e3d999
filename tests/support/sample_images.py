"""Test images: scikit-image's sample photos, and small generated files."""

import io
import random
import struct
import zlib

import pillow_heif
from PIL import Image

pillow_heif.register_heif_opener()


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def load_photo(name):
    from skimage import data

    return Image.fromarray(getattr(data, name)())


def make_noise_image(seed, size=(24, 24), image_format="PNG"):
    """Return an encoded image of random pixels that is unique to `seed`."""
    pixels = random.Random(ascii(seed)).randbytes(size[0] * size[1] * 3)
    return encode_image(Image.frombytes("RGB", size, pixels), image_format)


def make_png_with_declared_size(width, height):
    """Return a tiny PNG whose IHDR chunk declares `width` and `height`."""
    png = make_noise_image(0)
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def encode_tiff(samples, **options):
    import tifffile

    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


def encode_psd(planes, color_mode=3):
    """Encode a document with no layers from an array of the shape (channels, height, width)."""
    header = struct.pack(">4sH6xHIIHH", b"8BPS", 1, *planes.shape, 8 * planes.itemsize, color_mode)
    empty_sections = bytes(12)
    compression = bytes(2)
    big_endian_planes = planes.astype(planes.dtype.newbyteorder(">"))
    return header + empty_sections + compression + big_endian_planes.tobytes()


def encode_svg(content, attributes='width="96" height="64"', prolog=""):
    namespaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
    return f"{prolog}<svg {namespaces} {attributes}>{content}</svg>".encode()
