"""Multipart request bodies, streamed into storage one file at a time."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from anyio import CancelScope
from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from more_itertools import chunked
from pydantic_core import from_json
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from captiond_api.errors import build_misplaced_option_error
from captiond_api.request_body import validate_model
from captiond_core import storage_gc
from captiond_core.backends import Backends
from captiond_core.db.object_references import find_unreferenced_keys
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.http.address_policy import MAX_URL_CHARS
from captiond_core.jobs.queries import has_job
from captiond_core.jobs.submit import (
    NewItem,
    Submission,
    build_too_many_items_error,
    build_upload_key,
    generate_job_id,
)
from captiond_core.schemas.jobs import ImageRequest, JobFields
from captiond_core.schemas.options import MAX_LABEL_CHARS, Options
from captiond_core.storage.spool import Spool

_URL_FIELD = "url"  # adds a URL item to a job of uploaded files
_ITEM_OVERHEAD_BYTES = 128


def is_multipart(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


@asynccontextmanager
async def receive_uploads(
    request: Request, body: AsyncIterator[bytes], backends: Backends, *, file_field: str
) -> AsyncIterator[Submission]:
    """Store the uploaded files. On exit, delete those that no job or item references."""
    parser = _UploadParser(backends, file_field=file_field)
    try:
        yield await parser.read_submission(request, body)
    finally:
        with CancelScope(shield=True):
            await run_in_threadpool(parser.delete_unused_uploads)


class _UploadParser:
    """Replaces Starlette's form parser, which keeps all files open and allows only 1,000."""

    def __init__(self, backends: Backends, *, file_field: str) -> None:
        self._backends = backends
        self._file_field = file_field
        self._job_id = generate_job_id()
        self._items: list[NewItem] = []
        self._fields: dict[str, bytearray] = {}
        self._header_name = self._header_value = self._disposition = b""
        self._field_name: str | None = None
        self._spool: Spool | None = None
        self._is_complete = False
        self._retained_bytes = 0  # in `_items` and `_fields`

    async def read_submission(self, request: Request, body: AsyncIterator[bytes]) -> Submission:
        boundary = parse_options_header(request.headers.get("content-type"))[1].get(b"boundary")
        if not boundary:
            reason = "The boundary parameter is missing."
            raise CaptiondError(ErrorCode.MALFORMED_REQUEST, reason, field="Content-Type")
        try:
            parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._handle_header_name,
                    "on_header_value": self._handle_header_value,
                    "on_header_end": self._handle_header_end,
                    "on_headers_finished": self._handle_part_begin,
                    "on_part_data": self._handle_part_data,
                    "on_part_end": self._handle_part_end,
                    "on_end": self._handle_body_end,
                },
            )
            async for chunk in body:
                await run_in_threadpool(parser.write, chunk)
                spooled_bytes = self._spool.memory_bytes if self._spool else 0
                memory_bytes = self._retained_bytes + spooled_bytes
                request.app.state.body_budget.reserve_bytes(request, memory_bytes)
        except FormParserError as error:
            reason = f"Invalid multipart data: {error}."
            raise CaptiondError(ErrorCode.MALFORMED_REQUEST, reason, field="body") from None
        if not self._is_complete:
            reason = "The closing multipart boundary is missing."
            raise CaptiondError(ErrorCode.MALFORMED_REQUEST, reason, field="body")
        if not self._items:
            reason = "No file was sent."
            raise CaptiondError(ErrorCode.INVALID_REQUEST, reason, field=self._file_field)
        return Submission(
            job_id=self._job_id,
            fields=self._parse_job_fields(),
            items=self._items,
            base_url=str(request.base_url),
        )

    def delete_unused_uploads(self) -> None:
        """Delete the files of a request that failed or repeated an idempotency key."""
        self._close_spool()
        # A commit can succeed and still raise, so query for the job. A query error keeps the files.
        with self._backends.begin_read() as tx:
            if has_job(tx, self._job_id):
                return
            keys = (build_upload_key(self._job_id, index) for index in range(len(self._items)))
            unreferenced_keys = [
                key
                for key_batch in chunked(keys, storage_gc.BATCH_SIZE)
                for key in find_unreferenced_keys(tx, key_batch)
            ]
        self._items.clear()  # a traceback may reference this parser until garbage collection
        storage_gc.delete_unreferenced_objects(self._backends, unreferenced_keys)

    def _parse_job_fields(self) -> JobFields:
        payload = {
            name: _parse_field(name, raw_value)
            for name, raw_value in self._fields.items()
            if raw_value.strip(b", \t\r\n")
        }
        return validate_model(JobFields, payload)

    def _handle_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _handle_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _handle_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _handle_part_begin(self) -> None:
        parameters = parse_options_header(self._disposition)[1]
        field_name, file_name = (
            parameters.get(key, b"").decode(errors="backslashreplace")[:MAX_LABEL_CHARS]
            for key in (b"name", b"filename")
        )
        self._disposition = b""
        self._retained_bytes += _ITEM_OVERHEAD_BYTES + len(file_name)
        settings = self._backends.settings
        is_url = field_name == _URL_FIELD and self._file_field == "files"
        if (is_url or field_name == self._file_field) and len(
            self._items
        ) == settings.max_job_items:
            raise build_too_many_items_error(settings)
        if field_name == self._file_field:
            self._items.append(NewItem(source=file_name))
            self._field_name = None
            self._spool = Spool(limit_bytes=settings.max_image_bytes)
        elif is_url or field_name in JobFields.model_fields:
            self._field_name = field_name
            if field_name == "webhook_events" and field_name in self._fields:
                self._fields[field_name] += b","
            else:
                self._fields[field_name] = bytearray()
        elif field_name in Options.model_fields:
            raise build_misplaced_option_error(field_name)
        else:
            reason = f"Unknown field. Send images in `{self._file_field}`."
            raise CaptiondError(ErrorCode.INVALID_REQUEST, reason, field=field_name)

    def _handle_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._field_name is not None:
            value = self._fields[self._field_name]
            value += data[start:end]
            self._retained_bytes += end - start
            if len(value) > self._backends.settings.max_metadata_bytes + MAX_URL_CHARS:
                reason = "The value is too long (CAPTIOND_MAX_METADATA_BYTES)."
                raise CaptiondError(ErrorCode.INVALID_REQUEST, reason, field=self._field_name)
        elif self._spool is not None:
            with self._capture_item_error():
                self._spool.write(data[start:end])

    def _handle_part_end(self) -> None:
        if (raw_value := self._fields.pop(_URL_FIELD, None)) is not None:
            image = validate_model(ImageRequest, _parse_field(_URL_FIELD, raw_value))
            self._items.append(NewItem.from_url(image))
        elif self._spool is not None:
            item = self._items[-1]
            item.sha256 = self._spool.sha256
            object_key = build_upload_key(self._job_id, len(self._items) - 1)
            with self._capture_item_error():
                self._spool.validate_format()
                self._backends.storage.put(object_key, self._spool.rewind_file(), durable=True)
                item.object_key = object_key
            self._close_spool()

    def _handle_body_end(self) -> None:
        self._is_complete = True

    @contextmanager
    def _capture_item_error(self) -> Iterator[None]:
        """Record a `CaptiondError` on the current item, so that the request does not fail."""
        try:
            yield
        except CaptiondError as error:
            self._items[-1].error = error.with_traceback(None)
            self._close_spool()

    def _close_spool(self) -> None:
        if self._spool is not None:
            self._spool.close()
            self._spool = None


def _parse_field(field_name: str, raw_value: bytearray) -> Any:
    try:
        if field_name == "webhook_url":
            return raw_value.decode()
        if field_name == "webhook_events" and not raw_value.lstrip().startswith(b"["):
            return raw_value.decode().replace(",", " ").split()
        if field_name == _URL_FIELD and not raw_value.lstrip().startswith(b"{"):
            return {"url": raw_value.decode()}
        return from_json(raw_value, allow_inf_nan=False)
    except ValueError as error:
        reason = f"Cannot parse the value: {error}."
        raise CaptiondError(ErrorCode.INVALID_REQUEST, reason, field=field_name) from None
