"""Loading a worker's model with retries, and classifying failures as transient or permanent."""

import errno
import io
import sys
import time
from collections.abc import Callable

import structlog
from PIL import Image

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.captioner import Captioner
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings
from captiond_core.urls import mask_url_password

log = structlog.get_logger()

_FIRST_RETRY_DELAY_S = 2
_MAX_TRANSIENT_RETRY_DELAY_S = 30
_MAX_PERMANENT_RETRY_DELAY_S = 600  # finite, so that a repair needs no worker restart
_MAX_DETAIL_CHARS = 500
_TRANSIENT_ERRNOS = (errno.EAGAIN, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def load_model_with_retry(
    settings: Settings, *, on_failure: Callable[[str], None]
) -> tuple[Captioner, float]:
    """Return the loaded model and its seconds per image. Each distinct failure is logged once."""
    delay_s = _FIRST_RETRY_DELAY_S
    last_message = None
    while True:
        try:
            return _load_and_warm_up_model(settings)
        except BaseException as error:  # a panic in a Rust library is not an `Exception`
            is_transient = _is_transient(error)
            message = _describe_error(error, settings.model, is_transient=is_transient)
            if message != last_message:
                log.error(message, exc_info=not isinstance(error, CaptiondError))
                on_failure(message)
                last_message = message
        max_delay_s = _MAX_TRANSIENT_RETRY_DELAY_S if is_transient else _MAX_PERMANENT_RETRY_DELAY_S
        delay_s = min(delay_s, max_delay_s)
        time.sleep(delay_s)
        delay_s *= 2


def _load_and_warm_up_model(settings: Settings) -> tuple[Captioner, float]:
    """Load the model and caption a blank image, so that no request incurs cold-start latency."""
    captioner = Captioner.load(settings)
    png_buffer = io.BytesIO()
    Image.new("RGB", (1, 1)).save(png_buffer, "PNG")
    [(_, result)] = captioner.caption_images([(None, png_buffer.getvalue(), Options(max_tokens=4))])
    if isinstance(result, CaptiondError):
        raise result
    return captioner, result.inference_ms / 1000


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, CaptiondError):
        return error.retry_after_s is not None or error.code is ErrorCode.OUT_OF_MEMORY
    if isinstance(error, OSError):
        return error.errno in _TRANSIENT_ERRNOS
    # GPU out-of-memory errors are transient. torch is optional, so it is not imported here.
    gpu_error_type = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    return isinstance(error, (MemoryError, gpu_error_type))


def _describe_error(error: BaseException, model: str, *, is_transient: bool) -> str:
    message = str(error)
    if not isinstance(error, CaptiondError):
        detail = " ".join(message.split())[:_MAX_DETAIL_CHARS]
        message = f"The model {model} did not load. {type(error).__name__}: {detail}"
    retry_hint = "The error is transient." if is_transient else "The error is permanent."
    # `message` may contain the password in HF_ENDPOINT.
    return mask_url_password(f"{message.rstrip('.: ')}. {retry_hint}")
