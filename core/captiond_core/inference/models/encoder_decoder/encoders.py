"""The frozen Keras encoders, from pixels to one feature vector for each feature map position."""

from pathlib import Path
from typing import Any

import numpy as np

from captiond_core.inference.models.encoder_decoder.framework import keras
from captiond_core.inference.models.encoder_decoder.manifest import DINOV2_PATCH_PX, EncoderSpec

IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406])
IMAGENET_STD = 255 * np.array([0.229, 0.224, 0.225])
DINOV2_SMALL = {"num_layers": 12, "hidden_dim": 384, "num_heads": 6, "intermediate_dim": 1536}


def build_encoder(spec: EncoderSpec, *, pretrained: Path | str | None) -> Any:
    """`pretrained` is a hub model's directory, or for Inception a weights file or "imagenet".

    If `pretrained` is None, the caller must assign the weights.
    """
    keras.utils.clear_session()  # resets the counter in layer names, which key the saved weights
    shape = (spec.image_size, spec.image_size, 3)
    pixels = keras.Input(shape, dtype="float32", name="pixels")
    if spec.kind == "inception-v3":
        weights = pretrained and str(pretrained)
        backbone = keras.applications.InceptionV3(
            include_top=False, weights=weights, input_shape=shape
        )
        x = backbone(pixels / 127.5 - 1)
    else:
        x = (pixels - IMAGENET_MEAN.astype(np.float32)) / IMAGENET_STD.astype(np.float32)
        backbone = _build_keras_hub_backbone(spec, pretrained, shape)
        x = backbone({"images": x} if spec.kind == "dinov2-small" else x)
    channel_count = x.shape[-1]
    class_token = None
    if spec.kind == "dinov2-small":
        grid_size = spec.image_size // DINOV2_PATCH_PX
        class_token = x[:, :1]
        x = keras.layers.Reshape((grid_size, grid_size, channel_count))(x[:, 1:])
    if spec.pool > 1:
        x = keras.layers.AveragePooling2D(spec.pool, padding="same")(x)
    features = keras.layers.Reshape((-1, channel_count))(x)
    if class_token is not None:
        features = keras.ops.concatenate([class_token, features], axis=1)
    return keras.Model(pixels, features)


def _build_keras_hub_backbone(
    spec: EncoderSpec, pretrained_directory: Path | str | None, shape: tuple[int, ...]
) -> Any:
    from keras_hub import models

    if pretrained_directory:
        return models.Backbone.from_preset(str(pretrained_directory), image_shape=shape)
    if spec.kind == "dinov2-small":
        return models.DINOV2Backbone(
            patch_size=DINOV2_PATCH_PX,
            image_shape=shape,
            position_embedding_shape=(518, 518),
            **DINOV2_SMALL,
        )
    return models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[7],
        stackwise_num_filters=[64, 128, 256, 512],
        stackwise_num_blocks=[3, 4, 6, 3],
        stackwise_num_strides=[1, 2, 2, 2],
        block_type="bottleneck_block",
        image_shape=shape,
    )
