"""Parses caption files in JSON and JSON Lines."""

from collections.abc import Iterator
from typing import Any

from captiond_core.tabular.text import iter_json_values, to_cell
from captiond_training.data.errors import DatasetError
from captiond_training.data.fields import (
    IMAGE_KEYS,
    CaptionRecord,
    CaptionRole,
    extract_captions,
    find_caption_keys,
    normalize_fields,
)

_ENTRY_LIST_KEYS = ("images", "items", "data")


def parse_records(text: str, role: CaptionRole) -> Iterator[CaptionRecord]:
    for line_number, value in iter_json_values(text):
        fields = normalize_fields(value)
        if isinstance(fields.get("annotations"), list):
            yield from _parse_coco(fields.get("images") or [], fields["annotations"])
        else:
            for entry_number, entry in enumerate(_extract_entries(value, fields), start=1):
                yield _parse_entry(entry, entry_number, line_number, role)


def _extract_entries(document: Any, fields: dict[str, Any]) -> list[Any]:
    """Return one entry per record of `document`. `fields` is `document` with normalized keys."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    for entries in map(fields.get, _ENTRY_LIST_KEYS):
        if isinstance(entries, list) and entries and isinstance(entries[0], dict):
            return entries
    image_field = next((fields[key] for key in IMAGE_KEYS if key in fields), None)
    if image_field is None:  # a mapping from file names to captions
        return [{"image": name, "caption": captions} for name, captions in document.items()]
    if not isinstance(image_field, list | dict) or "path" in image_field:
        return [document]
    # A column-oriented table, as written by pandas and the datasets library.
    columns = {
        name: dict(enumerate(column)) if isinstance(column, list) else column
        for name, column in document.items()
        if isinstance(column, list | dict)
    }
    row_keys = range(len(image_field)) if isinstance(image_field, list) else image_field
    return [{name: column.get(key) for name, column in columns.items()} for key in row_keys]


def _parse_coco(images: list[Any], annotations: list[Any]) -> Iterator[CaptionRecord]:
    records_by_id: dict[str, CaptionRecord] = {}
    for image in map(normalize_fields, images):
        record = CaptionRecord.from_fields(image, ())
        image_id = to_cell(image.get("id"))
        if records_by_id.setdefault(image_id, record).image != record.image:
            raise DatasetError(f"Two images have the id {image_id}.")
    for annotation_number, annotation in enumerate(map(normalize_fields, annotations), start=1):
        if "caption" not in annotation or "imageid" not in annotation:
            raise DatasetError(
                f"Annotation {annotation_number} must have `image_id` and `caption`."
            )
        image_id = to_cell(annotation["imageid"])
        record = records_by_id.get(image_id) or CaptionRecord(image_id, ())
        captions = extract_captions(annotation["caption"])
        yield CaptionRecord(record.image, captions, image_id, record.split)


def _parse_entry(
    entry: Any, entry_number: int, line_number: int, role: CaptionRole
) -> CaptionRecord:
    fields = normalize_fields(entry)
    caption_keys = find_caption_keys(tuple(fields), role)
    record = CaptionRecord.from_fields(
        fields, extract_captions([fields[key] for key in caption_keys])
    )
    if not (record.image and caption_keys):
        raise DatasetError(
            f"Entry {entry_number} must have an image (`file_name` or `image_id`) and a `caption`, "
            f"but is {str(entry)[:120]}, in the JSON that starts on line {line_number}."
        )
    return record
