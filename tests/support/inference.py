"""Calls a model runner or a captioner directly."""

from captiond_core.images.decode import decode_image
from captiond_core.inference.runner import ModelInput
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings


def build_model_input(runner, content, **option_values):
    options = Options(**option_values)
    image = decode_image(content, resize_spec=runner.get_resize_spec(options), settings=Settings())
    return ModelInput(image, options)


def caption_images(captioner, file_contents, **option_values):
    images = ((None, content, Options(**option_values)) for content in file_contents)
    return [result for _, result in captioner.caption_images(images)]
