"""The training recipe: the encoder, the decoder and the hyperparameters."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from captiond_core.inference.models.encoder_decoder.manifest import (
    DecoderSpec,
    DecodingDefaults,
    EncoderSpec,
    Fraction,
    MaxWords,
    StrictModel,
)
from captiond_training.common.recipe_files import list_recipes, load_recipe_file

BUILT_IN_RECIPES = list_recipes(Path(__file__).with_name("recipes"))


class VocabularyConfig(StrictModel):
    min_count: int = Field(default=5, ge=1)
    max_size: int = Field(default=20_000, ge=1)
    max_per_caption: MaxWords = 48


class TrainingConfig(StrictModel):
    epochs: int = Field(ge=1)
    learning_rate: float = Field(gt=0)
    batch_images: int = Field(default=32, ge=1)
    warm_up: Fraction = 0.06  # fraction of all steps
    weight_decay: Fraction = 0.05
    label_smoothing: Fraction = 0.1
    clip_norm: float = Field(default=1, gt=0)
    patience: int = Field(default=4, ge=1)  # epochs without a better CIDEr-D
    seed: int = Field(default=0, ge=0, lt=2**31)
    views: int = Field(default=1, ge=1, le=16)  # per image: original, mirrored, then crops
    subsample: float = Field(default=1, gt=0, le=1)  # fraction of the training images
    validation_share: float = Field(default=0.1, gt=0, lt=1)  # used without a validation split


class TrainRecipe(StrictModel):
    encoder: EncoderSpec
    decoder: DecoderSpec
    training: TrainingConfig
    vocabulary: VocabularyConfig = VocabularyConfig()
    search: DecodingDefaults = DecodingDefaults()


def load_recipe(name: str, overrides: Sequence[str] = ()) -> TrainRecipe:
    return load_recipe_file(TrainRecipe, BUILT_IN_RECIPES, name, overrides)
