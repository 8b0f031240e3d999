"""The output of every format's reader, and its conversion to an upright sRGB image."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from captiond_core.images import hdr
from captiond_core.images.background import WHITE, select_background
from captiond_core.images.color import convert_to_srgb

ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRIP_PIXELS = 2**21
_BACKGROUND_SAMPLE_PX = 384
_GRAY_MODES = {"1", "L", "LA"}


@dataclass(frozen=True)
class ReadOptions:
    side_px: int  # the minimum side length, for readers that can decode at a reduced scale
    limit_px: float

    def check_size(self, width: float, height: float, *, bytes_per_pixel: float = 0) -> None:
        """Enforce `limit_px`, scaling the pixel count if `bytes_per_pixel` exceeds 16."""
        if width * height * max(1, bytes_per_pixel / 16) > self.limit_px:
            raise Image.DecompressionBombError


@dataclass(frozen=True)
class Raster:
    """Decoded pixels. They are converted in strips, so that a large image is never copied."""

    size: tuple[int, int]
    read_rows: Callable[[int, int], Image.Image]  # takes (top, bottom); at most 8 bits per sample
    has_alpha: bool
    pixel_digest: str
    icc_profile: object = None
    cicp: hdr.Cicp | None = None
    orientation: int = 1  # the value of the EXIF Orientation tag
    original_size: tuple[int, int] | None = None  # if the image was decoded at another scale

    @property
    def upright_size(self) -> tuple[int, int]:
        width, height = self.original_size or self.size
        return (height, width) if 5 <= self.orientation <= 8 else (width, height)

    def render_srgb(self, side_px: int) -> Image.Image:
        """Return the upright, opaque sRGB image, reduced to about twice `side_px`."""
        image = self._reduce_and_flatten_image(side_px)
        cicp = self.cicp or hdr.read_icc_cicp(self.icc_profile)
        if cicp and cicp.is_hdr:
            image = hdr.apply_tone_mapping(image, cicp)
        else:
            image = convert_to_srgb(image, self.icc_profile)
        if self.orientation in ORIENTATION_TRANSPOSES:
            image = image.transpose(ORIENTATION_TRANSPOSES[self.orientation])
        return image

    def _reduce_and_flatten_image(self, side_px: int) -> Image.Image:
        background_level = select_background(self._subsample_rgba()) if self.has_alpha else WHITE

        def reduce_strip(strip: Image.Image, factors: tuple[int, int]) -> Image.Image:
            strip = _flatten_alpha(strip, background_level)
            return strip if factors == (1, 1) else strip.reduce(factors)

        return self._map_strips(reduce_strip, 2 * side_px)

    def _subsample_rgba(self) -> Image.Image:
        def subsample_strip(strip: Image.Image, factors: tuple[int, int]) -> Image.Image:
            size = max(1, strip.width // factors[0]), max(1, strip.height // factors[1])
            return strip.resize(size, Image.Resampling.NEAREST).convert("RGBA")

        return self._map_strips(subsample_strip, _BACKGROUND_SAMPLE_PX)

    def _map_strips(
        self, reduce_strip: Callable[[Image.Image, tuple[int, int]], Image.Image], min_side_px: int
    ) -> Image.Image:
        """Call `reduce_strip` with each strip and its (x, y) factors, and join the results."""
        width, height = self.size
        factors = max(1, width // min_side_px), max(1, height // min_side_px)
        row_count = max(1, _STRIP_PIXELS // (width * factors[1])) * factors[1]
        strips = [
            reduce_strip(self.read_rows(top, min(top + row_count, height)), factors)
            for top in range(0, height, row_count)
        ]
        if len(strips) == 1:
            return strips[0]
        image = Image.new(strips[0].mode, (strips[0].width, sum(strip.height for strip in strips)))
        for index, strip in enumerate(strips):
            image.paste(strip, (0, index * row_count // factors[1]))
        return image


def _flatten_alpha(image: Image.Image, background_level: int) -> Image.Image:
    """Return opaque L, RGB or CMYK, still in the image's own color space."""
    if image.mode == "CMYK":
        return image
    mode = "L" if image.mode in _GRAY_MODES else "RGB"
    if image.has_transparency_data:
        rgba_image = image.convert("RGBA")
        image = Image.new("RGB", image.size, (background_level,) * 3)
        image.paste(rgba_image, mask=rgba_image)
    return image if image.mode == mode else image.convert(mode)
