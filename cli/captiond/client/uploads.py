"""The undocumented routes by which `captiond bulk` uploads a source that the server cannot read."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import IO

from pydantic import TypeAdapter

from captiond.client.connection import Connection, build_path
from captiond.client.multipart import MultipartBody
from captiond_core.errors import CaptiondError
from captiond_core.filesystem.entries import Entry
from captiond_core.schemas.bulk import OutputDigests
from captiond_core.schemas.items import Item, ItemPage
from captiond_core.schemas.options import MAX_LABEL_CHARS
from captiond_core.schemas.output_digests import OutputDigestSearchResult


def spool_listing(entries: Iterable[Entry]) -> IO[bytes]:
    """Write `entries` as JSON Lines to a temporary file, which the caller must close."""
    dump_json = TypeAdapter(Entry).dump_json
    listing_file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        listing_file.writelines(
            dump_json(entry, exclude_defaults=True) + b"\n" for entry in entries
        )
    except BaseException:
        listing_file.close()
        raise
    return listing_file


class UploadApi:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def upload_listing(self, job_id: str, listing_file: IO[bytes]) -> None:
        def send_request() -> None:
            listing_file.seek(0)
            path = build_path("jobs", job_id, "listing")
            self._connection.send_request_once("PUT", path, content=listing_file)

        self._connection.call_with_retry(send_request)

    def list_waiting_items(self, job_id: str, *, start_index: int, limit: int) -> list[Item]:
        """Return up to `limit` items from `start_index` whose files have not been uploaded."""
        path = build_path("jobs", job_id, "files")
        params = {"cursor": start_index, "limit": limit}
        return self._connection.request_model(ItemPage, "GET", path, params=params).items

    def upload_files(self, job_id: str, contents_by_index: Mapping[int, bytes]) -> None:
        file_names = [str(index) for index in contents_by_index]
        body = MultipartBody("files", list(contents_by_index.values()), {}, file_names=file_names)
        path = build_path("jobs", job_id, "files")
        self._connection.send_request_with_retry("POST", path, **body.to_request_options())

    def report_unreadable_file(self, job_id: str, index: int, error: CaptiondError) -> None:
        body = {"index": index, "code": error.code, "message": error.message[:MAX_LABEL_CHARS]}
        path = build_path("jobs", job_id, "unreadable")
        self._connection.send_request_with_retry("POST", path, json=body)


class ApiDigestStore:
    """The `OutputDigestStore` for outputs that the command writes."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get(self, keys: Sequence[str]) -> dict[str, list[str]]:
        path = build_path("written", "query")
        return self._connection.request_model(
            OutputDigests, "POST", path, json={"keys": keys}, idempotent=True
        ).digests

    def has_digest(self, content_digest: str) -> bool:
        path = build_path("written", "search")
        return self._connection.request_model(
            OutputDigestSearchResult, "POST", path, json={"digest": content_digest}, idempotent=True
        ).found

    def put(self, digests: Mapping[str, list[str]]) -> None:
        if digests:
            path = build_path("written")
            self._connection.send_request_with_retry("POST", path, json={"digests": digests})
