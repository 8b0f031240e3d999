"""Drawing a caption on a translucent band at the bottom of an image."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from PIL import ExifTags, Image, ImageDraw, ImageFont

from captiond_core.errors import CaptiondError, ErrorCode

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

SOFTWARE_TAG = ExifTags.Base.Software
_FONT_SIZE_RATIO = 1 / 22  # of the geometric mean of width and height
_MAX_BAND_HEIGHT_RATIO = 0.4
_MIN_FONT_SIZE_PX = 4
_LINE_SPACING = 1.25
_MAX_CHARS = 2000


@cache
def find_system_font() -> Path | None:
    """Return an installed font, as Pillow's default font has few non-ASCII glyphs."""
    for font_file_name in (
        "DejaVuSans.ttf",
        "NotoSans-Regular.ttf",
        "LiberationSans-Regular.ttf",
        "Arial.ttf",
    ):
        with suppress(OSError):
            return Path(str(ImageFont.truetype(font_file_name).path))
    return None


def load_font(path: Path | None, size_px: int) -> Font:
    try:
        return ImageFont.truetype(path, size_px) if path else ImageFont.load_default(size_px)
    except OSError as error:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST, f"{path} is not a font file.", field="--font"
        ) from error


def draw_caption(image: Image.Image, caption: str, *, font_path: Path | None = None) -> None:
    """Draw `caption` on `image`, reducing the font size until the band fits its height limit."""
    font_path = font_path or find_system_font()
    text = caption[:_MAX_CHARS]
    if missing_characters := _find_missing_characters(text, load_font(font_path, 20)):
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST,
            f"The font has no glyphs for {missing_characters[:20]}. See --font.",
        )
    width, height = image.size
    font_size = max(12, round((width * height) ** 0.5 * _FONT_SIZE_RATIO))
    while True:
        font_face = load_font(font_path, font_size)
        margin = font_size // 2
        line_height = round(font_size * _LINE_SPACING)
        lines = _wrap_text(text, font_face, width - 2 * margin)
        band_height = len(lines) * line_height + 2 * margin
        if band_height <= height * _MAX_BAND_HEIGHT_RATIO or font_size <= _MIN_FONT_SIZE_PX:
            break
        font_size = int(font_size * 0.9)
    top = max(0, height - band_height)
    draw = ImageDraw.Draw(image, "RGBA")
    draw.rectangle((0, top, width, height), fill=(0, 0, 0, 170))
    for index, line in enumerate(lines):
        center = (width / 2, top + margin + (index + 0.5) * line_height)
        draw.text(center, line, font=font_face, fill="white", anchor="mm")


def _find_missing_characters(text: str, font_face: Font) -> str:
    """Return the distinct characters of `text` that would be drawn as the .notdef glyph."""
    notdef_glyph = bytes(font_face.getmask("\uffff"))
    return "".join(
        character
        for character in dict.fromkeys(text)
        if not (character.isascii() or character.isspace())
        and bytes(font_face.getmask(character)) == notdef_glyph
    )


def _wrap_text(text: str, font_face: Font, max_width: int) -> list[str]:
    lines = [""]
    for word in text.split():
        extended_line = f"{lines[-1]} {word}".lstrip()
        if font_face.getlength(extended_line) <= max_width:
            lines[-1] = extended_line
            continue
        if lines[-1]:
            lines.append("")
        for character in word:  # a word is split only if it is wider than `max_width`
            if lines[-1] and font_face.getlength(lines[-1] + character) > max_width:
                lines.append("")
            lines[-1] += character
    return lines
