"""The child process that renders one SVG file from stdin.

Arguments: the limits on CPU seconds and bytes of memory. Output: a line of JSON with `error`, or
with `declared_size` and `has_external_image` and followed by a PNG file.
"""

import gzip
import io
import json
import re
import resource
import sys

import resvg_py
from lxml import etree
from PIL import ImageFont

from captiond_core.images.overlay import find_system_font, load_font
from captiond_core.images.readers.svg_css import replace_css_functions

_RENDER_SIDE_PX = 1024
_MAX_INFLATED_BYTES = 2**26
_NAMESPACE = "http://www.w3.org/2000/svg"
_PIXELS_PER_UNIT = {"": 1, "px": 1, "pt": 4 / 3, "pc": 16, "in": 96, "cm": 37.8, "mm": 3.78}
_LENGTH = re.compile(r"\s*(\d*\.?\d+(?:[eE][+-]?\d{1,2})?)([a-z]*)\s*")
# resvg opens any other reference as a path, including a data URL that has no comma.
_INTERNAL_REFERENCE = re.compile(r"\s*(#[^/]*\Z|data:[^,#]*,)")


def main() -> None:
    cpu_limit_s, memory_limit_bytes = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _reduce_resource_limit(resource.RLIMIT_CPU, int(cpu_limit_s))
    if sys.platform == "linux":  # macOS does not enforce RLIMIT_AS
        _reduce_resource_limit(resource.RLIMIT_AS, int(memory_limit_bytes))
    png = b""
    try:
        root = _parse_svg(sys.stdin.buffer.read())
        replace_css_functions(root)
        png = _render_png(root)
        header: object = {
            "declared_size": _get_declared_size(root),
            "has_external_image": _has_external_image(root),
        }
    except Exception as error:
        header = {"error": str(error) or type(error).__name__}
    sys.stdout.buffer.write(json.dumps(header).encode() + b"\n" + png)


def _reduce_resource_limit(limit_type: int, value: int) -> None:
    current_value, _ = resource.getrlimit(limit_type)
    if current_value == resource.RLIM_INFINITY or value < current_value:
        resource.setrlimit(limit_type, (value, value))


def _parse_svg(content: bytes) -> etree._Element:
    """Return the root element, without any reference to a file or URL."""
    if content.startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_MAX_INFLATED_BYTES)
    if b"xmlns:xlink" not in content:  # SVG copied from HTML does not declare the xlink prefix
        content = content.replace(b"xlink:href=", b"href=")
    # Illustrator declares namespaces as internal entities. huge_tree allows large embedded images.
    parser = etree.XMLParser(resolve_entities="internal", no_network=True, huge_tree=True)
    root = etree.fromstring(content.lstrip(), parser)
    for element in root.iter(etree.Element):
        for name, value in element.items():
            if name.rpartition("}")[2] == "href" and not _INTERNAL_REFERENCE.match(value):
                del element.attrib[name]
    if root.tag == "svg":  # copied from an HTML page, where the namespace is implied
        root.set("xmlns", _NAMESPACE)
    return root


def _has_external_image(root: etree._Element) -> bool:
    """Detect an <image> without `href`, which `_parse_svg` removes if it is external."""
    return any(
        not any(name.endswith("href") for name in image.attrib) for image in root.iter("{*}image")
    )


def _get_declared_size(root: etree._Element) -> tuple[int, int] | None:
    """Return the size in CSS pixels, or None if `width` or `height` is missing or relative."""
    extents = []
    for name in ("width", "height"):
        match = _LENGTH.fullmatch(root.get(name, ""))
        if not match or match[2] not in _PIXELS_PER_UNIT:
            return None
        extents.append(max(1, round(float(match[1]) * _PIXELS_PER_UNIT[match[2]])))
    return extents[0], extents[1]


def _render_png(root: etree._Element) -> bytes:
    # resvg omits text whose font is missing, and its defaults are Windows fonts.
    font_path = find_system_font()
    font = load_font(font_path, 10)
    assert isinstance(font, ImageFont.FreeTypeFont)
    font_family = font.getname()[0]
    return resvg_py.svg_to_bytes(
        etree.tostring(root, encoding="unicode"),
        width=_RENDER_SIDE_PX,
        height=_RENDER_SIDE_PX,
        dpi=96,
        font_data=[font_path.read_bytes() if font_path else font.font_bytes],
        font_family=font_family,
        serif_family=font_family,
        sans_serif_family=font_family,
    )


if __name__ == "__main__":
    main()
