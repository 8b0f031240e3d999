"""Selection of the frame that represents an animation."""

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw

from tests.support.decoding import assert_decodes_to, decode_pixels
from tests.support.sample_images import encode_image

SIZE = (96, 96)
BLACK = Image.new("RGB", SIZE)
WHITE = Image.new("RGB", SIZE, "white")
# Low contrast at two scales, as in a photograph.
NOISE_LAYERS = [
    Image.fromarray(np.random.default_rng(0).integers(60, 200, (side, side, 3), np.uint8))
    for side in (4, 16)
]
PHOTO = Image.blend(*(layer.resize(SIZE, Image.Resampling.BICUBIC) for layer in NOISE_LAYERS), 0.4)
TITLE_FRAME = BLACK.copy()
ImageDraw.Draw(TITLE_FRAME).text((6, 6), "THE\nEND", fill="white", font_size=38, stroke_width=1)
CLIP = [ImageChops.offset(PHOTO, offset, 0) for offset in range(20)]


def make_wipe_frames(step_count):
    frames = [BLACK.copy() for _ in range(step_count + 1)]
    for index, frame in enumerate(frames):
        frame.paste(PHOTO.crop((0, 0, 96 * index // step_count, 96)))
    return frames


def make_slide_frames():
    return [PHOTO.rotate(0, translate=(16 * index, 0), fillcolor="white") for index in range(7)]


def make_fade_frames(start_image, end_image, step_count):
    return [
        Image.blend(start_image, end_image, index / step_count) for index in range(step_count + 1)
    ]


def encode_animation(frames, duration_ms, image_format):
    options = {"append_images": frames[1:], "duration": duration_ms, "lossless": True, "method": 0}
    return encode_image(frames[0], image_format, save_all=True, **options)


ANIMATIONS = {
    "end title": ([*CLIP, TITLE_FRAME], 100),
    "held end title": ([*CLIP, TITLE_FRAME], [100] * 20 + [3000]),
    "crossfade to an end title": (CLIP + make_fade_frames(CLIP[-1], TITLE_FRAME, 5), 100),
    "brief opening title": ([TITLE_FRAME, *CLIP], 100),
    "slide out": (make_slide_frames(), [3000] + [50] * 6),
    "slide out without a hold": (make_slide_frames(), 0),
    "wipe in": (make_wipe_frames(6), [50] * 6 + [3000]),
    "wipe in without a hold": (make_wipe_frames(4), 100),
    "held blank frame": ([BLACK, PHOTO], [5000, 100]),
    "held dim frame": ([Image.blend(BLACK, PHOTO, 0.3), PHOTO], [5000, 100]),
    "fade-in, then an end title": (
        [*make_fade_frames(BLACK, PHOTO, 4), TITLE_FRAME],
        [100] * 4 + [900, 900],
    ),
    "wipe in with a short hold": (make_wipe_frames(6), [100] * 6 + [500]),
    "long fade-in that is held": (make_fade_frames(WHITE, PHOTO, 30), [100] * 30 + [500]),
}


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP"])
@pytest.mark.parametrize("name", ANIMATIONS)
def test_frame_selection_skips_titles_and_transitions(name, image_format):
    assert_decodes_to(encode_animation(*ANIMATIONS[name], image_format), PHOTO, max_mean_error=5)


@pytest.mark.parametrize("pixels_per_frame", [0, 2])
def test_fade_in_that_spans_all_frames_is_skipped(pixels_per_frame):
    frames = [
        ImageChops.offset(frame, pixels_per_frame * index, 0)
        for index, frame in enumerate(make_fade_frames(BLACK, PHOTO, 30))
    ]
    pixels = decode_pixels(encode_animation(frames, 100, "PNG"))
    assert any(np.array_equal(pixels, frame) for frame in frames[-4:])
