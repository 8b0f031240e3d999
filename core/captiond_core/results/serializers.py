"""Conversion of a database row to an `Item`."""

from typing import Any

import sqlalchemy as sa

from captiond_core.db.connection import Row
from captiond_core.db.tables import captions, corrections, items
from captiond_core.schemas.base import ErrorInfo
from captiond_core.schemas.items import Item, ItemStatus, Timings

_ITEM_COLUMN_NAMES = (
    *("source", "custom_id", "model", "cached", "final_url", "error_code", "error_message"),
    *("queue_ms", "fetch_ms", "decode_ms", "inference_ms", "total_ms"),
)
_CAPTION_COLUMNS = (
    *captions.c["text", "confidence", "truncated", "details"],
    corrections.c.text.label("correction"),
)
_COLUMN_COUNT = len(_ITEM_COLUMN_NAMES) + len(_CAPTION_COLUMNS)


def get_item_columns(**overrides: sa.ColumnElement[Any]) -> list[sa.ColumnElement[Any]]:
    """Return the columns that `build_item` reads. `overrides` replace columns of `items` by name.

    The query must select them last, and join `items`, `captions` and `corrections`.
    """
    item_columns = (overrides.get(name, items.c[name]) for name in _ITEM_COLUMN_NAMES)
    return [*item_columns, *_CAPTION_COLUMNS]


def build_item(row: Row, *, item_id: str, index: int, status: ItemStatus) -> Item:
    """Convert a row that ends with the columns of `get_item_columns`."""
    # Unpacked by position: attribute access on a Row is slow, and exports convert every row.
    values = row[-_COLUMN_COUNT:]
    source, custom_id, model, cached, final_url, error_code, error_message, *result_values = values
    queue_ms, fetch_ms, decode_ms, inference_ms, total_ms, *caption_values = result_values
    model_caption, confidence, truncated, details, correction = caption_values
    is_reviewed = correction is not None
    return Item(
        id=item_id,
        index=index,
        custom_id=custom_id,
        source=source,
        status=status,
        caption=correction if is_reviewed else model_caption,
        confidence=confidence,
        truncated=bool(truncated),
        reviewed=is_reviewed,
        model_caption=model_caption if is_reviewed else None,
        model=model,
        cached=bool(cached),
        error=error_code and ErrorInfo(code=error_code, message=error_message),
        timings_ms=Timings(
            queue=queue_ms, fetch=fetch_ms, decode=decode_ms, inference=inference_ms, total=total_ms
        ),
        final_url=final_url,
        **(details or {}),
    )
