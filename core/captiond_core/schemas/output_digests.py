"""Request and response bodies for searching the output digests by content."""

from pydantic import BaseModel

from captiond_core.schemas.base import RequestModel
from captiond_core.schemas.bulk import Digest


class OutputDigestSearch(RequestModel):
    digest: Digest


class OutputDigestSearchResult(BaseModel):
    found: bool
