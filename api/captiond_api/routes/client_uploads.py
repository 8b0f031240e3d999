"""Routes by which `captiond bulk` uploads a client-side source and records its output digests."""

import re
import tempfile
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.concurrency import run_in_threadpool

from captiond_api.dependencies import REQUIRE_STORAGE, UseBackends, UseCaller
from captiond_api.errors import describe_errors
from captiond_api.multipart import receive_uploads
from captiond_api.openapi import BODY_ERRORS, FILES_BODY, LISTING_BODY
from captiond_api.pagination import ItemPageQuery
from captiond_api.request_body import read_json_body, stream_upload_body
from captiond_core.accounts.keys import Caller
from captiond_core.backends import Backends
from captiond_core.bulk import client_uploads
from captiond_core.bulk.output_digests import DatabaseDigestStore
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.jobs.submit import NewItem
from captiond_core.schemas.bulk import OutputDigestQuery, OutputDigests, UnreadableFileReport
from captiond_core.schemas.items import ItemPage
from captiond_core.schemas.output_digests import OutputDigestSearch, OutputDigestSearchResult

router = APIRouter(
    prefix="/v1",
    tags=["client uploads"],
    responses=BODY_ERRORS | describe_errors(ErrorCode.NOT_FOUND),
)

_MAX_FILES_PER_REQUEST = 1000
_ITEM_INDEX_PATTERN = re.compile("[0-9]{1,9}")


def _require_upload_job(backends: UseBackends, caller: UseCaller, job_id: str) -> None:
    """Raise for an unknown `job_id` before the request body is read."""
    with backends.begin_read() as tx:
        client_uploads.get_upload_job(tx, caller, job_id)


_REQUIRE_UPLOAD_JOB = Depends(_require_upload_job)


@router.put(
    "/jobs/{job_id}/listing",
    status_code=204,
    openapi_extra=LISTING_BODY,
    dependencies=[REQUIRE_STORAGE, _REQUIRE_UPLOAD_JOB],
)
async def upload_listing(
    request: Request, backends: UseBackends, caller: UseCaller, job_id: str
) -> None:
    """Upload JSON Lines with each file's `source` and `stamp`, a fingerprint of its version."""
    with tempfile.TemporaryFile() as listing_file:
        async for chunk in stream_upload_body(request, backends.settings):
            await run_in_threadpool(listing_file.write, chunk)
        listing_file.seek(0)
        await run_in_threadpool(
            client_uploads.accept_listing, backends, caller, job_id, listing_file
        )


@router.get("/jobs/{job_id}/files", dependencies=[_REQUIRE_UPLOAD_JOB])
def list_waiting_items(
    backends: UseBackends, caller: UseCaller, job_id: str, query: Annotated[ItemPageQuery, Query()]
) -> ItemPage:
    """List the items whose files have not been uploaded."""
    with backends.begin_read() as tx:
        return client_uploads.list_waiting_items(
            tx, caller, job_id, limit=query.limit, start_position=int(query.cursor)
        )


@router.post(
    "/jobs/{job_id}/files",
    status_code=204,
    openapi_extra=FILES_BODY,
    dependencies=[REQUIRE_STORAGE, _REQUIRE_UPLOAD_JOB],
)
async def upload_files(
    request: Request, backends: UseBackends, caller: UseCaller, job_id: str
) -> None:
    """Upload files. Each file name is the `index` of its item."""
    body = stream_upload_body(request, backends.settings)
    async with receive_uploads(request, body, backends, file_field="files") as submission:
        uploads = submission.items
        has_valid_names = all(_ITEM_INDEX_PATTERN.fullmatch(upload.source) for upload in uploads)
        if len(uploads) > _MAX_FILES_PER_REQUEST or not has_valid_names:
            reason = f"Send at most {_MAX_FILES_PER_REQUEST:,} files, each named by its item index."
            raise CaptiondError(ErrorCode.INVALID_REQUEST, reason, field="files")
        files_by_index = {int(upload.source): upload for upload in uploads}
        await run_in_threadpool(_accept_files, backends, caller, job_id, files_by_index)


@router.post("/jobs/{job_id}/unreadable", status_code=204, dependencies=[_REQUIRE_UPLOAD_JOB])
def report_unreadable_file(
    backends: UseBackends,
    caller: UseCaller,
    job_id: str,
    body: Annotated[UnreadableFileReport, read_json_body(UnreadableFileReport)],
) -> None:
    """Fail an item whose file the client cannot upload."""
    failed_item = NewItem("", error=CaptiondError(ErrorCode(body.code), body.message))
    _accept_files(backends, caller, job_id, {body.index: failed_item})


@router.post("/written/query")
def get_output_digests(
    backends: UseBackends,
    caller: UseCaller,
    body: Annotated[OutputDigestQuery, read_json_body(OutputDigestQuery)],
) -> OutputDigests:
    """Return the digests of the content that captiond wrote to the files in `keys`."""
    return OutputDigests(digests=DatabaseDigestStore(backends, caller.owner_id).get(body.keys))


@router.post("/written/search")
def search_output_digests(
    backends: UseBackends,
    caller: UseCaller,
    body: Annotated[OutputDigestSearch, read_json_body(OutputDigestSearch)],
) -> OutputDigestSearchResult:
    """Return whether captiond has written content with `digest` at any location."""
    digest_store = DatabaseDigestStore(backends, caller.owner_id)
    return OutputDigestSearchResult(found=digest_store.has_digest(body.digest))


@router.post("/written", status_code=204)
def record_output_digests(
    backends: UseBackends,
    caller: UseCaller,
    body: Annotated[OutputDigests, read_json_body(OutputDigests)],
) -> None:
    DatabaseDigestStore(backends, caller.owner_id).put(body.digests)


def _accept_files(
    backends: Backends, caller: Caller, job_id: str, files_by_index: dict[int, NewItem]
) -> None:
    with backends.begin_write() as tx:
        client_uploads.accept_files(tx, caller, job_id, files_by_index)
