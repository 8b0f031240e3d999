"""The frozen encoder's features for each image, computed once and cached on disk."""

import hashlib
import random
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import chunked
from PIL import Image

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.checkpoints.hub import find_checkpoint, format_provenance
from captiond_core.inference.models.encoder_decoder.encoders import build_encoder
from captiond_core.inference.models.encoder_decoder.manifest import EncoderSpec
from captiond_core.inference.models.encoder_decoder.network import (
    build_encoder_graph,
    to_numpy_function,
)
from captiond_core.inference.models.encoder_decoder.runner import (
    Array,
    build_resize_spec,
    extract_features,
)
from captiond_core.inference.onnx.build_config import BUILD_VERSION
from captiond_core.settings import Settings
from captiond_training.common.reporter import ProgressCallback
from captiond_training.data.datasets import Example, load_image
from captiond_training.data.feature_cache import FeatureCache

_HUB_ENCODERS = {"resnet50": "timm/resnet50.a1_in1k", "dinov2-small": "facebook/dinov2-small"}
_ENCODER_BATCH_SIZE = 16
_MIN_CROP_SCALE = 0.75


def load_pretrained_encoder(
    spec: EncoderSpec, weights_source: str | None, settings: Settings
) -> tuple[Any, str]:
    """Return the encoder and the source of its weights. Raise if the weights cannot be loaded."""
    source = weights_source or _HUB_ENCODERS.get(spec.kind, "imagenet")
    weights_location: Path | str = source
    if spec.kind in _HUB_ENCODERS:
        checkpoint = find_checkpoint(source, settings)
        weights_location = checkpoint.directory
        source = format_provenance(source, checkpoint)
    elif weights_source:
        source = Path(weights_source).name
    try:
        return build_encoder(spec, pretrained=weights_location), source
    except Exception as error:  # Keras raises a bare Exception for a failed download
        reason = str(error).strip().partition("\n")[0]
        raise CaptiondError(
            ErrorCode.MODEL_UNAVAILABLE,
            f"The weights of {spec.kind} could not be loaded: {reason.rstrip('.')}. "
            "Set --encoder-weights to a copy of them.",
        ) from error


class FeatureStore:
    """Features by image digest and augmentation view. View 0 is the unmodified image."""

    def __init__(self, encoder: Any, spec: EncoderSpec, settings: Settings) -> None:
        hasher = hashlib.sha256(f"{BUILD_VERSION}{spec.model_dump_json()}".encode())
        for weight in encoder.weights:
            hasher.update(np.asarray(weight).tobytes())
        self.encoder_digest = hasher.hexdigest()[:24]
        self._cache = FeatureCache(f"{spec.kind}-{self.encoder_digest}", settings)
        self._encode_pixels = to_numpy_function(build_encoder_graph(encoder))
        self._resize_spec = build_resize_spec(spec.image_size)
        self._settings = settings

    def compute_features(
        self, examples: Mapping[str, Example], view_count: int, update_progress: ProgressCallback
    ) -> None:
        """Encode the first `view_count` views of `examples`, except those already cached."""
        uncached_views = [
            (digest, view_index)
            for digest, view_index in product(examples, range(view_count))
            if _build_cache_key(digest, view_index) not in self._cache
        ]
        completed_count = 0
        for batch in chunked(uncached_views, _ENCODER_BATCH_SIZE):
            pixels = [
                self._render_view(examples[digest], digest, view_index)
                for digest, view_index in batch
            ]
            batch_features = extract_features(self._encode_pixels, pixels)
            for (digest, view_index), features in zip(batch, batch_features, strict=True):
                self._cache[_build_cache_key(digest, view_index)] = features
            completed_count += len(batch)
            update_progress(completed_count, len(uncached_views), "")

    def load_view(self, digest: str, view_index: int) -> Array:
        return self._cache[_build_cache_key(digest, view_index)]

    def load_batch(self, digests: Sequence[str]) -> Array:
        """Return the float32 features of view 0 for `digests`."""
        return np.stack([self.load_view(digest, 0) for digest in digests]).astype(np.float32)

    def _render_view(self, example: Example, digest: str, view_index: int) -> Array:
        """Return the pixels, randomly cropped if `view_index` >= 2 and mirrored if it is odd."""
        image = load_image(example.source, self._resize_spec, self._settings).image
        if view_index >= 2:
            rng = random.Random(f"{digest}{view_index}")
            crop_size = image.width * rng.uniform(_MIN_CROP_SCALE, 1)
            left, top = (rng.uniform(0, image.width - crop_size) for _ in range(2))
            image = image.resize(image.size, box=(left, top, left + crop_size, top + crop_size))
        return np.asarray(
            image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if view_index % 2 else image
        )


def _build_cache_key(digest: str, view_index: int) -> str:
    return f"{digest}-{view_index}"
