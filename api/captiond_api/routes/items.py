"""Search, correction and export of results across jobs."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from captiond_api.dependencies import REQUIRE_STORAGE, UseBackends, UseCaller
from captiond_api.errors import describe_errors
from captiond_api.pagination import EXPORT_RESPONSES, ExportQuery, PageQuery, build_export_response
from captiond_api.request_body import read_json_body
from captiond_core.errors import ErrorCode
from captiond_core.review import corrections, training_set
from captiond_core.schemas.items import Item, ItemPage
from captiond_core.schemas.search import Correction, ItemFilter
from captiond_core.search import queries as search_queries

router = APIRouter(prefix="/v1/items", tags=["results"])

_NO_CAPTION_CODES = (ErrorCode.NOT_FOUND, ErrorCode.NOT_CAPTIONED)


class SearchQuery(PageQuery, ItemFilter):
    cursor: str | None = Field(default=None, pattern=r"^[1-9][0-9]{0,17}$")


class SearchExportQuery(ExportQuery, ItemFilter):
    pass


@router.get("")
def search_items(
    backends: UseBackends, caller: UseCaller, query: Annotated[SearchQuery, Query()]
) -> ItemPage:
    """List succeeded and failed items, newest first. A scanned file is listed once."""
    before_id = int(query.cursor) if query.cursor else None
    with backends.begin_read() as tx:
        return search_queries.list_results(
            tx, caller, query, limit=query.limit, before_id=before_id
        )


@router.get("/export", response_class=StreamingResponse, responses=EXPORT_RESPONSES)
def export_search_results(
    backends: UseBackends, caller: UseCaller, query: Annotated[SearchExportQuery, Query()]
) -> StreamingResponse:
    """Stream all items that match the filters."""
    return build_export_response(
        search_queries.iter_result_pages(backends, caller, query), query.format, file_stem="results"
    )


@router.get(
    "/training-set",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/zip": {}}}},
    dependencies=[REQUIRE_STORAGE],
)
def export_training_set(backends: UseBackends, caller: UseCaller) -> StreamingResponse:
    """Stream a ZIP of reviewed captions: COCO `captions.json`, and the originals in `images/`."""
    return StreamingResponse(
        training_set.stream_archive(backends, caller),
        media_type="application/zip",
        headers={"Content-Disposition": 'attachment; filename="training-set.zip"'},
    )


@router.patch(
    "/{item_id}",
    responses=describe_errors(
        ErrorCode.MALFORMED_REQUEST,
        ErrorCode.REQUEST_TOO_LARGE,
        ErrorCode.CAPTION_CONFLICT,
        *_NO_CAPTION_CODES,
    ),
)
def correct_item(
    backends: UseBackends,
    caller: UseCaller,
    item_id: str,
    body: Annotated[Correction, read_json_body(Correction)],
) -> Item:
    """Correct a caption, and any current or future uncorrected item of that image and context."""
    with backends.begin_write() as tx:
        return corrections.apply_correction(
            tx, caller, item_id, body.caption, expected_caption=body.expected_caption
        )


@router.get(
    "/{item_id}/thumbnail",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {}}}} | describe_errors(*_NO_CAPTION_CODES),
)
def get_thumbnail(backends: UseBackends, caller: UseCaller, item_id: str) -> Response:
    with backends.begin_read() as tx:
        jpeg_bytes = search_queries.get_thumbnail(tx, caller, item_id)
    cache_headers = {"Cache-Control": "private, max-age=60", "Vary": "Authorization, Cookie"}
    return Response(jpeg_bytes, media_type="image/jpeg", headers=cache_headers)
