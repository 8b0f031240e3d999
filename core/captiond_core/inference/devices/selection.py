"""Resolution of `CAPTIOND_DEVICE` to devices. Only `auto` falls back to the CPU."""

import ctypes
import warnings
from functools import cache
from importlib.util import find_spec

import structlog

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.devices.gpu_support import (
    CudaReport,
    Gpu,
    GpuSupport,
    evaluate_gpu_support,
)

log = structlog.get_logger()

_DRIVER_LIBRARY = "libcuda.so.1"

_MODULES_BY_EXTRA = {
    "transformers": ("torch", "transformers", "peft"),
    "train": ("tensorflow", "keras_hub", "tf2onnx"),
}


def has_extra(extra: str) -> bool:
    return all(map(find_spec, _MODULES_BY_EXTRA[extra]))


def require_extra(feature: str, *, extra: str = "transformers") -> None:
    if not has_extra(extra):
        raise CaptiondError(
            ErrorCode.MODEL_UNAVAILABLE,
            f"{feature} needs the {extra} extra: `make install EXTRAS={extra}`, "
            f"or `pip install '.[{extra}]'`.",
        )


def list_devices(device: str) -> list[str]:
    """Return `cpu`, or each usable GPU as `cuda:N`. Log a warning if a GPU is skipped."""
    if device == "cpu":
        return ["cpu"]
    gpu_support = get_gpu_support()
    selected_devices = [
        name for name in gpu_support.usable_devices if device in {"auto", "cuda", name}
    ]
    if selected_devices or device == "auto":
        if warning := get_gpu_warning(device):
            _log_warning_once(warning)
        return selected_devices or ["cpu"]
    if has_driver() and find_spec("tensorflow") and not find_spec("torch"):
        return [device]  # for a TensorFlow model; `configure_device` validates it
    require_extra(f"The device {device}")
    if gpu_support.errors:
        reason = " ".join(gpu_support.errors)
    elif gpu_support.usable_devices:
        reason = f"the usable devices are {', '.join(gpu_support.usable_devices)}."
    elif has_driver():
        reason = "torch finds no GPU."
    else:
        reason = "this machine has no NVIDIA driver."
    raise CaptiondError(
        ErrorCode.BAD_CONFIGURATION, f"The device {device} cannot be used: {reason}"
    )


def resolve_device(device: str) -> str:
    return list_devices(device)[0]


def get_gpu_warning(device: str) -> str | None:
    """Return why `auto` or `cuda` skips a GPU of this machine, or None if none is skipped."""
    if device not in {"auto", "cuda"} or not (gpu_support := get_gpu_support()).errors:
        return None
    errors = " ".join(gpu_support.errors)
    if gpu_support.usable_devices:
        return f"Only {', '.join(gpu_support.usable_devices)} can be used. {errors}"
    if device == "cuda":
        return None  # `list_devices` raises
    return f"The model runs on the CPU. {errors} CAPTIOND_DEVICE=cpu turns this check off."


def get_gpu_support() -> GpuSupport:
    report = _read_cuda_report()
    return evaluate_gpu_support(report) if report else GpuSupport()


def has_driver() -> bool:
    try:
        return bool(ctypes.CDLL(_DRIVER_LIBRARY))
    except OSError:
        return False


def _read_cuda_report() -> CudaReport | None:
    if not (has_driver() and has_extra("transformers")):  # importing torch is slow
        return None
    import torch

    driver_version = ctypes.c_int()  # 1000 * major + 10 * minor
    ctypes.CDLL(_DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(driver_version))
    with warnings.catch_warnings(action="ignore"):  # torch warns about the same incompatibilities
        gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        gpus = [
            Gpu(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
            for index in range(gpu_count)
        ]
    return CudaReport(
        driver_cuda_version=divmod(driver_version.value // 10, 100),
        torch_cuda_version=torch.version.cuda,
        architectures=torch.cuda.get_arch_list(),
        gpus=gpus,
    )


@cache
def _log_warning_once(warning: str) -> None:
    log.warning(warning)
