"""Request and response models for API keys."""

from datetime import datetime

from pydantic import BaseModel, Field

from captiond_core.schemas.base import RequestModel


class KeyRequest(RequestModel):
    owner: str = Field(max_length=100)
    admin: bool = False


class Key(BaseModel):
    id: str
    owner: str
    admin: bool
    created_at: datetime
    revoked_at: datetime | None


class NewKey(BaseModel):
    id: str
    key: str  # returned only at creation


class KeyList(BaseModel):
    keys: list[Key]
