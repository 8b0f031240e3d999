"""Conversion of sample arrays of any numeric type to 8-bit images."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from captiond_core.images.color import convert_to_srgb
from captiond_core.images.hdr import encode_srgb

NEARLY_BLACK_FRACTION = 1 / 8  # of the range from black to white
_COMMON_NO_DATA_VALUES = (-99999, -32768, -32767, -9999)
_MAX_MAGNITUDE = 1e30  # GIS software writes the limits of float32 as no-data values
_RANGE_SAMPLE_COUNT = 2**20
_MIN_DISTINCT_VALUES = 16
_MAX_RELATIVE_NOISE = 0.15  # pure Gaussian noise measures 0.29
_HIGHLIGHT_HEADROOM = 1.1


@dataclass(frozen=True)
class SampleFormat:
    """The interpretation of an array of the shape (height, width, channels)."""

    mode: str  # Pillow's name for the leading channels: L, RGB, CMYK or LAB
    value_range: tuple[float, float]  # the values that become 0 and 255
    alpha_index: int | None = None
    max_alpha: float = 1
    is_premultiplied: bool = False
    is_linear: bool = False
    icc_profile: object = None

    def to_image(self, samples: NDArray[Any]) -> Image.Image:
        """Return L, LA, RGB or RGBA, with `icc_profile` applied."""
        channels = _normalize_samples(
            samples[..., : Image.getmodebands(self.mode)], self.value_range
        )
        alpha = None
        if self.alpha_index is not None:
            alpha = _normalize_samples(samples[..., self.alpha_index], (0, self.max_alpha))
            if self.is_premultiplied:
                channels = np.clip(channels / np.maximum(alpha, 1e-6)[..., None], 0, 1)
        if self.is_linear:
            channels = encode_srgb(channels)
        image = _quantize_to_image(channels, self.mode)
        if self.mode != "L" or self.icc_profile:
            image = convert_to_srgb(image, self.icc_profile)
        if alpha is not None:
            image.putalpha(_quantize_to_image(alpha, "L"))
        return image


def estimate_range(
    samples: NDArray[Any], no_data_value: float | None = None
) -> tuple[float, float]:
    """Return the black and white levels of `samples`, excluding no-data values and highlights."""
    samples = _subsample_array(samples)
    min_value, max_value = _find_valid_range(samples, no_data_value)
    if samples.dtype.kind == "f" and 0 <= min_value <= max_value <= 1:
        return 0, 1
    return min_value, _estimate_white_level(samples, min_value, max_value)


def estimate_unsigned_range(samples: NDArray[Any], max_value: float) -> tuple[float, float]:
    """Return (0, `max_value`), or the range of `samples` if they are all nearly black."""
    if max_value > 255:  # 16-bit files often store 12-bit data
        min_sample, max_sample = _find_valid_range(
            _subsample_array(samples), no_data_value=max_value
        )
        if min_sample < max_sample <= NEARLY_BLACK_FRACTION * max_value:
            return min_sample, max_sample
    return 0, max_value


def _subsample_array(samples: NDArray[Any]) -> NDArray[Any]:
    step = max(1, round((samples.size / _RANGE_SAMPLE_COUNT) ** 0.5))
    return samples[::step, ::step]


def _find_valid_range(samples: NDArray[Any], no_data_value: float | None) -> tuple[float, float]:
    with np.errstate(invalid="ignore"):  # casting a signaling NaN would warn
        values = np.unique(samples).astype(np.float64)
    values = values[np.abs(values) < _MAX_MAGNITUDE]  # also false for NaN
    valid_values = values[~np.isin(values, _COMMON_NO_DATA_VALUES) & (values != no_data_value)]
    if len(valid_values) > 1:
        values = valid_values
    if len(values) >= _MIN_DISTINCT_VALUES:
        # Drop undeclared no-data values: those more than one range width outside the bounds.
        lower_bound, upper_bound = values[2], values[-3]
        values = values[
            (values >= 2 * lower_bound - upper_bound) & (values <= 2 * upper_bound - lower_bound)
        ]
    if not len(values):
        return 0, 1
    return float(values[0]), float(values[-1])


def _estimate_white_level(samples: NDArray[Any], min_value: float, max_value: float) -> float:
    """Return `max_value`, unless the darkest 95% of the samples would then be nearly black."""
    with np.errstate(invalid="ignore"):
        values = np.moveaxis(samples, -1, 0).astype(np.float64)  # horizontal neighbors are adjacent
    values = values[(values >= min_value) & (values <= max_value)] - min_value
    if len(values) < _MIN_DISTINCT_VALUES:
        return max_value
    percentile_5, percentile_95 = np.percentile(values, [5, 95])
    if percentile_95 > NEARLY_BLACK_FRACTION * (max_value - min_value):
        return max_value
    # If the darkest 95% are constant or noise, only highlights have content: keep `max_value`.
    if np.median(np.abs(np.diff(values))) >= _MAX_RELATIVE_NOISE * (percentile_95 - percentile_5):
        return max_value
    return min_value + _HIGHLIGHT_HEADROOM * float(percentile_95)


def _normalize_samples(samples: NDArray[Any], value_range: tuple[float, float]) -> NDArray[Any]:
    black_level, white_level = value_range
    with np.errstate(over="ignore", invalid="ignore"):
        scaled_samples = (samples.astype(np.float64) - black_level) / (
            (white_level - black_level) or 1
        )
    return np.asarray(np.nan_to_num(scaled_samples.clip(0, 1, out=scaled_samples), copy=False))


def _quantize_to_image(channels: NDArray[Any], mode: str) -> Image.Image:
    height, width = channels.shape[:2]
    return Image.frombytes(
        mode, (width, height), np.round(channels * 255).astype(np.uint8).tobytes()
    )
