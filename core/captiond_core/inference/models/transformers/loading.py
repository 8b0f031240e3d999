"""Loading a checkpoint with transformers, without network access, remote code or pickle."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import transformers
from transformers.dynamic_module_utils import resolve_trust_remote_code
from transformers.integrations import hub_kernels

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.devices.cuda import Device

_SAFE_LOAD_OPTIONS = {"local_files_only": True, "trust_remote_code": False}
_MAX_FLOAT32_WEIGHT_BYTES = 2 * 2**30  # on a CPU, float32 would double a larger model's memory


def _reject_hub_kernel(name: str, **_: object) -> NoReturn:
    raise ValueError(f"it needs the kernel {name} from the hub, and captiond runs no remote code.")


# `use_kernels=False` covers a model's layers. Other code checks this variable before it downloads
# a kernel, except for some quantizers (EETQ, FBGEMM, Metal) and architectures.
os.environ["USE_HUB_KERNELS"] = "NO"
hub_kernels.get_kernel_hub = _reject_hub_kernel

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def create_device(checkpoint: Checkpoint, device_name: str) -> Device:
    fits_in_float32 = checkpoint.weight_bytes <= _MAX_FLOAT32_WEIGHT_BYTES
    return Device(device_name, cpu_dtype=torch.float32 if fits_in_float32 else torch.bfloat16)


def load_model(auto_class: Any, checkpoint: Checkpoint, device: Device) -> Any:
    with _translate_load_errors(checkpoint):
        config = _load_config(checkpoint)
        has_remote_class = auto_class.__name__ in getattr(config, "auto_map", {})
        if type(config) not in auto_class._model_mapping and not has_remote_class:
            raise ValueError(f"model_type {config.model_type!r} does not generate captions.")
        model, loading_info = auto_class.from_pretrained(
            checkpoint.directory,
            dtype=device.dtype,
            use_safetensors=True,
            use_kernels=False,
            output_loading_info=True,
            **_SAFE_LOAD_OPTIONS,
        )
        # transformers creates a pooler for every ViT, but no decoder uses it.
        missing_keys = [key for key in loading_info["missing_keys"] if ".pooler." not in key]
        if missing_keys:
            raise ValueError(
                f"its weights have no {min(missing_keys)}, which would be initialized randomly."
            )
    return model.requires_grad_(False).to(device.name)


def load_processor(checkpoint: Checkpoint) -> Any:
    """Load the processor without its video processor, which would require torchvision."""
    with _translate_load_errors(checkpoint):
        base_class = transformers.PROCESSOR_MAPPING[type(_load_config(checkpoint))]
        attributes = [name for name in base_class.get_attributes() if name != "video_processor"]
        overrides = {"get_attributes": classmethod(lambda _: attributes)}
        processor_class: Any = type(base_class.__name__, (base_class,), overrides)
        return processor_class.from_pretrained(checkpoint.directory, **_SAFE_LOAD_OPTIONS)


def load_image_processor_and_tokenizer(checkpoint: Checkpoint) -> tuple[Any, Any]:
    directory = checkpoint.directory
    with _translate_load_errors(checkpoint):
        return (
            transformers.AutoImageProcessor.from_pretrained(directory, **_SAFE_LOAD_OPTIONS),
            transformers.AutoTokenizer.from_pretrained(directory, **_SAFE_LOAD_OPTIONS),
        )


def _load_config(checkpoint: Checkpoint) -> Any:
    return transformers.AutoConfig.from_pretrained(checkpoint.directory, **_SAFE_LOAD_OPTIONS)


@contextmanager
def _translate_load_errors(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        if _is_remote_code_error(error):
            reason = "it requires custom code, and captiond never runs a model's code."
        raise CaptiondError(
            ErrorCode.MODEL_UNAVAILABLE,
            f"The model in {checkpoint.directory} did not load: {reason}",
        ) from error


def _is_remote_code_error(error: Exception) -> bool:
    """transformers raises a generic `ValueError`, so identify `error` by its traceback."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is resolve_trust_remote_code.__code__ for frame, _ in frames)
