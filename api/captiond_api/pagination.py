"""Query parameters of list and export routes, and streamed export responses."""

from collections.abc import Iterable, Iterator
from typing import Any

from fastapi.responses import StreamingResponse
from pydantic import Field

from captiond_core.results import export
from captiond_core.schemas.base import RequestModel
from captiond_core.schemas.items import ExportFormat, Item

MAX_PAGE_SIZE = 1000
EXPORT_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {media_type: {} for media_type in export.MEDIA_TYPES.values()}}
}


class PageQuery(RequestModel):
    limit: int = Field(default=100, ge=1, le=MAX_PAGE_SIZE)


class ItemPageQuery(PageQuery):
    cursor: str = Field(default="0", pattern=r"^[0-9]{1,9}$")


class ExportQuery(RequestModel):
    format: ExportFormat = "jsonl"


def build_export_response(
    pages: Iterable[list[Item]], export_format: ExportFormat, *, file_stem: str
) -> StreamingResponse:
    def iter_chunks() -> Iterator[str]:
        yield export.format_header(export_format)
        for items in pages:
            yield export.format_items(items, export_format)

    return StreamingResponse(
        iter_chunks(),
        media_type=export.MEDIA_TYPES[export_format],
        headers={"Content-Disposition": f'attachment; filename="{file_stem}.{export_format}"'},
    )
