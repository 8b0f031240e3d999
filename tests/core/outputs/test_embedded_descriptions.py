"""Descriptions embedded in images, which an XMP sidecar must not hide."""

import io
import json
import subprocess
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from psd_tools import PSDImage

from captiond_core.filesystem.local import LocalFileSystem
from captiond_core.outputs import xmp
from captiond_core.outputs.boilerplate import is_boilerplate
from captiond_core.outputs.digest_store import digest_text
from captiond_core.outputs.embedded import read_descriptions
from tests.support.output_harness import XMP_TEMPLATE, make_captioned_image

DESCRIPTION = "Zoë in her first winter"
IMAGE = Image.new("RGB", (16, 16), "red")
EXIF_TAG = "EXIF:ImageDescription"
IPTC_TAG = "IPTC:Caption-Abstract"
XMP_TAG = "XMP-dc:Description"


def create_xmp_packet(text):
    field = f'<rdf:Alt><rdf:li xml:lang="x-default">{text}</rdf:li></rdf:Alt>'
    return XMP_TEMPLATE.format(f"<dc:description>{field}</dc:description>").encode()


def encode_image(image_format, description=None, **options):
    if description is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x010E] = description.encode()
    content = io.BytesIO()
    IMAGE.save(content, image_format, **options)
    return content.getvalue()


def write_image(path):
    match path.suffix:
        case ".heic":
            pillow_heif.from_pillow(IMAGE).save(path)
        case ".jxl":
            path.write_bytes(imagecodecs.jpegxl_encode(np.asarray(IMAGE), usecontainer=True))
        case ".psd":
            PSDImage.frompil(IMAGE).save(path)
        case _:
            IMAGE.save(path)


@pytest.mark.heavy
def test_descriptions_written_by_exiftool_are_read_in_every_format(tmp_path):
    tags_by_suffix = {
        **dict.fromkeys(["jpg", "tif", "psd", "jp2"], (EXIF_TAG, IPTC_TAG, XMP_TAG)),
        **dict.fromkeys(["webp", "heic", "avif", "jxl"], (EXIF_TAG, XMP_TAG)),
        "png": (EXIF_TAG, IPTC_TAG, XMP_TAG, "PNG:Description"),
        "gif": (XMP_TAG,),
    }
    paths = []
    arguments = []
    for suffix, tags in tags_by_suffix.items():
        for tag in tags:
            for compression in ([], ["-z"]) if suffix in {"png", "jxl"} else ([],):
                path = tmp_path / f"{tag}{len(compression)}.{suffix}"
                write_image(path)
                assert read_descriptions(io.BytesIO(path.read_bytes())) == set()
                paths.append(path)
                arguments += ["-q", "-m", *compression, f"-{tag}={DESCRIPTION}", path, "-execute"]
    subprocess.run(["exiftool", *arguments[:-1]], check=True)
    descriptions = {path.name: read_descriptions(io.BytesIO(path.read_bytes())) for path in paths}
    assert descriptions == {path.name: {DESCRIPTION} for path in paths}


def create_png_with_trailing_xmp():
    body = b"zTXtXML:com.adobe.xmp\0\0" + zlib.compress(
        create_xmp_packet(DESCRIPTION) + b" " * 2**21
    )
    chunk = (len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)
    png_content = encode_image("PNG")
    return png_content[:-12] + chunk + png_content[-12:]


def create_png_with_compressed_xmp():
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", create_xmp_packet(DESCRIPTION).decode(), zip=True)
    return encode_image("PNG", pnginfo=chunks)


def create_large_webp():
    pixels = np.random.default_rng(0).integers(0, 256, (320, 320, 3), np.uint8)
    options = {"lossless": True, "method": 0, "xmp": create_xmp_packet(DESCRIPTION)}
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "WEBP", **options)
    assert content.getvalue().index(b"rdf:RDF") > 2**18
    return content.getvalue()


def create_float_bigtiff():
    pixels = np.zeros((8, 8, 3), np.float32)
    options = {"bigtiff": True, "photometric": "rgb", "description": DESCRIPTION.encode()}
    content = io.BytesIO()
    tifffile.imwrite(content, pixels, **options)
    return content.getvalue()


def create_jpeg_with_corrupt_exif():
    return encode_image("JPEG", exif=b"Exif\0\0junk", xmp=create_xmp_packet(DESCRIPTION))


def create_svg():
    return f'<svg xmlns="http://www.w3.org/2000/svg"><desc>{DESCRIPTION}</desc></svg>'.encode()


class NonSeekableStream(io.BytesIO):
    """A stream that cannot seek, like the body of an S3 object."""

    def seekable(self):
        return False


@pytest.mark.parametrize(
    "create_image",
    [
        create_png_with_trailing_xmp,
        create_png_with_compressed_xmp,
        create_large_webp,
        create_float_bigtiff,
        create_jpeg_with_corrupt_exif,
        create_svg,
    ],
)
def test_descriptions_in_unusual_positions_are_read(create_image):
    assert (
        read_descriptions(io.BytesIO(create_image()))
        == read_descriptions(NonSeekableStream(create_image()))
        == {DESCRIPTION}
    )


@given(st.sampled_from(["JPEG", "PNG", "WEBP"]), st.integers(0, 400), st.binary(max_size=4))
def test_read_descriptions_tolerates_a_corrupt_image(image_format, offset, replacement):
    content = encode_image(image_format, DESCRIPTION)
    corrupt_content = content[:offset] + replacement + content[offset + 4 :]
    assert len(read_descriptions(io.BytesIO(corrupt_content))) <= 1


def test_is_boilerplate_matches_camera_defaults_but_not_user_text():
    boilerplate_texts = [
        "OLYMPUS DIGITAL CAMERA         ",
        "SONY DSC",
        "KODAK Digital Still Camera",
        "<Samsung D70 / D75 / S730 / S750>",
        r"DCIM\100MEDIA\DJI_0001.JPG",
        "sdr",
        "ImageJ=1.54f\nunit=micron",
        "File written by Adobe Photoshop 4.0",
        "File written by Adobe Photoshop¨ 5.2",
        "Created with Sketch.",
        "Created with Sketch Beta.",
        "Created with Fabric.js 5.2.4",
        "Created using Figma",
        "Created with GIMP on a Mac",
        "Created with Raphaël 2.1.0",
        "Generated by Pixelmator Pro 3.3",
        "Produced by GNUPLOT 5.4 patchlevel 2",
        "Maker:L,Date:2017-9-15,Ver:5,Lens:Kan03,Act:Kan02,E:Y",
        "oznorCO",
        "rhdr",
        "sdr_vivid",
        "Screenshot",
    ]
    user_texts = [
        "My first digital camera",
        "Sony headquarters",
        "Olympus digital camera, 2004",
        "Dav",
        "Created with love by Anna",
        "Created with GIMP by Anna",
        "Created with GIMP 2 days before the wedding",
        "Created by Raphael",
        "Written by Anna 2.0",
        "Screenshot of the invoice",
        "smartTV",
    ]
    assert [
        text for text in boilerplate_texts + user_texts if is_boilerplate(text)
    ] == boilerplate_texts


def write_sidecar(output_harness, caption):
    writers = output_harness.create_writers(output_harness.path, sidecars={"format": "xmp"})
    image = make_captioned_image(output_harness.path / "a.jpg", caption)
    return writers.create_sidecar_writer().write_items([image])


@pytest.mark.heavy
@pytest.mark.parametrize("has_sidecar", [False, True])
def test_caption_overrides_boilerplate_under_immich_tag_merging(output_harness, has_sidecar):
    boilerplate = "OLYMPUS DIGITAL CAMERA"
    packet = create_xmp_packet(boilerplate)
    (output_harness.path / "a.jpg").write_bytes(encode_image("JPEG", boilerplate, xmp=packet))
    if has_sidecar:
        (output_harness.path / "a.jpg.xmp").write_bytes(packet)
    assert write_sidecar(output_harness, "A cat.").written == 1
    output = subprocess.check_output(
        ["exiftool", "-j", "a.jpg", "a.jpg.xmp"], cwd=output_harness.path
    )
    image_tags, sidecar_tags = json.loads(output)
    tags = image_tags | sidecar_tags
    assert (tags["ImageDescription"], tags["Description"]) == ("A cat.", "A cat.")


def test_described_image_is_reopened_only_when_it_changes(output_harness, monkeypatch):
    image_path = output_harness.path / "a.jpg"
    image_path.write_bytes(encode_image("JPEG", DESCRIPTION))
    assert write_sidecar(output_harness, "A cat.").kept == 1
    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "open", lambda *_: pytest.fail("A file was opened."))
        assert "would hide" in write_sidecar(output_harness, "A cat.").notes[0]
    image_path.write_bytes(encode_image("JPEG"))
    assert write_sidecar(output_harness, "A cat.").written == 1


@pytest.mark.parametrize(("description", "expected"), [(None, "New."), (DESCRIPTION, "Old.")])
def test_generated_sidecar_gains_image_description_unless_one_is_embedded(
    output_harness, description, expected
):
    (output_harness.path / "a.jpg").write_bytes(encode_image("JPEG", description))
    sidecar_path = output_harness.path / "a.jpg.xmp"
    sidecar_path.write_bytes(create_xmp_packet("Old."))
    output_harness.digest_store.put({digest_text(str(sidecar_path)): [digest_text("Old.")]})
    write_sidecar(output_harness, "New.")
    assert xmp.read_captions(sidecar_path.read_bytes()) == {expected}
    assert xmp.has_image_description(sidecar_path.read_bytes()) == (description is None)
