"""The config.json of a model from `captiond train`."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.schemas.options import MAX_BEAMS, MAX_TOKENS

MODEL_TYPE = "captiond"
FORMAT_VERSION = 1

DINOV2_PATCH_PX = 14

Size = Annotated[int, Field(ge=1, le=8192)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class EncoderSpec(StrictModel):
    kind: Literal["resnet50", "inception-v3", "dinov2-small"]
    image_size: int = Field(ge=75, le=1024)
    pool: int = Field(default=1, ge=1)  # the window size of average pooling over the feature map

    @model_validator(mode="after")
    def _validate_image_size(self) -> Self:
        stride_px = DINOV2_PATCH_PX * self.pool
        if self.kind == "dinov2-small" and self.image_size % stride_px:
            raise ValueError(
                f"with pool={self.pool}, image_size should be a multiple of {stride_px}"
            )
        return self


class LstmSpec(StrictModel):
    kind: Literal["lstm"]
    embedding: Size
    units: Size
    dropout: Fraction


class TransformerSpec(StrictModel):
    kind: Literal["transformer"]
    width: Size
    heads: Size
    layers: int = Field(ge=1, le=24)
    encoder_layers: int = Field(default=0, ge=0, le=24)  # applied to the image features
    feed_forward: Size
    dropout: Fraction

    @model_validator(mode="after")
    def _validate_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width should be a multiple of heads")
        return self


DecoderSpec = Annotated[LstmSpec | TransformerSpec, Field(discriminator="kind")]
MaxWords = Annotated[int, Field(ge=4, le=MAX_TOKENS)]


class DecodingDefaults(StrictModel):
    """The values of the options that a request omits."""

    beams: int = Field(default=3, ge=1, le=MAX_BEAMS)
    length_penalty: float = Field(default=1, ge=0, le=3)


class Manifest(StrictModel):
    model_type: Literal["captiond"] = "captiond"
    format_version: Literal[1] = 1
    encoder: EncoderSpec
    decoder: DecoderSpec
    features: tuple[int, int]  # the shape of one image's features: (positions, channels)
    vocabulary_size: int
    max_words: MaxWords
    search: DecodingDefaults

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.read_config()
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            reason = f"its config.json has an invalid {error.errors()[0]['loc'][0]!r}"
            if config.get("model_type") != MODEL_TYPE:
                reason = "it is not an output of `captiond train`"
            elif config.get("format_version") != FORMAT_VERSION:
                reason = "its format_version is from a newer version of captiond"
            raise CaptiondError(
                ErrorCode.MODEL_UNAVAILABLE,
                f"The model in {checkpoint.directory} cannot be loaded: {reason}.",
            ) from error
