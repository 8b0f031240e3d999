"""JSON and JSON Lines as rows. Objects are interpreted as in `POST /v1/jobs`."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from pydantic import ValidationError

from captiond_core.schemas.jobs import ImageRequest, JobRequest
from captiond_core.schemas.options import Options
from captiond_core.tabular.columns import ID_LABELS, URL_LABEL, normalize_label
from captiond_core.tabular.text import (
    JSON_DECODER,
    InvalidInputFileError,
    TableRow,
    iter_json_values,
    to_cell,
)
from captiond_core.tabular.url_cells import is_url
from captiond_core.validation import format_validation_error

_MAX_KEYS = 1000
_REQUEST_KEYS = {*JobRequest.model_fields, *ImageRequest.model_fields}
_OPTIONS_KEY = re.compile(r'"options"\s*:\s*', re.IGNORECASE)

_Fields = dict[str, Any]


class _JsonRecord(NamedTuple):
    row_number: int
    fields: _Fields
    parent: _Fields  # the enclosing object, if this record is one of its `images`


def read_json_rows(text: str, url_columns: Collection[str]) -> tuple[TableRow, Iterator[TableRow]]:
    """Return a header of the objects' keys, and an iterator with one row per object."""
    # "url" is excluded because `_to_fields` also assigns that key to a bare string.
    labels = set(map(normalize_label, url_columns)) - {"url"}
    keys = list({key: None for record in _read_records(text, labels) for key in record.fields})
    if len(keys) > _MAX_KEYS:
        raise InvalidInputFileError(f"The objects have over {_MAX_KEYS:,} distinct keys.")
    return TableRow(0, keys), (
        _to_row(record, keys, text) for record in _read_records(text, labels)
    )


def _read_records(text: str, url_labels: set[str]) -> Iterator[_JsonRecord]:
    for line_number, value in iter_json_values(text):
        elements = value if isinstance(value, list) else [value]
        for row_number, element in enumerate(elements, start=line_number):
            fields = _to_fields(element)
            images = _find_images(fields)
            if images is None or not url_labels.isdisjoint(map(normalize_label, fields)):
                yield _JsonRecord(row_number, fields, {})
                continue
            inherited_fields = {"context": fields["context"]} if "context" in fields else {}
            for image in images or [None]:
                yield _JsonRecord(row_number, inherited_fields | _to_fields(image), fields)


def _to_fields(value: Any) -> _Fields:
    if isinstance(value, dict):
        return {key.lower(): field for key, field in value.items()}
    return {"url": value}


def _find_images(fields: _Fields) -> list[Any] | None:
    """Return the images nested in a request body or a product record, or None."""
    if isinstance(images := fields.get("images"), list):
        main_image = fields.get("image")
        has_main_image = isinstance(main_image, str) and is_url(main_image)
        is_url_array = all(isinstance(image, str) for image in images)
        if has_main_image and is_url_array and main_image not in images:
            return [main_image, *images]
        return images
    for key, value in fields.items():
        first_value = value[0] if isinstance(value, list) and value else value
        if isinstance(first_value, dict) and URL_LABEL.fullmatch(normalize_label(key)):
            if any(isinstance(field, str) and is_url(field) for field in fields.values()):
                return None
            return value if isinstance(value, list) else [value]
    return None


def _to_row(record: _JsonRecord, keys: list[str], text: str) -> TableRow:
    row_number, fields, parent = record
    cells = [_to_cell(fields.get(key)) for key in keys]
    options = _parse_options(fields, text)
    if not parent:
        return TableRow(row_number, cells, "", options)
    if parent_options := _parse_options(parent, text):
        options = parent_options.apply_overrides(options)
    parent_fields = {
        normalize_label(key): value for key, value in parent.items() if value is not None
    }
    parent_id = next(
        (to_cell(parent_fields[label]) for label in ID_LABELS if label in parent_fields), ""
    )
    return TableRow(row_number, cells, parent_id, options)


def _to_cell(value: Any) -> str:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False) if value else ""
    return to_cell(value)


def _parse_options(fields: _Fields, text: str) -> Options | None:
    if (value := fields.get("options")) in (None, "", [], {}):
        return None
    has_caption_option = isinstance(value, dict) and not value.keys().isdisjoint(
        Options.model_fields
    )
    if not has_caption_option and not fields.keys() <= _REQUEST_KEYS:
        return None  # product options, such as sizes
    try:
        return Options.model_validate(value)
    except ValidationError as error:
        error_details = error.errors()[0]
        field_error = format_validation_error(
            {**error_details, "loc": ("options", *error_details["loc"])}
        )
        line_number = _find_options_line(value, text)
        raise InvalidInputFileError(f"Line {line_number}: {field_error}") from None


def _find_options_line(value: Any, text: str) -> int:
    """Return the line of the first `options` key with `value`. The decoder keeps no positions."""
    offsets = (
        key_match.start()
        for key_match in _OPTIONS_KEY.finditer(text)
        if JSON_DECODER.raw_decode(text, key_match.end())[0] == value
    )
    return text.count("\n", 0, next(offsets, 0)) + 1
