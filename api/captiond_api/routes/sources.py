"""Bulk sources: directories, buckets and URL lists whose captions are reused between runs."""

from fastapi import APIRouter

from captiond_api.dependencies import UseBackends, UseCaller
from captiond_api.errors import describe_errors
from captiond_core.bulk import sources
from captiond_core.errors import ErrorCode
from captiond_core.schemas.bulk import SourceList

router = APIRouter(prefix="/v1/sources", tags=["sources"])


@router.get("")
def list_sources(backends: UseBackends, caller: UseCaller) -> SourceList:
    with backends.begin_read() as tx:
        return SourceList(sources=sources.list_sources(tx, caller))


@router.delete(
    "/{source_id}",
    status_code=204,
    responses=describe_errors(ErrorCode.NOT_FOUND, ErrorCode.HAS_CORRECTIONS),
)
def delete_source(
    backends: UseBackends, caller: UseCaller, source_id: str, delete_corrections: bool = False
) -> None:
    """Delete the source's jobs and stored captions. Its images and sidecars are not modified."""
    sources.delete_source(backends, caller, source_id, delete_corrections=delete_corrections)
