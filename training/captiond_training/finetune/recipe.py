"""The fine-tuning recipe: the stages and their common hyperparameters."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from captiond_core.inference.models.encoder_decoder.manifest import Fraction, StrictModel
from captiond_training.common.recipe_files import list_recipes, load_recipe_file

BUILT_IN_RECIPES = list_recipes(Path(__file__).with_name("recipes"))


class Stage(StrictModel):
    """A stage that trains only the decoder."""

    epochs: int = Field(ge=0)  # 0 skips the stage
    learning_rate: float = Field(gt=0)


class LoraStage(Stage):
    rank: int = Field(ge=1, le=256)
    dropout: Fraction = 0


class EncoderStage(Stage):
    encoder_rate: float = Field(gt=0)


class UpperEncoderStage(EncoderStage):
    blocks: int = Field(ge=1)


class TrainingConfig(StrictModel):
    batch_images: int = Field(default=8, ge=1)  # per optimizer step
    images_at_once: int = Field(default=4, ge=1)  # micro-batch size for gradient accumulation
    warm_up: Fraction = 0.06  # fraction of each stage
    floor: float = Field(default=0.05, ge=0, le=1)  # final learning rate / peak learning rate
    weight_decay: Fraction = 0.01
    label_smoothing: Fraction = 0.1
    agreement: float = Field(default=2, ge=0, le=8)  # exponent of a caption's consensus weight
    clip_norm: float = Field(default=1, gt=0)
    round_images: int = Field(default=1600, ge=1)  # maximum images between two validations
    patience: int = Field(default=2, ge=1)  # rounds of a stage without a better CIDEr-D
    seed: int = Field(default=0, ge=0, lt=2**31)
    subsample: float = Field(default=1, gt=0, le=1)
    validation_share: float = Field(default=0.2, gt=0, lt=1)


class FinetuneRecipe(StrictModel):
    """Stages run in field order. After `decoder`, each trains a superset of the previous one."""

    lora: LoraStage | None = None
    decoder: Stage | None = None
    upper_encoder: UpperEncoderStage | None = None
    everything: EncoderStage | None = None
    training: TrainingConfig = TrainingConfig()

    @property
    def stages(self) -> dict[str, Stage]:
        return {name: value for name, value in self if isinstance(value, Stage) and value.epochs}

    @model_validator(mode="after")
    def _validate_stages(self) -> Self:
        if not self.stages:
            raise ValueError("At least one stage must have epochs > 0")
        if "lora" in self.stages and len(self.stages) > 1:
            raise ValueError("lora cannot be combined with another stage")
        return self


def load_recipe(name: str, overrides: Sequence[str] = ()) -> FinetuneRecipe:
    return load_recipe_file(FinetuneRecipe, BUILT_IN_RECIPES, name, overrides)
