"""Decoding large files to the default model's input size, versus Pillow's open and resize."""

import io

import numpy as np
from PIL import Image, ImageOps

from benchmarks.inputs import create_parser, list_images, sample_evenly
from benchmarks.report import format_range, measure_ms, print_hardware, print_ratio
from benchmarks.throughput import load_examples, score_predictions
from captiond_core.images.decode import ResizeSpec, decode_image
from captiond_core.inference.captioner import Captioner
from captiond_core.settings import Settings
from captiond_training.evaluation.metrics import CIDER
from captiond_training.evaluation.scoring import Prediction
from tests.support.inference import caption_images
from tests.support.sample_images import encode_image

SIDE_PX = 512
TILES_PER_SIDE = 8
TILE_SIZE = (504, 378)  # the mosaic has 12 megapixels
ENCODER_OPTIONS = {
    "JPEG": {"quality": 92},
    "HEIF": {"quality": 50, "enc_params": {"preset": "ultrafast"}},
    "PNG": {"compress_level": 1},
}
MIN_SPEEDUPS = {"JPEG": 3, "HEIF": 1, "PNG": 1}


def build_mosaic(paths):
    """Tile the images at `paths`: one upscaled photo would lack detail and decode too fast."""
    mosaic = Image.new("RGB", [TILES_PER_SIDE * extent for extent in TILE_SIZE])
    for index, path in enumerate(paths[: TILES_PER_SIDE**2]):
        row, column = divmod(index, TILES_PER_SIDE)
        tile = ImageOps.fit(Image.open(path).convert("RGB"), TILE_SIZE)
        mosaic.paste(tile, (column * TILE_SIZE[0], row * TILE_SIZE[1]))
    return mosaic


def decode_with_pillow(content):
    image = Image.open(io.BytesIO(content)).convert("RGB")
    return image.resize((SIDE_PX, SIDE_PX), Image.Resampling.LANCZOS)


def print_jpeg_quality(data_directory, image_count):
    """Compare captions of 12-megapixel JPEGs, whose scaled decoding changes pixels the most."""
    examples = sample_evenly(load_examples(data_directory), image_count)
    captioner = Captioner.load(Settings())
    predictions = {"Pillow": {}, "captiond": {}}
    for example in examples:
        photo = Image.open(example.source).convert("RGB")
        scale = (12e6 / (photo.width * photo.height)) ** 0.5
        upscaled_photo = photo.resize([round(scale * extent) for extent in photo.size])
        jpeg = encode_image(upscaled_photo, "JPEG", **ENCODER_OPTIONS["JPEG"])
        results = caption_images(captioner, [encode_image(decode_with_pillow(jpeg)), jpeg])
        for name, result in zip(predictions, results, strict=True):
            predictions[name][example.name] = Prediction(result.caption.text)
    baseline, summary = score_predictions(predictions, examples).values()
    print(
        f"CIDEr on {len(examples)} large JPEGs: {baseline.metrics[CIDER]} through Pillow, "
        f"{summary.metrics[CIDER]} through captiond; difference {summary.differences[CIDER]:+}"
    )


def main():
    parser = create_parser(__doc__, rounds=7)
    parser.add_argument("--captions", type=int, default=48, help="photos to compare captions on")
    arguments = parser.parse_args()
    mosaic = build_mosaic(list_images(arguments.data))
    settings = Settings()
    resize_spec = ResizeSpec.from_square_side(SIDE_PX)

    def decode_with_captiond(content):
        return decode_image(content, resize_spec=resize_spec, settings=settings).image

    print_hardware()
    for image_format, options in ENCODER_OPTIONS.items():
        content = encode_image(mosaic, image_format, **options)
        pillow_ms, captiond_ms = [], []
        for _ in range(arguments.rounds):
            pillow_ms.append(measure_ms(decode_with_pillow, content))
            captiond_ms.append(measure_ms(decode_with_captiond, content))
        expected_pixels = np.asarray(decode_with_pillow(content), int)
        mean_error = np.abs(expected_pixels - np.asarray(decode_with_captiond(content))).mean()
        print(
            f"{image_format}, {len(content) / 1e6:.1f} MB: Pillow {format_range(pillow_ms, 0)} ms, "
            f"captiond {format_range(captiond_ms, 0)} ms; mean pixel error {mean_error:.1f} of 255"
        )
        label = f"speed of captiond / Pillow, {image_format}"
        print_ratio(label, pillow_ms, captiond_ms, minimum=MIN_SPEEDUPS[image_format])
    print_jpeg_quality(arguments.data, arguments.captions)


if __name__ == "__main__":
    main()
