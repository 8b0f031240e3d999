"""A dataset of colored shapes that a small model can learn in seconds."""

import random
from itertools import product

from PIL import Image, ImageDraw

from tests.support.sample_images import encode_image

SHAPE_CLASSES = list(product(("red", "blue"), ("circle", "triangle")))


def draw_shape(color, shape, seed):
    """Return an encoded image. `seed` determines the position and size of the shape."""
    rng = random.Random(f"{color}{shape}{seed}")
    center = [rng.randint(58, 70) for _ in range(2)]
    radius = rng.randint(40, 54)
    image = Image.new("RGB", (128, 128), "white")
    side_count = 3 if shape == "triangle" else 60
    ImageDraw.Draw(image).regular_polygon((*center, radius), side_count, fill=color)
    return encode_image(image)


def write_shapes(directory):
    """Write 40 images and a captions.txt that also lists a missing and a corrupt image."""
    rows = ["image,caption", "missing.png,A missing image", "corrupt.png,A truncated image"]
    for (color, shape), seed in product(SHAPE_CLASSES, range(10)):
        name = f"{color}-{shape}-{seed}.png"
        (directory / name).write_bytes(draw_shape(color, shape, seed))
        rows += [f"{name},A {color} {shape} on white."] * (1 + seed % 2)
    (directory / "corrupt.png").write_bytes(draw_shape("red", "circle", 0)[:60])
    (directory / "captions.txt").write_text("\n".join(rows))
    return directory
