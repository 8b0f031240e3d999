"""SVG, rendered in a child process, as a small file can need unbounded time and memory."""

import io
import json
import subprocess
import sys
from dataclasses import replace

from PIL import Image

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.images.digest import hash_bytes
from captiond_core.images.raster import Raster, ReadOptions
from captiond_core.images.readers import pillow

CPU_LIMIT_S = 10
MEMORY_LIMIT_BYTES = 2**30
_WALL_TIMEOUT_S = 60


def read_raster(content: bytes, options: ReadOptions) -> Raster:
    header_line, _, png = _run_renderer(content).partition(b"\n")
    header = json.loads(header_line)
    if "error" in header:
        raise ValueError(header["error"])
    image = Image.open(io.BytesIO(png), formats=["PNG"])
    image.load()
    width, height = header["declared_size"] or image.size
    # The declared size is never allocated, so a size above the limit is not an error.
    if width * height > options.limit_px:
        width, height = image.size
    options.check_size(width, height)
    _check_visible_content(image, has_external_image=header["has_external_image"])
    return replace(pillow.to_raster(image, hash_bytes(content)), original_size=(width, height))


def _check_visible_content(image: Image.Image, *, has_external_image: bool) -> None:
    if has_external_image and image.getcolors(maxcolors=1):
        raise CaptiondError(
            ErrorCode.UNDECODABLE_IMAGE,
            "The SVG file's only content is an external image, which is not loaded. "
            "Embed it as a data: URL, or caption that image.",
        )
    if image.getbbox() is None:
        raise CaptiondError(
            ErrorCode.UNDECODABLE_IMAGE,
            "The SVG file renders no visible pixels. External references, unused symbols, "
            "scripts and foreignObject elements are not rendered.",
        )


def _run_renderer(content: bytes) -> bytes:
    # -P keeps the working directory, which may contain the user's files, out of sys.path.
    command = [sys.executable, "-P", "-m", f"{__package__}.svg_renderer"]
    limits = [str(CPU_LIMIT_S), str(MEMORY_LIMIT_BYTES)]
    try:
        return subprocess.run(
            command + limits,
            input=content,
            capture_output=True,
            timeout=_WALL_TIMEOUT_S,
            check=True,
        ).stdout
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        raise CaptiondError(
            ErrorCode.UNDECODABLE_IMAGE,
            f"The SVG file could not be rendered within {CPU_LIMIT_S} s of CPU time and "
            f"{MEMORY_LIMIT_BYTES // 2**20} MiB of memory.",
        ) from error
