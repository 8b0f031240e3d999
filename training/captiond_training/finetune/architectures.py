"""The architectures that can be fine-tuned, behind one encoder and decoder interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.images.decode import DecodedImage, ResizeSpec
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.devices.cpu import CpuClass, count_usable_cores, detect_cpu_class
from captiond_core.inference.devices.cuda import Device
from captiond_core.inference.models.smolvlm import config as smolvlm
from captiond_core.inference.models.smolvlm.onnx_runner import SmolVlmOnnxRunner
from captiond_core.inference.models.smolvlm.prompts import END_OF_UTTERANCE, SmolVlmProcessor
from captiond_core.inference.models.transformers import loading
from captiond_core.inference.models.vit_gpt2 import config as vit_gpt2
from captiond_core.inference.onnx.build_config import BUILD_VERSION, BuildConfig
from captiond_core.inference.onnx.quantization import build_rotation
from captiond_core.inference.runner import ModelInput
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings

Tensor = Any
Module = Any


class TrainableModel(ABC):
    """A model with float32 weights, which computes in bfloat16 if the hardware supports it."""

    default_recipe: str
    resize_spec: ResizeSpec
    prompt_ids: list[int]
    eos_token_id: int
    decoder_modules: list[Module]  # the transformer is first, and the LM head is last
    encoder_blocks: Sequence[Module]
    encoder_output_modules: list[Module]  # between `encoder_blocks` and the decoder

    def __init__(self, checkpoint: Checkpoint, device: str, settings: Settings) -> None:
        self.checkpoint = checkpoint
        self.device = Device(device)
        if self.device.is_gpu:
            supports_bfloat16 = self.device.dtype == torch.bfloat16
        else:
            supports_bfloat16 = detect_cpu_class() is CpuClass.X86_BF16
        self.compute_dtype = torch.bfloat16 if supports_bfloat16 else torch.float32
        self.device.dtype = torch.float32
        self.module = loading.load_model(AutoModelForImageTextToText, checkpoint, self.device)
        self.tokenizer = checkpoint.load_tokenizer()
        self.tokenizer.encode_special_tokens = True  # tokenize "<image>" in a caption as plain text
        self.precision = str(self.compute_dtype).removeprefix("torch.")
        self.encoder_build = f"{self.precision}-v{BUILD_VERSION}"  # part of the cache key

    def enable_autocast(self) -> Any:
        """Return a context manager in which operations run in `compute_dtype`."""
        device_type = self.device.name.partition(":")[0]
        return torch.autocast(device_type, torch.bfloat16, self.compute_dtype == torch.bfloat16)

    def to_tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.device.name)

    def tokenize_caption(self, caption: str) -> list[int]:
        return list(self.tokenizer.encode(caption, add_special_tokens=False).ids)

    def encode_frozen_image(self, image: DecodedImage) -> Any:
        """Return the embeddings of `image` as a NumPy array, computed without gradients."""
        with torch.no_grad(), self.enable_autocast():
            return self.encode_images([image])[0].float().cpu().numpy()

    @abstractmethod
    def encode_images(self, images: Sequence[DecodedImage]) -> Tensor: ...

    @abstractmethod
    def run_decoder(self, image_embeds: Tensor, input_ids: Tensor, **kwargs: Any) -> Any:
        """Return the transformer's output, without applying the LM head."""


class TrainableSmolVlm(TrainableModel):
    default_recipe = "lora"

    def __init__(self, checkpoint: Checkpoint, device: str, settings: Settings) -> None:
        self._config = config = smolvlm.SmolVlmConfig.from_checkpoint(checkpoint)
        super().__init__(checkpoint, device, settings)
        processor = SmolVlmProcessor(checkpoint, config)
        self.resize_spec = processor.get_resize_spec(Options())
        image_size = config.vision_config.image_size
        blank_image = DecodedImage(
            Image.new("RGB", (image_size, image_size)), image_size, image_size
        )
        self.prompt_ids = processor.build_prompt(ModelInput(blank_image, Options()))
        self.eos_token_id = self.tokenizer.token_to_id(END_OF_UTTERANCE)
        backbone = self.module.model
        self.decoder_modules = [backbone.text_model, self.module.lm_head]
        self.encoder_blocks = backbone.vision_model.encoder.layers
        self.encoder_output_modules = [backbone.vision_model.post_layernorm, backbone.connector]
        self._onnx_runner = None
        if not self.device.is_gpu:  # the int8 encoder is twice as fast, and is used in serving
            build_config = BuildConfig.from_host_cpu()
            self._onnx_runner = SmolVlmOnnxRunner(
                checkpoint,
                build_config=build_config,
                cache_dir=settings.cache_dir,
                thread_count=settings.threads or count_usable_cores(),
            )
            rotation = build_rotation(config.text_config.hidden_size)
            self._inverse_rotation = self.to_tensor(rotation.T).float()
            self.encoder_build = build_config.name

    def tokenize_caption(self, caption: str) -> list[int]:
        return super().tokenize_caption(f" {caption}")

    def encode_frozen_image(self, image: DecodedImage) -> Any:
        if self._onnx_runner is None:
            return super().encode_frozen_image(image)
        rotated_embeds = self.to_tensor(self._onnx_runner.encode_images([image])[0])
        return (rotated_embeds @ self._inverse_rotation).numpy()

    def encode_images(self, images: Sequence[DecodedImage]) -> Tensor:
        pixels = self.to_tensor(np.stack([image.pixels for image in images])).permute(0, 3, 1, 2)
        patch_embeds = self.module.model.vision_model(pixels / 127.5 - 1).last_hidden_state
        return self.module.model.connector(patch_embeds)

    def run_decoder(self, image_embeds: Tensor, input_ids: Tensor, **kwargs: Any) -> Any:
        text_model = self.decoder_modules[0]
        embeds = text_model.get_input_embeddings()(input_ids)
        if kwargs.get("cache") is None:
            start_index = self.prompt_ids.index(self._config.image_token_id)
            end_index = start_index + image_embeds.shape[1]
            embeds = torch.cat(
                [embeds[:, :start_index], image_embeds.to(embeds.dtype), embeds[:, end_index:]], 1
            )
        return text_model(inputs_embeds=embeds, **kwargs)


class TrainableVitGpt2(TrainableModel):
    default_recipe = "staged"
    resize_spec = vit_gpt2.RESIZE_SPEC

    def __init__(self, checkpoint: Checkpoint, device: str, settings: Settings) -> None:
        self._config = config = vit_gpt2.VitGpt2Config.from_checkpoint(checkpoint)
        super().__init__(checkpoint, device, settings)
        self.prompt_ids = [config.start_token_id]
        self.eos_token_id = config.eos_token_id
        self._projection = getattr(self.module, "enc_to_dec_proj", torch.nn.Identity())
        decoder = self.module.decoder
        self.decoder_modules = [decoder.transformer, self._projection, decoder.lm_head]
        self.encoder_blocks = self.module.encoder.layers
        self.encoder_output_modules = [self.module.encoder.layernorm]

    def encode_images(self, images: Sequence[DecodedImage]) -> Tensor:
        pixels = np.stack([self._config.compute_pixel_values(image) for image in images])
        return self.module.encoder(self.to_tensor(pixels)).last_hidden_state

    def run_decoder(self, image_embeds: Tensor, input_ids: Tensor, **kwargs: Any) -> Any:
        encoder_states = self._projection(image_embeds)
        return self.decoder_modules[0](input_ids, encoder_hidden_states=encoder_states, **kwargs)


def get_model_class(checkpoint: Checkpoint) -> type[TrainableModel]:
    model_type = checkpoint.read_config().get("model_type")
    if model_type in smolvlm.MODEL_TYPES:
        return TrainableSmolVlm
    if model_type == vit_gpt2.MODEL_TYPE:
        return TrainableVitGpt2
    raise CaptiondError(
        ErrorCode.INVALID_REQUEST,
        f"Only SmolVLM and ViT-GPT-2 can be fine-tuned, but model_type is {model_type!r}.",
        field="--model",
    )
