"""Reads a caption file in COCO, Karpathy, Flickr token, CSV, JSON or JSON Lines format."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from captiond_core.errors import CaptiondError
from captiond_core.paths import escape_path
from captiond_core.tabular.text import JSON_START, WORKBOOK_SIGNATURES, DecodedText, decode_text
from captiond_training.data import json_reader, text_reader
from captiond_training.data.errors import DatasetError
from captiond_training.data.fields import CaptionRecord, CaptionRole

_MAX_FILE_BYTES = 2**30  # COCO's training captions are 92 MB


def read_records(
    path: Path,
    role: CaptionRole,
    *,
    encoding: str | None = None,
    on_warning: Callable[[str], None] | None = None,
) -> list[CaptionRecord]:
    """Parse the file at `path`. `role` selects the reference or the prediction column.

    `on_warning` is called if an encoding other than UTF-8 was detected.
    """
    with _translate_errors(path):
        text, encoding_warning = _decode_file(path, encoding)
        if not text.strip():
            raise DatasetError("The file is empty.")
        reader = json_reader if JSON_START.match(text) else text_reader
        records = list(reader.parse_records(text, role))
        if not any(record.captions for record in records):
            raise DatasetError("The file has no captions.")
    if encoding_warning and on_warning:
        on_warning(f"{escape_path(path)}: {encoding_warning}")
    return records


def read_text(path: Path) -> str:
    """Return the content of `path`, decoded with the detected encoding."""
    with _translate_errors(path):
        return _decode_file(path, None).text


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Re-raise decoding and parsing errors as a `DatasetError` that names `path`."""
    try:
        yield
    except CaptiondError as error:
        raise DatasetError(f"{path}: {error.message}") from None


def _decode_file(path: Path, encoding: str | None) -> DecodedText:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise DatasetError(f"The file exceeds {_MAX_FILE_BYTES >> 20:,} MiB.")
    file_bytes = path.read_bytes()
    if file_bytes.startswith(WORKBOOK_SIGNATURES):
        raise DatasetError("The file is an archive or a workbook. Unzip it, or save it as CSV.")
    return decode_text(file_bytes, encoding)
