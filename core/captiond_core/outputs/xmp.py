"""The caption fields of an XMP sidecar. All other content is preserved."""

import json
import re
from typing import TYPE_CHECKING

from lxml import etree

from captiond_core.errors import CaptiondError, ErrorCode

if TYPE_CHECKING:
    from lxml.etree import _Element

_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_LANGUAGE_ATTRIBUTE = "{http://www.w3.org/XML/1998/namespace}lang"
_NAMESPACES = {
    "dc": "http://purl.org/dc/elements/1.1/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
}
# Immich merges a sidecar's tags over the image's, and prefers ImageDescription to Description.
_FIELDS = {"dc": "description", "Iptc4xmpCore": "AltTextAccessibility", "tiff": "ImageDescription"}
_QUALIFIED_NAMES = {prefix: f"{{{_NAMESPACES[prefix]}}}{name}" for prefix, name in _FIELDS.items()}
_EMPTY_PACKET = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="{_RDF[1:-1]}">
 </rdf:RDF>
</x:xmpmeta>
<?xpacket end="w"?>""".encode()


def read_captions(packet: bytes) -> set[str]:
    """Return the non-empty texts of the caption fields, in every language."""
    texts: list[str] = []
    for description in _parse_rdf(packet).iterchildren(f"{_RDF}Description"):
        texts += (description.get(name, "") for name in _QUALIFIED_NAMES.values())
        for field in description.iterchildren(*_QUALIFIED_NAMES.values()):
            texts += field.itertext()
    return {text.strip() for text in texts} - {""}


def has_image_description(packet: bytes) -> bool:
    name = _QUALIFIED_NAMES["tiff"]
    descriptions = _parse_rdf(packet).iterchildren(f"{_RDF}Description")
    return any(name in node.attrib or node.find(name) is not None for node in descriptions)


def set_caption(packet: bytes, caption: str) -> bytes:
    rdf = _parse_rdf(packet)
    descriptions = list(rdf.iterchildren(f"{_RDF}Description"))
    for description in descriptions:
        for name in _QUALIFIED_NAMES.values():
            description.attrib.pop(name, None)
            for field in description.findall(name):
                description.remove(field)
    if not descriptions:
        descriptions = [etree.SubElement(rdf, f"{_RDF}Description", {f"{_RDF}about": ""})]
    for prefix, name in _QUALIFIED_NAMES.items():
        field = etree.SubElement(descriptions[0], name, nsmap={prefix: _NAMESPACES[prefix]})
        alternatives = etree.SubElement(field, f"{_RDF}Alt")
        etree.SubElement(
            alternatives, f"{_RDF}li", {_LANGUAGE_ATTRIBUTE: "x-default"}
        ).text = caption
        field.tail = "\n"
    return etree.tostring(rdf.getroottree(), encoding="utf-8", xml_declaration=False) + b"\n"


def _parse_rdf(packet: bytes) -> "_Element":
    parser = etree.XMLParser(resolve_entities=False, huge_tree=True)  # XMP may embed a depth map
    try:
        root = etree.fromstring(
            _convert_to_utf8(packet).rstrip(b"\0").strip() or _EMPTY_PACKET, parser
        )
    except etree.XMLSyntaxError as error:
        raise CaptiondError(
            ErrorCode.UNWRITABLE_OUTPUT, f"The file is not valid XML: {error.msg}."
        ) from None
    rdf = next(root.iter(f"{_RDF}RDF"), None)
    if rdf is None or root.getroottree().docinfo.doctype:
        raise CaptiondError(ErrorCode.UNWRITABLE_OUTPUT, "The file is not an XMP packet.")
    return rdf


def _convert_to_utf8(packet: bytes) -> bytes:
    """Transcode `packet` if it is UTF-16 or UTF-32, with or without a byte order mark."""
    encoding = json.detect_encoding(packet)  # valid for any text that starts with ASCII
    if encoding.startswith("utf-8"):
        return packet
    try:
        text = (packet + bytes(-len(packet) % 4)).decode(encoding)
    except UnicodeDecodeError as error:
        raise CaptiondError(
            ErrorCode.UNWRITABLE_OUTPUT, f"The file is not valid XML: {error}."
        ) from None
    return re.sub(r"\A\s*<\?xml\s[^>]*>", "", text).encode()
