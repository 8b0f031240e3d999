"""Selection of the frame that represents an animation."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from captiond_core.images.digest import PixelHasher

# These limits bound the frame scan, and are part of the definition of the pixel digest.
_MAX_FRAMES = 1000
_MAX_TOTAL_PIXELS = 2**27

_SAMPLE_SIZE = (128, 128)
_MAX_BLANK_CONTRAST = 6
_MIN_RELATIVE_CONTRAST = 0.1
_MIN_RELATIVE_DETAIL = 0.85
_MIN_REPLACEMENT_DETAIL = 0.95
_MIN_RELATIVE_SHOT_DURATION = 0.1
_MIN_SHOT_CORRELATION = 0.4
_MAX_UNCHANGED_DIFFERENCE = 6  # on a scale of 0 to 255
_MIN_SAME_IMAGE_CORRELATION = 0.9
# Browsers replace a frame duration of at most 10 ms with 100 ms.
_MAX_IGNORED_DURATION_MS = 10
_DEFAULT_DURATION_MS = 100


@dataclass(frozen=True, eq=False)
class _FrameStats:
    index: int
    duration_ms: float
    contrast: float  # the sum of the channels' standard deviations
    detail: float  # the mean gradient, which both a fade and a wipe reduce
    thumbnail: NDArray[np.float32]  # of the shape (channels, height, width)

    def compute_correlation(self, other_frame: "_FrameStats") -> float:
        own_pixels, other_pixels = (
            (thumbnail - thumbnail.mean(axis=(1, 2), keepdims=True)).ravel()
            for thumbnail in (self.thumbnail, other_frame.thumbnail)
        )
        return float(
            own_pixels
            @ other_pixels
            / (np.linalg.norm(own_pixels) * np.linalg.norm(other_pixels) or 1)
        )

    def is_cut_from(self, previous_frame: "_FrameStats") -> bool:
        # Frames of a wipe transition can have a low correlation, but few changed pixels.
        differences = np.abs(self.thumbnail - previous_frame.thumbnail).max(axis=0)
        return (
            self.compute_correlation(previous_frame) < _MIN_SHOT_CORRELATION
            and float(np.median(differences)) > _MAX_UNCHANGED_DIFFERENCE
        )


def select_frame(frames: Iterable[tuple[int, Image.Image]]) -> tuple[int, str]:
    """Select the first frame that is not blank, a brief shot or part of a transition.

    `frames` yields indexes and frames. Returns the selected index and the pixel digest.
    """
    hasher = PixelHasher()
    scanned_frames: list[_FrameStats] = []
    frame_count = 0
    try:
        for index, frame in frames:
            hasher.add_image(frame)
            scanned_frames.append(_measure_frame(frame, index, index_step=index + 1 - frame_count))
            frame_count = index + 1
            total_pixels = frame_count * frame.width * frame.height
            if frame_count >= _MAX_FRAMES or total_pixels >= _MAX_TOTAL_PIXELS:
                break
    except (EOFError, OSError, SyntaxError, ValueError, RuntimeError, IndexError):
        # A corrupt frame ends the scan. Re-raise only if all earlier frames are blank.
        if all(stats.contrast < _MAX_BLANK_CONTRAST for stats in scanned_frames):
            raise
    return _select_frame_in_shot(_select_shot(scanned_frames)).index, hasher.hexdigest()


def _measure_frame(frame: Image.Image, index: int, *, index_step: int) -> _FrameStats:
    """`index_step` is the number of frames that `frame` represents, if the reader skips some."""
    duration_ms = frame.info.get("duration", 0)
    if duration_ms <= _MAX_IGNORED_DURATION_MS:
        duration_ms = _DEFAULT_DURATION_MS
    sample = frame.resize(_SAMPLE_SIZE, Image.Resampling.NEAREST).convert("RGBA").convert("RGBa")
    # Averaging removes dithering, which would count as detail.
    channels = np.array(sample.reduce(4).split(), np.float32)
    gradients = [np.abs(np.diff(channels, axis=axis)).sum(axis=0) for axis in (1, 2)]
    # The square root limits the weight of one sharp edge, as in a wipe transition.
    detail = sum(float(np.sqrt(gradient).mean()) ** 2 for gradient in gradients)
    contrast = float(channels.std(axis=(1, 2)).sum())
    return _FrameStats(index, duration_ms * index_step, contrast, detail, channels)


def _select_shot(frames: list[_FrameStats]) -> list[_FrameStats]:
    """Split the non-blank `frames` at cuts, and return the first shot that is not brief."""
    min_contrast = _MIN_RELATIVE_CONTRAST * max(frame.contrast for frame in frames)
    shots: list[list[_FrameStats]] = []
    for frame in frames:
        if frame.contrast < min_contrast:
            continue
        if not shots or frame.is_cut_from(shots[-1][-1]):
            shots.append([])
        shots[-1].append(frame)
    min_duration_ms = _MIN_RELATIVE_SHOT_DURATION * max(map(_sum_durations, shots))
    return next(shot for shot in shots if _sum_durations(shot) >= min_duration_ms)


def _select_frame_in_shot(shot: list[_FrameStats]) -> _FrameStats:
    first_frame = shot[0]
    more_detailed_frames = [
        frame for frame in shot if _MIN_RELATIVE_DETAIL * frame.detail > first_frame.detail
    ]
    candidates = shot
    if _sum_durations(more_detailed_frames) < _sum_durations(shot) / 2:
        # `first_frame` is representative, so only a more detailed copy of it may replace it.
        candidates = [first_frame]
        candidates += [
            frame
            for frame in more_detailed_frames
            if frame.compute_correlation(first_frame) >= _MIN_SAME_IMAGE_CORRELATION
        ]
    min_detail = _MIN_REPLACEMENT_DETAIL * max(frame.detail for frame in candidates)
    candidates = [frame for frame in candidates if frame.detail >= min_detail]
    # Prefer a high `duration_ms`: the last frame of a transition is often displayed longest.
    min_duration_ms = max(frame.duration_ms for frame in candidates) / 2
    return next(frame for frame in candidates if frame.duration_ms >= min_duration_ms)


def _sum_durations(frames: list[_FrameStats]) -> float:
    return sum(frame.duration_ms for frame in frames)
