"""Strict loading of recipe YAML files, with command-line overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.validation import format_validation_error
from captiond_training.data.caption_files import read_text
from captiond_training.data.errors import DatasetError

RecipeT = TypeVar("RecipeT", bound=BaseModel)

_UNION_TAGS = {"lstm", "transformer"}  # Pydantic inserts these into an error's location
_ERROR_MESSAGES = {"extra_forbidden": "Unknown key"}


class _UniqueKeyLoader(yaml.SafeLoader):  # type: ignore[misc]
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if duplicate_key := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.YAMLError(f"duplicate key {duplicate_key}")
        return super().construct_mapping(node, deep)


def list_recipes(directory: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def load_recipe_file(
    recipe_class: type[RecipeT],
    built_in_recipes: Mapping[str, Path],
    recipe_name: str,
    overrides: Sequence[str],
) -> RecipeT:
    """Load `recipe_name` (built in, or a path) and apply `overrides`, e.g. `training.seed=3`."""
    path = built_in_recipes.get(recipe_name, Path(recipe_name))
    if not path.is_file():
        raise _build_error(recipe_name, f"Expected a file or one of {', '.join(built_in_recipes)}.")
    try:
        sections = yaml.load(read_text(path), _UniqueKeyLoader)
    except DatasetError as error:
        raise _build_error(recipe_name, error.message) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise _build_error(recipe_name, f"Invalid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(sections, dict):
        raise _build_error(
            recipe_name, f"Expected sections among {', '.join(recipe_class.model_fields)}."
        )
    for override in overrides:
        key_path, has_value, value = override.partition("=")
        section, has_key, key = key_path.strip().partition(".")
        if not (has_value and has_key and isinstance(sections.setdefault(section, {}), dict)):
            raise _build_error(
                recipe_name, f"--set {override} must be SECTION.KEY=VALUE, such as training.seed=3."
            )
        sections[section][key] = value.strip()
    try:
        return recipe_class.model_validate(sections)
    except ValidationError as error:
        field_errors = (
            format_validation_error(error_details, exclude=_UNION_TAGS, messages=_ERROR_MESSAGES)
            for error_details in error.errors()
        )
        raise _build_error(recipe_name, " ".join(map(str, field_errors))) from None


def _build_error(recipe_name: str, reason: str) -> CaptiondError:
    return CaptiondError(ErrorCode.INVALID_REQUEST, f"Recipe {recipe_name}: {reason}")
