"""`captiond overlay`."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from captiond_core.errors import CaptiondError
from captiond_core.images.overlay import draw_caption
from tests.support.sample_images import encode_image
from tests.support.service import run_command

GRAY = (128, 128, 128)


@settings(max_examples=40)
@given(
    st.integers(120, 1500),
    st.integers(120, 900),
    st.lists(st.text("Wamg", min_size=1, max_size=30), min_size=1, max_size=12).map(" ".join),
)
def test_caption_fits_in_its_band_and_covers_at_most_half_the_image(width, height, caption):
    image = Image.new("RGB", (width, height), GRAY)
    draw_caption(image, caption)
    pixels = np.asarray(image)[:, :, 0]
    band_pixels = pixels[(pixels != 128).any(axis=1)]

    assert 0 < len(band_pixels) <= height / 2
    assert band_pixels.max() > band_pixels.min()
    assert {*band_pixels[:, 0], *band_pixels[:, -1], *band_pixels[0], *band_pixels[-1]} == {
        band_pixels.min()
    }


def test_missing_glyph_raises_error():
    with pytest.raises(CaptiondError, match="has no glyphs for \U00013000"):
        draw_caption(Image.new("RGB", (300, 300)), "A sign: \U00013000")


def test_overlay_applies_exif_orientation_and_never_replaces_originals(
    tmp_path, tiny_model, cache_dir
):
    def run_overlay(*arguments):
        return run_command(
            "overlay", input_directory, *arguments, model=tiny_model, cache_dir=cache_dir
        )

    (input_directory := tmp_path / "photos").mkdir()
    rotated_exif = Image.Exif()
    rotated_exif[ExifTags.Base.Orientation] = 6
    files = {
        "a.jpg": encode_image(Image.new("RGB", (400, 200), GRAY), "JPEG", exif=rotated_exif),
        "a.webp": encode_image(Image.new("RGB", (300, 300), GRAY), "WEBP"),
        "b.png": encode_image(Image.new("RGBA", (300, 300))),
        "b.txt": "From the sidecar.".encode("utf-16"),
        "c.jpg": b"no image",
    }
    for name, content in files.items():
        (input_directory / name).write_bytes(content)
    output_directory = input_directory / "copies"

    result = run_overlay("-o", output_directory)
    assert (result.returncode, "3 drawn, 1 failed" in result.stderr) == (1, True)
    assert sorted(path.name for path in output_directory.iterdir()) == [
        "a.jpg",
        "a.webp.jpg",
        "b.png",
    ]
    with Image.open(output_directory / "a.jpg") as output_image:
        assert output_image.size == (200, 400)
    sidecar_overlay_bytes = (output_directory / "b.png").read_bytes()
    assert "0 drawn" in run_overlay("-o", output_directory).stderr

    export_line = json.dumps(
        {"source": str(input_directory / "b.png"), "caption": "From the table."}
    )
    for name, file_text, matches_sidecar in [
        ("captions.jsonl", export_line, False),
        ("metadata.jsonl", '{"file_name": "photos/b.png", "text": "From the sidecar."}', True),
        (
            "saved.csv",
            f"Shop;\r\n\r\nSource;Caption\r\n{input_directory}/b.png;From the sidecar.",
            True,
        ),
    ]:
        (captions_file := tmp_path / name).write_text(file_text, "utf-16")
        assert (
            "1 drawn"
            in run_overlay(
                "-o", output_directory, "--captions", captions_file, "--overwrite"
            ).stderr
        )
        assert (
            (output_directory / "b.png").read_bytes() == sidecar_overlay_bytes
        ) == matches_sidecar
    run_overlay("-o", input_directory, "--overwrite")
    assert {name: (input_directory / name).read_bytes() for name in files} == files
