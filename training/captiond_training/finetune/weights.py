"""Selects the trainable weights of a stage, and saves the tuned model."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from captiond_core.inference.checkpoints.checkpoint import (
    AUXILIARY_FILE_PATTERNS,
    CONFIG_FILE,
    SHARD_INDEX_FILE,
)
from captiond_core.inference.checkpoints.export_files import EXPORT_REPORT
from captiond_core.inference.checkpoints.finetune_config import CONFIG_KEY, FinetuneConfig
from captiond_training.finetune.architectures import Module, Tensor, TrainableModel
from captiond_training.finetune.recipe import EncoderStage, LoraStage, Stage, UpperEncoderStage


class ModelWeights:
    def __init__(self, model: TrainableModel, lora_stage: LoraStage | None) -> None:
        self._model = model
        self._peft_model = None
        if lora_stage and lora_stage.epochs:
            self._peft_model = _add_lora_adapters(model.decoder_modules[0], lora_stage)
            if model.compute_dtype == torch.bfloat16:  # avoids a weight cast at every step
                _cast_to_bfloat16(
                    weight
                    for weight in model.module.parameters()
                    if weight.ndim == 2 and not weight.requires_grad
                )
        if not model.device.is_gpu:  # fused attention has a slow backward pass on a CPU
            model.decoder_modules[0].set_attn_implementation("eager")
        self.parameters: dict[str, Tensor] = dict(model.module.named_parameters())

    def unfreeze_stage(self, stage: Stage) -> dict[str, float]:
        """Make only the weights of `stage` trainable, and return their learning rates by name."""
        model = self._model
        learning_rates = {}
        if isinstance(stage, EncoderStage):
            modules = [model.module]
            if isinstance(stage, UpperEncoderStage):
                modules = [*model.encoder_blocks[-stage.blocks :], *model.encoder_output_modules]
            learning_rates = dict.fromkeys(self._get_parameter_names(modules), stage.encoder_rate)
        for name in self._get_parameter_names(model.decoder_modules):
            if ".lora_" in name or not isinstance(stage, LoraStage):
                learning_rates[name] = stage.learning_rate
        for name, weight in self.parameters.items():
            weight.requires_grad_(name in learning_rates)
        return learning_rates

    def save_pretrained(self, directory: Path, *, config: FinetuneConfig) -> None:
        """Merge any LoRA adapters, and write the model in the file layout of its base."""
        if self._peft_model is not None:
            self._peft_model.float().merge_and_unload()
        _cast_to_bfloat16(self._model.module.requires_grad_(False).cpu().parameters())
        self._model.module.save_pretrained(directory)
        checkpoint = self._model.checkpoint
        for pattern in AUXILIARY_FILE_PATTERNS:
            for path in checkpoint.directory.glob(pattern):
                if path.suffix != ".onnx" and path.name not in {SHARD_INDEX_FILE, EXPORT_REPORT}:
                    shutil.copyfile(path, directory / path.name)
        model_config = checkpoint.read_config() | {CONFIG_KEY: config.model_dump()}
        (directory / CONFIG_FILE).write_text(json.dumps(model_config, indent=2) + "\n")

    def _get_parameter_names(self, modules: list[Module]) -> list[str]:
        weight_ids = {id(weight) for module in modules for weight in module.parameters()}
        return [name for name, weight in self.parameters.items() if id(weight) in weight_ids]


def _cast_to_bfloat16(weights: Iterable[Tensor]) -> None:
    """Cast only the `weights` that convert losslessly, since rounding would erase small updates."""
    for weight in weights:
        rounded_weight = weight.bfloat16()
        if torch.equal(rounded_weight, weight):
            weight.data = rounded_weight


def _add_lora_adapters(transformer: Module, lora_stage: LoraStage) -> Any:
    linear_layers = {
        name: module
        for name, module in transformer.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    }
    config = peft.LoraConfig(
        r=lora_stage.rank,
        lora_alpha=2 * lora_stage.rank,
        lora_dropout=lora_stage.dropout,
        target_modules=list(linear_layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear_layers.values()),
    )
    peft_model = peft.get_peft_model(transformer, config)
    for module in transformer.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            # Otherwise peft casts each layer's input to float32, and autocast casts it back.
            module.cast_input_dtype_enabled = False
    return peft_model
