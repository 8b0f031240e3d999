"""CLIPScore (Hessel et al. 2021), a reference-free metric. Requires the transformers extra."""

from collections.abc import Sequence

from PIL.Image import Image

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.checkpoints.hub import find_checkpoint
from captiond_core.inference.devices import selection
from captiond_core.settings import Settings

_SCORE_SCALE = 2.5
_CAPTION_PREFIX = "A photo depicts "


class ClipScorer:
    max_side_px = 768  # the CLIP processor does the final resize

    def __init__(self, model_name: str, settings: Settings) -> None:
        selection.require_extra("CLIPScore")
        from transformers import AutoModel

        from captiond_core.inference.models.transformers import loading

        checkpoint = find_checkpoint(model_name, settings)
        if checkpoint.read_config().get("model_type") != "clip":
            raise CaptiondError(
                ErrorCode.MODEL_UNAVAILABLE, f"The model {model_name} is not a CLIP model."
            )
        self.revision = checkpoint.revision
        device = loading.create_device(checkpoint, selection.resolve_device(settings.device))
        self._model = loading.load_model(AutoModel, checkpoint, device)
        self._processor = loading.load_processor(checkpoint)

    def score_captions(self, image: Image, captions: Sequence[str]) -> list[float]:
        inputs = self._processor(
            images=[image],
            text=[_CAPTION_PREFIX + caption for caption in captions],
            padding=True,
            truncation=True,
            max_length=self._model.config.text_config.max_position_embeddings,
            return_tensors="pt",
        )
        outputs = self._model(**inputs.to(self._model.device, self._model.dtype))
        cosines = outputs.text_embeds.float() @ outputs.image_embeds[0].float()
        return [_SCORE_SCALE * max(0.0, cosine) for cosine in cosines.tolist()]
