"""Reviewed captions and their original images, as a ZIP archive in COCO's format."""

import json
import stat
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from datetime import datetime
from itertools import chain, groupby
from typing import IO, Any

import sqlalchemy as sa

from captiond_core.accounts.keys import Caller
from captiond_core.backends import Backends
from captiond_core.db.connection import Row
from captiond_core.db.pagination import iter_pages
from captiond_core.db.tables import captions, corrections, files, images, items, originals, results
from captiond_core.urls import mask_url_password

# The arrays of `captions.json` by key, spooled to temporary files while the images are streamed.
_Sections = Mapping[str, IO[bytes]]

_SECTION_NAMES = ("images", "annotations", "missing")
_PAGE_SIZE = 500
_WAIT_TIMEOUT_S = 20
_POLL_INTERVAL_S = 0.1
_CHUNK_BYTES = 2**20
_FILE_MODE = stat.S_IFREG | 0o600
_IMAGE_SOURCE = (
    sa.select(sa.func.coalesce(files.c.source, items.c.source))
    .select_from(
        captions.join(results)
        .outerjoin(items, items.c.id == results.c.item_id)
        .outerjoin(files, files.c.id == results.c.file_id)
    )
    .where(captions.c.image_id == images.c.id)
    .limit(1)
    .correlate(images)
    .scalar_subquery()
)


def stream_archive(backends: Backends, caller: Caller) -> Iterator[bytes]:
    """Yield the archive. `captions.json` lists captions without an original under `missing`."""
    from stream_zip import ZIP_64, ZIP_AUTO, MemberFile, stream_zip  # slow to import

    _wait_for_originals(backends, caller)
    modified_at = datetime.now().astimezone()

    def iter_members(sections: _Sections) -> Iterator[MemberFile]:
        for file_name, content in _iter_images(backends, caller, sections):
            compression_method = ZIP_AUTO(len(content), level=0)  # images are already compressed
            yield f"images/{file_name}", modified_at, _FILE_MODE, compression_method, [content]
        yield "captions.json", modified_at, _FILE_MODE, ZIP_64, _iter_json_chunks(sections)

    with ExitStack() as stack:
        sections = {name: stack.enter_context(tempfile.TemporaryFile()) for name in _SECTION_NAMES}
        yield from stream_zip(
            iter_members(sections),
            chunk_size=_CHUNK_BYTES,
            get_compressobj=lambda: zlib.compressobj(level=0, wbits=-zlib.MAX_WBITS),
        )


def _wait_for_originals(backends: Backends, caller: Caller) -> None:
    """Wait for the first fetch attempt of recently reviewed images, up to `_WAIT_TIMEOUT_S`."""
    pending_query = (
        sa.select(originals.c.image_id)
        .select_from(originals.join(images))
        .where(originals.c.due_at.is_not(None), originals.c.last_error.is_(None))
        .where(caller.build_owner_filter(images.c.owner_id))
        .limit(1)
    )
    deadline = time.monotonic() + _WAIT_TIMEOUT_S
    while time.monotonic() < deadline:
        with backends.begin_read() as tx:
            if not tx.fetch_all(pending_query):
                return
        time.sleep(_POLL_INTERVAL_S)


def _iter_images(
    backends: Backends, caller: Caller, sections: _Sections
) -> Iterator[tuple[str, bytes]]:
    """Yield each stored original's file name and content, and append its records to `sections`."""
    numbered_rows = enumerate(_iter_corrections(backends, caller), start=1)
    for image_id, image_rows in groupby(
        numbered_rows, lambda numbered_row: numbered_row[1].image_id
    ):
        rows_by_annotation_id = dict(image_rows)
        image_row = next(iter(rows_by_annotation_id.values()))
        content = backends.storage.get(image_row.object_key) if image_row.object_key else None
        if content is None:
            for row in rows_by_annotation_id.values():
                _append_record(sections["missing"], _build_missing_record(row))
            continue
        file_name = f"{image_id:012}{image_row.suffix}"
        dimensions = {"width": image_row.width, "height": image_row.height}
        _append_record(sections["images"], {"id": image_id, "file_name": file_name, **dimensions})
        for annotation_id, row in rows_by_annotation_id.items():
            annotation = {"id": annotation_id, "image_id": image_id, "caption": row.text}
            _append_record(sections["annotations"], annotation)
        yield file_name, content


def _iter_corrections(backends: Backends, caller: Caller) -> Iterator[Row]:
    query = (
        sa.select(
            *corrections.c["image_id", "id", "text"],
            *images.c["sha256", "width", "height"],
            *originals.c["object_key", "suffix", "last_error"],
            _IMAGE_SOURCE.label("source"),
        )
        .select_from(corrections.join(images).join(originals))
        .where(caller.build_owner_filter(images.c.owner_id))
    )
    order_by = (corrections.c.image_id, corrections.c.id)
    pages = iter_pages(backends.begin_read, query, order_by=order_by, page_size=_PAGE_SIZE)
    return chain.from_iterable(pages)


def _build_missing_record(row: Row) -> dict[str, Any]:
    if row.object_key:
        reason = "The original image is missing from storage."
    else:
        reason = row.last_error or "The original image has not been fetched yet."
    source = row.source and mask_url_password(row.source)
    return {"source": source, "sha256": row.sha256, "caption": row.text, "reason": reason}


def _append_record(section_file: IO[bytes], record: dict[str, Any]) -> None:
    separator = b",\n" if section_file.tell() else b"\n"
    section_file.write(separator + json.dumps(record).encode())


def _iter_json_chunks(sections: _Sections) -> Iterator[bytes]:
    yield b'{"info": {"description": "Reviewed in captiond"}, "licenses": []'
    for name, section_file in sections.items():
        yield f',\n"{name}": ['.encode()
        section_file.seek(0)
        while chunk := section_file.read(_CHUNK_BYTES):
            yield chunk
        yield b"]"
    yield b"}\n"
