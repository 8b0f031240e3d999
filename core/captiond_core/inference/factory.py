"""Selects the runner for a checkpoint and a device. Runners are imported lazily."""

from captiond_core.disk_space import translate_disk_full_errors
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.checkpoints.export_files import EXPORT_REPORT, VIT_GRAPH
from captiond_core.inference.checkpoints.hub import find_checkpoint
from captiond_core.inference.devices import selection
from captiond_core.inference.devices.cpu import count_usable_cores
from captiond_core.inference.models.encoder_decoder import manifest
from captiond_core.inference.models.smolvlm.config import MODEL_TYPES
from captiond_core.inference.onnx.build_config import BuildConfig
from captiond_core.inference.runner import ModelRunner
from captiond_core.settings import Settings


def load_runner(settings: Settings, *, use_exported_graphs: bool = True) -> ModelRunner:
    """With `use_exported_graphs=False`, a ViT-GPT-2's exported ONNX graphs are ignored."""
    if settings.device != "auto":
        selection.list_devices(settings.device)  # raise for a missing device before downloading
    checkpoint = find_checkpoint(settings.model, settings)
    return create_runner(checkpoint, settings, use_exported_graphs=use_exported_graphs)


def create_runner(
    checkpoint: Checkpoint, settings: Settings, *, use_exported_graphs: bool = True
) -> ModelRunner:
    model_type = checkpoint.read_config().get("model_type")
    thread_count = settings.threads or count_usable_cores()
    if model_type == manifest.MODEL_TYPE:
        from captiond_core.inference.models.encoder_decoder.loading import (
            load_encoder_decoder_runner,
        )

        return load_encoder_decoder_runner(checkpoint, settings.device, thread_count=thread_count)
    device = selection.resolve_device(settings.device)
    if model_type in MODEL_TYPES and device == "cpu":
        from captiond_core.inference.models.smolvlm.onnx_runner import SmolVlmOnnxRunner

        build_config = BuildConfig.from_host_cpu()
        cache_dir = settings.cache_dir
        with translate_disk_full_errors(cache_dir, "CAPTIOND_CACHE_DIR"):
            return SmolVlmOnnxRunner(
                checkpoint,
                build_config=build_config,
                cache_dir=cache_dir,
                thread_count=thread_count,
            )

    is_exported = all(
        (checkpoint.directory / name).is_file() for name in (EXPORT_REPORT, VIT_GRAPH)
    )
    if is_exported and use_exported_graphs and device == "cpu":
        from captiond_core.inference.models.vit_gpt2.runner import VitGpt2Runner

        return VitGpt2Runner(checkpoint, checkpoint.directory, thread_count=thread_count)

    selection.require_extra(f"The model {settings.model}, whose model_type is {model_type!r},")
    import torch

    torch.set_num_threads(thread_count)
    if model_type in MODEL_TYPES:
        from captiond_core.inference.models.smolvlm.torch_runner import SmolVlmTorchRunner

        return SmolVlmTorchRunner(checkpoint, device)
    from captiond_core.inference.models.transformers.runner import TransformersRunner

    return TransformersRunner(checkpoint, device)
