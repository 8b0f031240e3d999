"""Base classes and shared parts of the public models."""

from pydantic import BaseModel, ConfigDict


class RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ErrorInfo(BaseModel):
    code: str
    message: str


class Page(BaseModel):
    next_cursor: str | None
