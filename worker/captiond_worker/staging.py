"""Staging of fetched images in storage, between the I/O workers and the model workers.

For a small image an S3 request costs more CPU than all other processing, so small images that
arrive together are packed into one object.
"""

import hashlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import IO

import structlog

from captiond_core.backends import Backends
from captiond_core.db.records import ItemRecord
from captiond_core.jobs.caption_stage import ReadFailure
from captiond_core.jobs.fetch_stage import FetchResult
from captiond_core.storage import ByteRange, StorageError
from captiond_core.storage.spool import Spool
from captiond_worker.retry import retry_on_transient_error

log = structlog.get_logger()


def store_images(
    backends: Backends, downloads: Sequence[tuple[FetchResult, Spool]], keys: Iterator[str]
) -> list[FetchResult]:
    """Store and close the spools. Return their results with `object_key` and `span` set."""
    results = []
    pack_buffer = io.BytesIO()
    pack_key = None
    for result, spool in downloads:
        if spool.is_in_memory:
            pack_key = pack_key or next(keys)
            start_offset = pack_buffer.tell()
            pack_buffer.write(spool.rewind_file().read())
            results.append(
                replace(result, object_key=pack_key, span=(start_offset, pack_buffer.tell()))
            )
        else:
            key = next(keys)
            _put_object_with_retry(backends, key, spool.rewind_file())
            results.append(replace(result, object_key=key))
        spool.close()
    if pack_key:
        _put_object_with_retry(backends, pack_key, pack_buffer)
    return results


def load_images(
    backends: Backends, items: Sequence[ItemRecord]
) -> Iterator[tuple[ItemRecord, bytes | ReadFailure]]:
    """Yield each item with its bytes or a `ReadFailure`, holding one object in memory at a time."""
    for key, group in groupby(sorted(items, key=_get_object_key), _get_object_key):
        packed_items = list(group)
        spans = [item.span for item in packed_items if item.span]
        byte_range = (min(spans)[0], max(spans)[1]) if spans else None
        content = _get_object_with_retry(backends, key, byte_range)
        for item in packed_items:
            yield item, _extract_image(item, content, offset=byte_range[0] if byte_range else 0)


def _extract_image(
    item: ItemRecord, content: bytes | ReadFailure, *, offset: int
) -> bytes | ReadFailure:
    """Slice and verify the item's bytes. `content` starts at byte `offset` of the object."""
    if isinstance(content, ReadFailure):
        return content
    if item.span:
        content = content[item.span[0] - offset : item.span[1] - offset]
    return content if hashlib.sha256(content).hexdigest() == item.sha256 else ReadFailure.MISSING


def _get_object_key(item: ItemRecord) -> str:
    return item.object_key or ""


def _put_object_with_retry(backends: Backends, key: str, content: IO[bytes]) -> None:
    def put_object() -> None:
        content.seek(0)
        backends.storage.put(key, content, durable=False)

    retry_on_transient_error(backends, put_object)


def _get_object_with_retry(
    backends: Backends, key: str, byte_range: ByteRange | None
) -> bytes | ReadFailure:
    def get_object() -> bytes | ReadFailure:
        for _ in range(2):  # an outage may end between the failed read and the probe
            try:
                return backends.storage.get(key, byte_range) or ReadFailure.MISSING
            except StorageError as error:
                backends.probe_storage()
                log.warning("An object cannot be read", key=key, error=str(error))
        return ReadFailure.UNREADABLE

    return retry_on_transient_error(backends, get_object)
