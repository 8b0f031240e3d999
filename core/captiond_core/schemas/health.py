"""Responses of the health routes, and the error response."""

from typing import Literal

from pydantic import BaseModel


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    model_loaded: bool
    model_version: str | None
    api_version: str


class Readiness(BaseModel):
    status: Literal["ready"] = "ready"


class ErrorResponse(BaseModel):
    detail: str
    code: str
    field: str | None = None
    request_id: str
