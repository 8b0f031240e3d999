"""Model versions, and the response of `GET /v1/models`."""

from typing import Literal, NamedTuple

from pydantic import BaseModel

DIRECTORY_REVISION_PREFIX = "dir-"  # marks the revision of a model in a local directory


class ModelVersion(NamedTuple):
    model: str
    revision: str
    engine_build: str


class Model(BaseModel):
    name: str
    default: bool
    status: Literal["ready", "loading", "failed", "offline"]
    version: str | None
    recipe: str | None
    options: list[str]  # see `ModelCapabilities.to_entries`
    devices: list[str]
    workers: int
    error: str | None


class ModelList(BaseModel):
    models: list[Model]
