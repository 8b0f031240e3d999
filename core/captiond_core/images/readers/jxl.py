"""JPEG XL, through libjxl."""

from collections.abc import Iterator
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from captiond_core.images.animation import select_frame
from captiond_core.images.digest import hash_samples
from captiond_core.images.raster import Raster, ReadOptions
from captiond_core.images.readers.jxl_header import Header, parse_header
from captiond_core.images.samples import SampleFormat


def read_raster(content: bytes, options: ReadOptions) -> Raster:
    header = parse_header(content)
    # libjxl stores every channel as float32.
    options.check_size(*header.size, bytes_per_pixel=4 * header.channel_count)
    frame = _decode_frame(content, 0)
    sample_format = _get_sample_format(frame, header)
    if header.is_animated:
        frame_index, pixel_digest = select_frame(_iterate_frames(content, header, frame))
        frame = _decode_frame(content, frame_index)
    else:
        pixel_digest = hash_samples(_interleave_channels(frame, header))
    samples = _interleave_channels(frame, header)
    return Raster(
        header.size,
        lambda top, bottom: sample_format.to_image(samples[top:bottom]),
        header.alpha_index is not None,
        pixel_digest,
        cicp=header.cicp,
        orientation=header.orientation,
    )


def _decode_frame(content: bytes, index: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
    return imagecodecs.jpegxl_decode(content, index, keeporientation=True, out=out)


def _iterate_frames(
    content: bytes, header: Header, first_frame: NDArray[Any]
) -> Iterator[tuple[int, Image.Image]]:
    """Yield frames at increasing intervals, as each call decodes from the start of the file."""
    sample_format = _get_sample_format(first_frame, header)
    # Past the last frame, imagecodecs raises no error and leaves `out` unchanged.
    sentinel = np.resize(np.arange(251, dtype=first_frame.dtype), first_frame.shape)
    index = 0
    frame = first_frame
    while not np.array_equal(frame, sentinel):
        yield index, sample_format.to_image(_interleave_channels(frame, header))
        index = max(index + 1, index * 3 // 2)
        frame = _decode_frame(content, index, out=sentinel.copy())


def _interleave_channels(frame: NDArray[Any], header: Header) -> NDArray[Any]:
    """Return `frame` in HWC order: imagecodecs returns CHW for a non-alpha extra channel."""
    if frame.shape[1::-1] == header.size:
        return np.atleast_3d(frame)
    return np.moveaxis(frame, 0, -1)


def _get_sample_format(frame: NDArray[Any], header: Header) -> SampleFormat:
    max_value = 1 if frame.dtype.kind == "f" else 2**header.bit_depth - 1
    return SampleFormat(
        "L" if header.is_gray else "RGB",
        (0, max_value),
        alpha_index=header.alpha_index,
        max_alpha=max_value,
        is_linear=header.is_linear,
    )
