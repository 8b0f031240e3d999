"""Detection of a file's format from its first bytes, without an image library."""

import re
import zlib
from typing import NamedTuple

from captiond_core.errors import CaptiondError, ErrorCode

HEADER_BYTES = 8192  # an SVG's root element can follow a long comment or DOCTYPE
CAMERA_RAW = "a camera RAW file"
_SUPPORTED_FORMATS = (
    "JPEG, PNG, WebP, GIF, HEIC, AVIF, TIFF, BMP, JPEG XL, JPEG 2000, ICO, PSD and SVG"
)

_TEXT_START = rb"(\xef\xbb\xbf)?\s*"
_XML_PROLOG = rb"(?>\s+|<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^\[>]*(\[.*?\]\s*)?>)*+"
_SVG_START = rb"(\xef\xbb\xbf)?" + _XML_PROLOG + rb"<(\w+:)?svg[\s>/]"
_UTF16_BOMS = (b"\xff\xfe", b"\xfe\xff")


class _UnsupportedType(NamedTuple):
    description: str  # completes "The file is ..."


_GZIP = _UnsupportedType("a gzip archive")
_UNKNOWN_TYPE = _UnsupportedType("of an unknown type")

# The first match applies. A string is the name of a supported image format.
_SIGNATURES: list[tuple[bytes, str | _UnsupportedType]] = [
    (rb"\xff\xd8\xff", "JPEG"),
    (rb"\x89PNG\r\n\x1a\n", "PNG"),
    (rb"GIF8[79]a", "GIF"),
    (rb"RIFF....WEBP", "WEBP"),
    (rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", "BMP"),
    (
        rb"II\*\0....CR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD|....ftypcrx |FOVb|II....HEAPCCDR",
        _UnsupportedType(CAMERA_RAW),
    ),
    (rb"II[*+]\0|MM\0[*+]", "TIFF"),
    (rb"....ftyp(avi[fs]|m[is]f1(....){1,8}avi[fs])", "AVIF"),
    (rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", "HEIF"),
    (
        rb"....(ftyp|moov|mdat)|RIFF....AVI |\x1a\x45\xdf\xa3",
        _UnsupportedType("a video or audio file"),
    ),
    (rb"%PDF", _UnsupportedType("a PDF document")),
    (rb"%!PS|\xc5\xd0\xd3\xc6", _UnsupportedType("a PostScript file")),
    (rb"8BPS\0[\x01\x02]", "PSD"),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "JXL"),
    (rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", "JPEG2000"),
    (rb"\0\0\x01\0[^\0]\0...[\0\xff].\0.\0...\0", "ICO"),
    (rb".PNG", _UnsupportedType("a PNG with a corrupt signature")),
    (rb"PK\x03\x04", _UnsupportedType("a ZIP archive")),
    (rb"\x1f\x8b", _GZIP),
    (_SVG_START, "SVG"),
    (
        _TEXT_START + rb"(?i:(<[?!].*?)?<(!doctype html|html|head|body))",
        _UnsupportedType("an HTML page"),
    ),
    (_TEXT_START + rb"<\?xml", _UnsupportedType("an XML document")),
    (_TEXT_START + rb"[{\[]\s*[\"{]", _UnsupportedType("a JSON document")),
    (rb"[^\0-\x08\x0e-\x1f]+\Z", _UnsupportedType("text")),
]
_PATTERNS = [(re.compile(signature, re.DOTALL), file_type) for signature, file_type in _SIGNATURES]


def detect_format(header: bytes) -> str:
    """Return the name of the image format, or raise an error that describes the file's type."""
    if not header:
        raise CaptiondError(ErrorCode.EMPTY_FILE, "The file is empty.")
    header = header[:HEADER_BYTES]
    file_type = _match_signature(header)
    if file_type is _GZIP and _match_signature(_decompress_gzip(header)) == "SVG":
        return "SVGZ"
    if header.startswith(_UTF16_BOMS) and _match_signature(_transcode_utf16(header)) == "SVG":
        return "SVG"
    if isinstance(file_type, _UnsupportedType):
        raise build_unsupported_error(file_type.description)
    return file_type


def _match_signature(header: bytes) -> str | _UnsupportedType:
    matches = (file_type for pattern, file_type in _PATTERNS if pattern.match(header))
    return next(matches, _UNKNOWN_TYPE)


def _decompress_gzip(header: bytes) -> bytes:
    try:
        return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(header, HEADER_BYTES)
    except zlib.error:
        return b""


def _transcode_utf16(header: bytes) -> bytes:
    return header.decode("utf-16", errors="ignore").encode()


def build_unsupported_error(description: str) -> CaptiondError:
    return CaptiondError(
        ErrorCode.UNSUPPORTED_FORMAT,
        f"The file is {description}. captiond reads {_SUPPORTED_FORMATS}.",
    )


def check_file_size(size_bytes: int, *, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise CaptiondError(
            ErrorCode.FILE_TOO_LARGE,
            f"The file is larger than {limit_bytes:,} bytes (CAPTIOND_MAX_IMAGE_BYTES).",
        )
