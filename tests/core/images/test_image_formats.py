"""JPEG XL, JPEG 2000, ICO, PSD and SVG."""

import base64
import gzip
import io
import select
import socket
import subprocess
import sys
from contextlib import suppress

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from psd_tools import PSDImage
from psd_tools.constants import Compression

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.walk import find_images
from captiond_core.images.decode import ResizeSpec, decode_image
from captiond_core.images.formats import detect_format
from captiond_core.images.readers import svg
from captiond_core.images.readers.jxl_header import parse_header
from captiond_core.settings import Settings
from tests.support.decoding import (
    SETTINGS,
    assert_decodes_to,
    decode_pixels,
    get_decode_error,
    make_gradient,
)
from tests.support.sample_images import encode_image, encode_psd, encode_svg

RGB = make_gradient()
IMAGE = Image.fromarray(RGB)
PLANES = np.moveaxis(RGB, -1, 0)
RED_RECTANGLE = '<rect width="100%" height="100%" fill="red"/>'
BLUE_SQUARE = '<rect width="24" height="24" fill="blue" shape-rendering="crispEdges"/>'
RED, BLUE, WHITE = [255, 0, 0], [0, 0, 255], [255, 255, 255]
RASTER_FILES = {
    "bare.jxl": imagecodecs.jpegxl_encode(RGB),
    "container.jxl": imagecodecs.jpegxl_encode(RGB, usecontainer=True),
    "from_jpeg.jxl": imagecodecs.jpegxl_encode_jpeg(encode_image(IMAGE, "JPEG", quality=95)),
    "container.jp2": encode_image(IMAGE, "JPEG2000"),
    "bare.j2k": encode_image(IMAGE, "JPEG2000", no_jp2=True),
    "png.ico": encode_image(IMAGE, "ICO", sizes=[(24, 16), (96, 64)]),
    "bmp.ico": encode_image(IMAGE.convert("RGBA"), "ICO", sizes=[(96, 64)], bitmap_format="bmp"),
    "8_bit.psd": encode_psd(PLANES),
    "16_bit.psd": encode_psd(PLANES.astype(np.uint16) * 257),
}
SVG_FILES = {
    "plain.svg": encode_svg(RED_RECTANGLE),
    "compressed.svgz": gzip.compress(encode_svg(RED_RECTANGLE)),
    "utf16.svg": encode_svg(RED_RECTANGLE).decode().encode("utf-16"),
    "no_namespace.svg": f'<svg viewBox="0 0 3 2">{RED_RECTANGLE}</svg>'.encode(),
    "undeclared_xlink.svg": b'<svg viewBox="0 0 3 2"><use xlink:href="#a"/>'
    b'<defs><rect id="a" width="3" height="2" fill="red"/></defs></svg>',
    "banner.svg": encode_svg(RED_RECTANGLE, 'width="6000mm" height="4000mm"'),
    "long_prolog.svg": encode_svg(
        '<rect width="96" height="64" fill="&color;"/><foreignObject><body/></foreignObject>',
        prolog=f'<?xml version="1.0"?><!--{"License " * 400}-->'
        '<!DOCTYPE svg PUBLIC "-//W3C//DTD SVG 1.1//EN" "svg11.dtd" [<!ENTITY color "red">]>',
    ),
}
FILES = RASTER_FILES | SVG_FILES


def get_colors(file_bytes):
    image = Image.fromarray(decode_pixels(file_bytes))
    return [list(color) for _, color in image.getcolors(2**24)]


@pytest.mark.parametrize("name", RASTER_FILES)
def test_raster_file_is_decoded_unless_truncated(name):
    file_bytes = RASTER_FILES[name]
    assert_decodes_to(file_bytes, RGB, max_mean_error=2)
    assert get_decode_error(file_bytes[: len(file_bytes) // 2]).code == ErrorCode.UNDECODABLE_IMAGE


@pytest.mark.parametrize("name", [*RASTER_FILES, "plain.svg"])
def test_pixel_limit_is_checked_from_the_header(name):
    file_bytes = (
        FILES[name] if name.endswith((".svg", ".ico")) else FILES[name][: len(FILES[name]) - 20]
    )
    assert (
        get_decode_error(file_bytes, Settings(max_megapixels=0.006)).code
        == ErrorCode.TOO_MANY_PIXELS
    )


def test_directory_scan_finds_files_by_suffix_and_by_content(tmp_path):
    for name, file_bytes in FILES.items():
        (tmp_path / name.upper()).write_bytes(b"")
        (tmp_path / f"{name}.download").write_bytes(file_bytes)
    expected = {str(path) for path in tmp_path.iterdir()}
    (tmp_path / "page").write_bytes(b"<!-- a --><html><svg></svg></html>")
    (tmp_path / "archive").write_bytes(gzip.compress(b"text"))
    (tmp_path / "table").write_bytes(b"\0\0\1\0" + bytes(40))
    assert {
        entry.source for entry in find_images([tmp_path]) if entry.entry_type == "image"
    } == expected


@given(st.sampled_from(list(RASTER_FILES)), st.integers(0, 200), st.binary(max_size=4))
def test_corrupted_file_decodes_or_raises_captiond_error(name, offset, replacement):
    file_bytes = RASTER_FILES[name][:offset] + replacement + RASTER_FILES[name][offset + 2 :]
    with suppress(CaptiondError):
        decoded_image = decode_image(
            file_bytes,
            resize_spec=ResizeSpec.from_square_side(8),
            settings=Settings(max_megapixels=0.1),
        )
        assert decoded_image.pixels.shape == (8, 8, 3)


@given(
    st.one_of(
        st.tuples(st.integers(1, 600), st.integers(1, 40)),
        st.sampled_from([(48, 40), (32, 24), (36, 24), (32, 18), (30, 24), (16, 8), (9000, 1)]),
    ),
    st.integers(1, 4),
    st.sampled_from(["u1", "u2", "f4"]),
    st.booleans(),
)
def test_parsed_jxl_header_matches_libjxl_encoder_input(size, channel_count, dtype, use_container):
    samples = np.zeros((size[1], size[0], channel_count), dtype)
    file_bytes = imagecodecs.jpegxl_encode(
        samples, effort=1, planar=False, usecontainer=use_container
    )
    header = parse_header(file_bytes)
    assert (header.size, header.channel_count) == (size, channel_count)
    assert header.bit_depth == 8 * samples.itemsize


def test_jxl_with_alpha_or_high_bit_depth_is_decoded():
    alpha = np.zeros(RGB.shape[:2], np.uint8)
    alpha[:, 48:] = 255
    expected = np.where(alpha[..., None], RGB, 255)
    assert_decodes_to(imagecodecs.jpegxl_encode(np.dstack([RGB, alpha])), expected)
    linear_rgb = np.where(RGB > 10, ((RGB / 255 + 0.055) / 1.055) ** 2.4, RGB / 255 / 12.92)
    samples_10_bit = np.round(linear_rgb * 1023).astype(np.uint16)
    assert_decodes_to(imagecodecs.jpegxl_encode(samples_10_bit, bitspersample=10), RGB)
    assert_decodes_to(imagecodecs.jpegxl_encode(linear_rgb.astype("f4")), RGB)


def test_jxl_orientation_and_frame_selection_are_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    jpeg = encode_image(Image.fromarray(np.rot90(RGB)), "JPEG", quality=95, exif=exif)
    assert_decodes_to(imagecodecs.jpegxl_encode_jpeg(jpeg), RGB, max_mean_error=2)
    assert_decodes_to(imagecodecs.jpegxl_encode(np.stack([RGB * 0, RGB // 4, RGB])), RGB)


def test_cmyk_or_layered_psd_is_decoded():
    inverted_cmyk = np.concatenate([PLANES, np.full_like(PLANES[:1], 255)])
    assert_decodes_to(encode_psd(inverted_cmyk, color_mode=4), RGB)
    document = PSDImage.new("RGB", IMAGE.size)
    document.create_pixel_layer(IMAGE.rotate(180), name="lower")
    document.create_pixel_layer(IMAGE, name="upper")
    psd_buffer = io.BytesIO()
    document.save(psd_buffer)
    assert_decodes_to(psd_buffer.getvalue(), RGB)


@pytest.mark.parametrize("compression", [Compression.RLE, Compression.ZIP])
def test_truncated_psd_is_not_padded_with_black(compression):
    psd_buffer = io.BytesIO()
    PSDImage.frompil(IMAGE, compression=compression).save(psd_buffer)
    assert_decodes_to(psd_buffer.getvalue(), RGB)
    assert get_decode_error(psd_buffer.getvalue()[:-500]).code == ErrorCode.UNDECODABLE_IMAGE


@pytest.mark.parametrize("name", SVG_FILES)
def test_svg_is_rendered(name):
    decoded_image = decode_image(
        SVG_FILES[name], resize_spec=ResizeSpec.from_square_side(8), settings=SETTINGS
    )
    assert decoded_image.pixels[4, 4].tolist() == RED
    assert decoded_image.width / decoded_image.height == pytest.approx(1.5, abs=0.01)


def test_svg_text_is_rendered_without_its_font():
    text = '<text y="50" font-size="40" font-family="No Such Font" fill="red">Hi</text>'
    assert RED in get_colors(encode_svg(text))


@pytest.mark.parametrize(
    "attributes",
    [
        'style="fill: light-dark(rgb(255, 0, 0), var(--dark, rgb(0, 0, 255)))"',
        'fill="var(--alias)"',
        'fill="var(--undefined, var(--other, rgb(255, 0, 0)))"',
        'class="themed"',
        'style="fill:#f00;fill:color(display-p3 1.0000 0 0 / 1)"',
    ],
)
def test_svg_css_color_functions_are_resolved(attributes):
    style = (
        "<style>:root { --main: red; --alias: var(--main) } .themed { fill: var(--main) }"
        "@media (prefers-color-scheme: dark) { :root { --main: blue } }</style>"
    )
    assert get_colors(encode_svg(f'{style}<path d="M-9-9H200V200H-9z" {attributes}/>')) == [RED]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('<image href="photo.jpg" width="96" height="64"/>', "external image"),
        ('<path d="M-9-9H200V200H-9z" fill="white"/><image href="photo.jpg"/>', "external image"),
        (f'<symbol id="a">{RED_RECTANGLE}</symbol>', "no visible pixels"),
    ],
)
def test_svg_that_renders_no_content_fails(content, expected_message):
    error = get_decode_error(encode_svg(content))
    assert error.code == ErrorCode.UNDECODABLE_IMAGE
    assert expected_message in error.message


def make_image_element(reference, attribute="href"):
    return f'<image width="96" height="64" {attribute}="{reference}"/>'


def make_data_url(media_type, file_bytes):
    return f"data:{media_type};base64,{base64.b64encode(file_bytes).decode()}"


def test_svg_renders_embedded_images_and_loads_no_file(tmp_path):
    png = encode_image(Image.new("RGB", (96, 64), "red"))
    assert RED in get_colors(encode_svg(make_image_element(make_data_url("image/png", png))))
    path = tmp_path / "private.png"
    path.write_bytes(png)
    references = [
        make_image_element(path),
        make_image_element(path, "xlink:href"),
        make_image_element(path.as_uri()),
        make_image_element(make_data_url("image/svg+xml", encode_svg(make_image_element(path)))),
        f'<filter id="f"><feImage href="{path}"/></filter>'
        '<rect width="96" height="64" filter="url(#f)"/>',
    ]
    assert sorted(get_colors(encode_svg(BLUE_SQUARE + "".join(references)))) == [BLUE, WHITE]


def test_svg_requests_no_url():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a"
        content = f'<style>@import url({url});</style><use href="{url}#a"/>'
        prolog = f'<?xml-stylesheet href="{url}"?><!DOCTYPE svg SYSTEM "{url}">'
        file_bytes = encode_svg(BLUE_SQUARE + content + make_image_element(url), prolog=prolog)
        assert sorted(get_colors(file_bytes)) == [BLUE, WHITE]
        assert select.select([server], [], [], 0)[0] == []


def test_svg_loads_no_external_entity(tmp_path):
    path = tmp_path / "private.xml"
    path.write_text(RED_RECTANGLE)
    prolog = f'<!DOCTYPE svg [<!ENTITY private SYSTEM "{path.as_uri()}">]>'
    assert (
        get_decode_error(encode_svg("&private;", prolog=prolog)).code == ErrorCode.UNDECODABLE_IMAGE
    )


@pytest.mark.heavy
def test_svg_rendering_stops_at_the_cpu_limit(monkeypatch):
    monkeypatch.setattr(svg, "CPU_LIMIT_S", 1)
    noise_filter = '<filter id="f"><feTurbulence baseFrequency="0.1" numOctaves="9"/></filter>'
    file_bytes = encode_svg(noise_filter + '<rect width="96" height="64" filter="url(#f)"/>' * 500)
    assert "within 1 s of CPU time" in get_decode_error(file_bytes).message


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce RLIMIT_AS")
def test_svg_rendering_stops_at_the_memory_limit(monkeypatch):
    png = encode_image(Image.new("1", (8000, 8000)))
    file_bytes = encode_svg(make_image_element(make_data_url("image/png", png)))
    assert [0, 0, 0] in get_colors(file_bytes)
    monkeypatch.setattr(svg, "MEMORY_LIMIT_BYTES", 200 * 2**20)
    assert "200 MiB of memory" in get_decode_error(file_bytes).message


def test_svg_detection_requires_an_svg_root_element():
    assert detect_format(b'<?xml version="1.0"?>\n<s:svg xmlns:s="x">') == "SVG"
    assert "XML document" in get_decode_error(b'<?xml version="1.0"?><feed><svg/></feed>').message


def test_decoding_a_jpeg_imports_no_other_codec():
    script = (
        "import sys; from captiond_core.images.decode import Settings, decode_full_size;"
        "decode_full_size(sys.stdin.buffer.read(), settings=Settings()); print(*sys.modules)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=encode_image(IMAGE, "JPEG")
    )
    codecs = {"imagecodecs", "pillow_heif", "psd_tools", "resvg_py", "tifffile"}
    assert not codecs & set(output.decode().split())
