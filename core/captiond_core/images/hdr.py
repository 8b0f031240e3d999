"""Tone mapping of PQ and HLG images (ITU-R BT.2100) to sRGB."""

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

_PQ = 16
_HLG = 18
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_PEAK_PERCENTILE = 99.5
_LUT_SIZE = 52  # a node at every fifth 8-bit value
_BT2020_LUMINANCE = (0.2627, 0.6780, 0.0593)
_BT2020_TO_SRGB = (
    (1.6605, -0.5876, -0.0728),
    (-0.1246, 1.1329, -0.0083),
    (-0.0182, -0.1006, 1.1187),
)
_P3_TO_SRGB = ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983))
_GAMUT_MATRICES = {9: _BT2020_TO_SRGB, 11: _P3_TO_SRGB, 12: _P3_TO_SRGB}
_ICC_TAG_TABLE_OFFSET = 132


class Cicp(NamedTuple):
    """A color space, as code points of ITU-T H.273."""

    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in {_PQ, _HLG}


def read_icc_cicp(icc_profile: object) -> Cicp | None:
    """Return the `cicp` tag, with which an ICC profile declares PQ or HLG."""
    if not isinstance(icc_profile, bytes):
        return None
    tag_count = int.from_bytes(icc_profile[_ICC_TAG_TABLE_OFFSET - 4 : _ICC_TAG_TABLE_OFFSET])
    tag_table = icc_profile[_ICC_TAG_TABLE_OFFSET : _ICC_TAG_TABLE_OFFSET + 12 * tag_count]
    if len(tag_table) % 12:
        return None
    for signature, offset, _ in struct.iter_unpack(">4sII", tag_table):
        if signature == b"cicp" and offset + 10 <= len(icc_profile):
            return Cicp(icc_profile[offset + 8], icc_profile[offset + 9])
    return None


def apply_tone_mapping(image: Image.Image, cicp: Cicp) -> Image.Image:
    """Apply the extended Reinhard curve, the identity if no pixel exceeds SDR white."""
    image = image.convert("RGB")
    peak_brightness = _estimate_peak_brightness(image, cicp)
    blue, green, red = np.meshgrid(*[np.linspace(0, 1, _LUT_SIZE)] * 3, indexing="ij")
    linear_rgb = _linearize_signal(np.stack([red, green, blue], axis=-1), cicp)
    brightness = linear_rgb.max(axis=-1, keepdims=True)
    lookup_table = encode_srgb(
        linear_rgb * (1 + brightness / peak_brightness**2) / (1 + brightness)
    )
    return image.filter(ImageFilter.Color3DLUT(_LUT_SIZE, lookup_table.astype(np.float32)))


def encode_srgb(linear_rgb: NDArray[Any]) -> NDArray[Any]:
    """Apply the sRGB transfer function to linear values, clipped to 0..1."""
    linear_rgb = np.clip(linear_rgb, 0, 1)
    gamma_encoded_rgb = 1.055 * linear_rgb ** (1 / 2.4) - 0.055
    return np.asarray(np.where(linear_rgb <= 0.0031308, 12.92 * linear_rgb, gamma_encoded_rgb))


def _estimate_peak_brightness(image: Image.Image, cicp: Cicp) -> float:
    pixels = np.asarray(image.resize((128, 128), Image.Resampling.NEAREST)).reshape(-1, 3)
    pixels = pixels[pixels.min(axis=1) < 255]  # 255 is the background of a transparent image
    if not len(pixels):
        return 1
    brightness = _linearize_signal(pixels / 255, cicp).max(axis=1)
    return max(1, float(np.percentile(brightness, _PEAK_PERCENTILE)))


def _linearize_signal(signal: NDArray[Any], cicp: Cicp) -> NDArray[Any]:
    """Return linear light in sRGB primaries, where 1 is the reference white."""
    nits = _decode_pq(signal) if cicp.transfer == _PQ else _decode_hlg(signal)
    if cicp.primaries in _GAMUT_MATRICES:
        nits = nits @ np.transpose(_GAMUT_MATRICES[cicp.primaries])
    return np.asarray(np.clip(nits / _REFERENCE_WHITE_NITS, 0, None))


def _decode_pq(signal: NDArray[Any]) -> NDArray[Any]:
    power = signal ** (1 / 78.84375)
    ratio = np.clip(power - 0.8359375, 0, None) / (18.8515625 - 18.6875 * power)
    return np.asarray(10_000 * ratio ** (1 / 0.1593017578125))


def _decode_hlg(signal: NDArray[Any]) -> NDArray[Any]:
    """Return nits for the nominal display of 1,000 nits, whose system gamma is 1.2."""
    highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene_light = np.where(signal <= 0.5, signal**2 / 3, highlights)
    return np.asarray(1000 * scene_light * (scene_light @ _BT2020_LUMINANCE)[..., None] ** 0.2)
