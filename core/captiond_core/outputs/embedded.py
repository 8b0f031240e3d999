"""Descriptions in an image's embedded metadata, which a caption in an XMP sidecar would hide.

No pixels are decoded. This module imports Pillow, so import it lazily.
"""

import io
import re
import shutil
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import brotli  # type: ignore[import-untyped]
import pillow_heif
from lxml import etree
from PIL import AvifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.ExifTags import Base as Tag

from captiond_core.errors import CaptiondError
from captiond_core.images import formats
from captiond_core.outputs import xmp
from captiond_core.outputs.boilerplate import is_boilerplate

# A metadata block, with the function that extracts its descriptions.
_Block = tuple[Callable[[bytes], set[str]], bytes]

_MAX_BLOCK_BYTES = 64 * 2**20
_IPTC_CAPTION = (2, 120)
_JPEG_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_JPEG_EXTENDED_XMP = b"http://ns.adobe.com/xmp/extension/\0"
_XMP_PACKET = re.compile(rb"<rdf:RDF\b(?:(?!<rdf:RDF\b).)*?</rdf:RDF>", re.DOTALL)

PngImagePlugin.MAX_TEXT_CHUNK = 16 * 2**20  # XMP can exceed the default limit of 1 MiB


def read_descriptions(file: IO[bytes]) -> set[str]:
    """Return the EXIF, IPTC and XMP descriptions in an image, without boilerplate."""
    if not file.seekable():
        with SpooledTemporaryFile(2**24) as seekable_file:
            shutil.copyfileobj(file, seekable_file)
            return read_descriptions(seekable_file)
    texts: set[str] = set()
    for parser, content in _read_blocks(file):
        with suppress(Exception):  # an invalid block must not prevent parsing the others
            texts |= parser(content)
    return {text for text in texts if text and not is_boilerplate(text)}


def _read_blocks(file: IO[bytes]) -> Iterator[_Block]:
    file.seek(0)
    try:
        read_container = _READERS.get(
            formats.detect_format(file.read(formats.HEADER_BYTES)), _scan_for_xmp
        )
        file.seek(0)
        yield from read_container(file)
    except Exception:  # a corrupt container; an I/O error would recur in `_scan_for_xmp`
        file.seek(0)
        yield from _scan_for_xmp(file)


def _read_jpeg(file: IO[bytes]) -> Iterator[_Block]:
    image = JpegImagePlugin.JpegImageFile(file)
    yield _parse_exif, image.info.get("exif", b"")
    yield _parse_iptc, image.info.get("photoshop", {}).get(0x0404, b"")
    extended_parts = []
    for _, segment in image.applist:
        if segment.startswith(_JPEG_XMP):
            yield xmp.read_captions, segment.removeprefix(_JPEG_XMP)
        elif segment.startswith(_JPEG_EXTENDED_XMP):
            extended_parts.append(segment.removeprefix(_JPEG_EXTENDED_XMP))
    # Each part has a 40-byte header (GUID, total length, offset), so the parts sort by offset.
    yield xmp.read_captions, b"".join(part[40:] for part in sorted(extended_parts))


def _read_png(file: IO[bytes]) -> Iterator[_Block]:
    """Read chunk by chunk: `Image.open` reaches trailing chunks only by decoding the pixels."""
    file.seek(8)
    stream = PngImagePlugin.PngStream(file)
    chunk_type = b""
    while chunk_type != b"IEND":
        chunk_type, offset, length = stream.read()
        if chunk_type in {b"tEXt", b"zTXt", b"iTXt", b"eXIf"}:
            stream.call(chunk_type, offset, length)
            yield _parse_exif, stream.im_info.pop("exif", b"")
            for keyword, text in stream.im_text.items():
                yield from _read_png_text(keyword.lower(), text)
            stream.im_text.clear()
        file.seek(offset + length + 4)


def _read_png_text(keyword: str, text: str) -> Iterator[_Block]:
    content = text.encode("utf-8" if isinstance(text, PngImagePlugin.iTXt) else "latin-1")
    if keyword == "description":
        yield _parse_text, content
    elif keyword == "xml:com.adobe.xmp":
        yield xmp.read_captions, content
    elif parser := _RAW_PROFILE_PARSERS.get(keyword.removeprefix("raw profile type ")):
        with suppress(ValueError, IndexError):  # ImageMagick's layout: name, length, hexadecimal
            yield parser, bytes.fromhex(text.split("\n", 3)[3])


def _read_tiff(file: IO[bytes]) -> Iterator[_Block]:
    import tifffile  # unlike Pillow, tifffile supports every sample format

    parsers: dict[int, Callable[[bytes], set[str]]] = {
        Tag.ImageDescription: _parse_text,
        Tag.XMLPacket: xmp.read_captions,
        Tag.IPTCNAA: _parse_iptc,
        Tag.ImageResources: _parse_photoshop_resources,
    }
    with tifffile.TiffFile(file, name="image.tif") as tiff:
        tags = [tag for tag in tiff.pages.first.tags if tag.code in parsers]
    for tag in tags:
        file.seek(tag.valueoffset)
        yield parsers[tag.code], file.read(min(tag.valuebytecount, _MAX_BLOCK_BYTES))


def _read_psd(file: IO[bytes]) -> Iterator[_Block]:
    file.seek(26)  # skip the header; the color data and resources are length-prefixed
    file.seek(int.from_bytes(file.read(4)), io.SEEK_CUR)
    yield _parse_photoshop_resources, file.read(min(int.from_bytes(file.read(4)), _MAX_BLOCK_BYTES))


def _read_boxes(file: IO[bytes]) -> Iterator[_Block]:
    """Read the top-level boxes of JPEG XL and JPEG 2000, whose decoders do not return them."""
    while len(header := file.read(8)) == 8:
        start_offset = file.tell() - 8
        box_size, box_type = struct.unpack(">I4s", header)
        if box_size == 1:
            box_size = int.from_bytes(file.read(8))
        # A `box_size` of 0 means that the box extends to the end of the file.
        end_offset = start_offset + box_size if box_size else start_offset + _MAX_BLOCK_BYTES
        if end_offset < file.tell():
            return
        if box_type in {b"Exif", b"xml ", b"uuid", b"brob"}:
            content = file.read(min(end_offset - file.tell(), _MAX_BLOCK_BYTES))
            if box_type == b"brob":
                box_type = content[:4]
                decompressor = brotli.Decompressor()
                content = decompressor.process(content[4:], output_buffer_limit=_MAX_BLOCK_BYTES)
            if box_type == b"Exif":
                yield _parse_exif, content[4 + int.from_bytes(content[:4]) :]
            elif box_type == b"xml ":
                yield xmp.read_captions, content
            elif parser := _UUID_PARSERS.get(content[:16]):
                yield parser, content[16:]
        file.seek(end_offset)


def _read_image_info(info: Mapping[Any, Any]) -> Iterator[_Block]:
    yield _parse_exif, info.get("exif") or b""
    yield xmp.read_captions, info.get("xmp") or b""


def _scan_for_xmp(file: IO[bytes]) -> Iterator[_Block]:
    """Find uncompressed XMP, for GIF and other containers whose metadata no reader returns."""
    for packet in _XMP_PACKET.finditer(file.read()):
        yield xmp.read_captions, packet[0]


def _parse_text(content: bytes) -> set[str]:
    content = content.partition(b"\0")[0]
    try:
        return {content.decode().strip()}
    except UnicodeDecodeError:
        return {content.decode("latin-1").strip()}


def _parse_exif(content: bytes) -> set[str]:
    exif = Image.Exif()
    exif.load(content)
    description = exif.get(Tag.ImageDescription, b"")
    if isinstance(description, str):  # Pillow decodes it as Latin-1, and most writers use UTF-8
        description = description.encode("latin-1")
    make, model = (str(exif.get(tag, "")).strip("\0 ") for tag in (Tag.Make, Tag.Model))
    return _parse_text(description) - {make, model, f"{make} {model}"}


def _parse_iptc(content: bytes) -> set[str]:
    """Return the captions in an IPTC block. Pillow parses IPTC only from an open JPEG or TIFF."""
    if content.startswith((b"Photoshop 3.0\0", b"8BIM")):
        return _parse_photoshop_resources(content.removeprefix(b"Photoshop 3.0\0"))
    texts: set[str] = set()
    stream = io.BytesIO(content)
    while len(header := stream.read(5)) == 5 and header[0] == 0x1C:
        record_number, dataset_number, length = struct.unpack(">xBBH", header)
        if length & 0x8000:  # extended format: the low 15 bits are the length field's size
            length = int.from_bytes(stream.read(length & 0x7FFF))
        value = stream.read(length)
        if (record_number, dataset_number) == _IPTC_CAPTION:
            texts |= _parse_text(value)
    return texts


def _parse_photoshop_resources(content: bytes) -> set[str]:
    from psd_tools.psd.image_resources import ImageResources

    resources = ImageResources.frombytes(len(content).to_bytes(4) + content)
    texts: set[str] = set()
    for resource_id, parser in {
        1028: _parse_iptc,
        1058: _parse_exif,
        1060: xmp.read_captions,
    }.items():
        with suppress(CaptiondError, SyntaxError):
            texts |= parser(resources.get_data(resource_id, b""))
    return texts


def _parse_svg(content: bytes) -> set[str]:
    root = etree.fromstring(
        content.strip(), etree.XMLParser(resolve_entities=False, huge_tree=True)
    )
    element_paths = ("{*}desc", ".//{http://purl.org/dc/elements/1.1/}description")
    fields = (field for path in element_paths for field in root.iterfind(path))
    return {text.strip() for field in fields for text in field.itertext()}


_READERS: dict[str, Callable[[IO[bytes]], Iterator[_Block]]] = {
    "JPEG": _read_jpeg,
    "PNG": _read_png,
    "TIFF": _read_tiff,
    "WEBP": lambda file: _read_image_info(WebPImagePlugin.WebPImageFile(file).info),
    "AVIF": lambda file: _read_image_info(AvifImagePlugin.AvifImageFile(file).info),
    "HEIF": lambda file: _read_image_info(pillow_heif.open_heif(file).info),
    "JPEG2000": _read_boxes,
    "JXL": _read_boxes,
    "PSD": _read_psd,
    "SVG": lambda file: iter([(_parse_svg, file.read())]),
}
_RAW_PROFILE_PARSERS = {
    "exif": _parse_exif,
    "app1": _parse_exif,
    "iptc": _parse_iptc,
    "8bim": _parse_photoshop_resources,
    "xmp": xmp.read_captions,
}
_UUID_PARSERS = {
    b"JpgTiffExif->JP2": _parse_exif,
    bytes.fromhex("0537cdab9d0c4431a72afa561f2a113e"): _parse_exif,
    bytes.fromhex("33c7a4d2b81d4723a0baf1a3e097ad38"): _parse_iptc,
    bytes.fromhex("09a14e97c0b442e0bebf36df6f0ce36f"): _parse_iptc,
    bytes.fromhex("2c4c0100850440b9a03e562148d6dfeb"): _parse_photoshop_resources,
    bytes.fromhex("be7acfcb97a942e89c71999491e3afac"): xmp.read_captions,
}
