"""Serialization of items as JSON Lines or CSV."""

import csv
import io
from collections.abc import Iterable

from pydantic_core import to_json

from captiond_core.schemas.items import ExportFormat, Item, Timings

MEDIA_TYPES: dict[ExportFormat, str] = {"jsonl": "application/x-ndjson", "csv": "text/csv"}

_SCALAR_FIELDS = [name for name in Item.model_fields if name not in {"error", "timings_ms"}]
COLUMNS = [
    *_SCALAR_FIELDS,
    "error_code",
    "error_message",
    *(f"{stage}_ms" for stage in Timings.model_fields),
]


def format_header(export_format: ExportFormat) -> str:
    return _format_csv([COLUMNS]) if export_format == "csv" else ""


def format_items(items: Iterable[Item], export_format: ExportFormat) -> str:
    if export_format == "csv":
        return _format_csv(map(_to_cells, items))
    return "".join(f"{item.model_dump_json()}\n" for item in items)


def _to_cells(item: Item) -> list[object]:
    error_values = (item.error.code, item.error.message) if item.error else (None, None)
    scalar_values = (getattr(item, name) for name in _SCALAR_FIELDS)
    return [
        _format_cell(value)
        for value in (*scalar_values, *error_values, *vars(item.timings_ms).values())
    ]


def _format_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):  # nested fields are written as JSON
        return to_json(value).decode()
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "\ufffd")
    # A spreadsheet would evaluate text with these prefixes as a formula.
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text


def _format_csv(rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()
