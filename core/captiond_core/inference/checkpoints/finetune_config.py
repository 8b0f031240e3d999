"""The section that `captiond finetune` adds to config.json, which sets generation defaults."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.schemas.options import MAX_TOKENS

CONFIG_KEY = "captiond"


class FinetuneConfig(BaseModel):
    format_version: Literal[1] = 1
    base: str
    caption_tokens: int = Field(ge=0, le=MAX_TOKENS)  # a limit that fits the training captions
    no_repeat_ngram: int | None = Field(ge=0)  # set if the default bans training captions

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self | None:
        """Return None if `checkpoint` is not fine-tuned."""
        fields = checkpoint.read_config().get(CONFIG_KEY)
        try:
            return None if fields is None else cls.model_validate(fields)
        except ValidationError as error:
            raise CaptiondError(
                ErrorCode.MODEL_UNAVAILABLE,
                f"The model in {checkpoint.directory} cannot be loaded: its config.json is "
                "corrupt, or is from a newer version of captiond.",
            ) from error

    @property
    def generation_defaults(self) -> dict[str, Any]:
        """Keyword arguments for `RunnerInfo`. A fine-tuned model has learned when to emit EOS."""
        return {
            "stops_on_eos": True,
            "caption_tokens": self.caption_tokens,
            "no_repeat_ngram": self.no_repeat_ngram,
        }


def get_generation_defaults(checkpoint: Checkpoint, **base_defaults: bool) -> dict[str, Any]:
    """Return the defaults of a fine-tuned `checkpoint`, or else `base_defaults`."""
    finetune_config = FinetuneConfig.from_checkpoint(checkpoint)
    return finetune_config.generation_defaults if finetune_config else base_defaults
