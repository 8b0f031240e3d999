"""A truncated JPEG is accepted or rejected by its decoded fraction, not by its last bytes."""

import io
import random
import re
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from captiond_core.errors import CaptiondError, ErrorCode
from tests.support.decoding import assert_decodes_to, decode_pixels, get_decode_error, make_gradient
from tests.support.sample_images import encode_image

END_MARKER = b"\xff\xd9"
START_OF_SCAN = b"\xff\xda"


def encode_jpeg(mode="RGB", **options):
    noise = np.random.default_rng(0).integers(-25, 25, (240, 320, 3))
    pixels = np.clip(make_gradient(320, 240) + noise, 0, 255).astype(np.uint8)
    return encode_image(Image.fromarray(pixels).convert(mode), "JPEG", quality=90, **options)


FILES = {
    "baseline": encode_jpeg(),
    "gray": encode_jpeg("L"),
    "cmyk": encode_jpeg("CMYK"),
    "restart markers": encode_jpeg(restart_marker_rows=1),
    "progressive": encode_jpeg(progressive=True),
    "progressive gray": encode_jpeg("L", progressive=True),
}
parametrize_files = pytest.mark.parametrize("data", FILES.values(), ids=FILES)


@parametrize_files
@pytest.mark.parametrize("suffix", [b"", END_MARKER], ids=["no end marker", "end marker"])
def test_heavily_truncated_file_is_undecodable(data, suffix):
    # At 50%, a progressive JPEG can lack only part of its last refinement scan and be accepted.
    for percent in (3, 10, 25, 35 if suffix else 50):
        error = get_decode_error(data[: len(data) * percent // 100] + suffix)
        assert error.code == ErrorCode.UNDECODABLE_IMAGE


@parametrize_files
@pytest.mark.parametrize("suffix", [b"", END_MARKER], ids=["no end marker", "end marker"])
def test_file_truncated_by_a_few_bytes_is_decoded(data, suffix):
    for missing_byte_count in (3, 10, 100):
        assert_decodes_to(data[:-missing_byte_count] + suffix, decode_pixels(data))


@parametrize_files
def test_trailer_without_an_end_marker_is_ignored(data):
    trailers = [b"\0\0\0\x18ftypmp42" + random.Random(seed).randbytes(9000) for seed in range(5)]
    for trailer in (*trailers, b"Image_UTC_Data SEFT", b"\xff" * 500, FILES["gray"]):
        assert_decodes_to(data[:-2] + trailer, decode_pixels(data), max_mean_error=0)
        assert (
            get_decode_error(data[: len(data) // 4] + trailer[:600]).code
            == ErrorCode.UNDECODABLE_IMAGE
        )


def test_file_truncated_at_a_restart_marker_is_undecodable():
    file_bytes = FILES["restart markers"]
    for extra_byte_count in (0, 2):
        error = get_decode_error(
            file_bytes[: file_bytes.index(b"\xff\xd2") + extra_byte_count] + END_MARKER
        )
        assert re.search("covers 2[01]% of the image", error.message)


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"restart_marker_rows": 1}], ids=str)
def test_gray_region_is_not_detected_as_missing_data(options):
    image = Image.open(io.BytesIO(FILES["baseline"]))
    image.paste((128, 128, 128), (0, 16, 320, 240))
    assert_decodes_to(encode_image(image, "JPEG", **options), image)


def test_progressive_file_requires_ac_scans_but_not_refinement_scans():
    file_bytes = FILES["progressive"]
    scans = file_bytes.split(START_OF_SCAN)
    assert_decodes_to(
        START_OF_SCAN.join(scans[:-1]) + END_MARKER, decode_pixels(file_bytes), max_mean_error=6
    )
    assert (
        get_decode_error(START_OF_SCAN.join(scans[:2]) + END_MARKER).code
        == ErrorCode.UNDECODABLE_IMAGE
    )


@given(st.sampled_from(list(FILES)), st.floats(0, 1), st.binary(max_size=8))
def test_accepted_truncated_file_approximates_the_complete_file(name, fraction, suffix):
    file_bytes = FILES[name]
    with suppress(CaptiondError):
        pixels = decode_pixels(file_bytes[: int(len(file_bytes) * fraction)] + suffix + END_MARKER)
        assert np.abs(pixels.astype(int) - decode_pixels(file_bytes)).mean() < 12
