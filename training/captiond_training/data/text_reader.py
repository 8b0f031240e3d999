"""Parses caption files in the Flickr token format and in CSV."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from captiond_core.tabular.delimited import DELIMITERS, detect_delimiter, split_rows
from captiond_core.tabular.text import IMAGE_SUFFIX_PATTERN, TableRow, iter_lines, to_cell
from captiond_training.data.errors import DatasetError
from captiond_training.data.fields import (
    IMAGE_KEYS,
    CaptionRecord,
    CaptionRole,
    extract_captions,
    find_caption_keys,
    normalize_key,
)

_TOKEN_LINE = re.compile(rf'"?([^\t]+?{IMAGE_SUFFIX_PATTERN}(?:\.\d)?)#\d+"?[\s,;|](.*)')
_IMAGE_SUFFIX = re.compile(rf"{IMAGE_SUFFIX_PATTERN}$")
_LEADING_IMAGE_NAME = re.compile(rf"[^\s#]*{IMAGE_SUFFIX_PATTERN}")
# A line that contains an image name, or closes a quote that an earlier line opened.
_MALFORMED_TOKEN_LINE = re.compile(rf'{IMAGE_SUFFIX_PATTERN}|^[^"]*"\s*$')
# A file name, a URL, or an id (one word that contains a digit).
_IMAGE_KEY = re.compile(rf".*{IMAGE_SUFFIX_PATTERN}|https?://\S+|(?=\D*+\d)[\w/-]+")
_COMMENT_PREFIXES = ("#", "```")
_SAMPLE_ROW_COUNT = 100


def parse_records(text: str, role: CaptionRole) -> Iterator[CaptionRecord]:
    lines = list(iter_lines(text))
    sample_lines = list(
        islice((line for line in lines if any(map(str.isalnum, line))), _SAMPLE_ROW_COUNT)
    )
    if 2 * sum(bool(_TOKEN_LINE.match(line)) for line in sample_lines) > len(sample_lines):
        return _parse_token_lines(lines)
    delimiter = detect_delimiter(
        text,
        sample_lines,
        is_key=_IMAGE_KEY.fullmatch,
        score_rows=lambda rows, _: _score_rows(rows, role),
    )
    delimiter = delimiter or DELIMITERS[0]
    rows = split_rows(lines, delimiter, is_key=_IMAGE_KEY.fullmatch)
    return _parse_table([row for row in rows if any(row.cells)], delimiter, role)


def _parse_token_lines(lines: Iterable[str]) -> Iterator[CaptionRecord]:
    """Parse `NAME.jpg#0<tab>caption` lines. Quotes are literal unless they enclose the caption."""
    has_records = False
    for line_number, line in enumerate(lines, start=1):
        match = _TOKEN_LINE.match(to_cell(line) + " ")
        caption = match[2].strip("\t ,;|") if match else ""
        if match and "\t" not in caption:
            has_records = True
            if re.fullmatch(r'"([^"]|"")*"', caption):
                caption = caption[1:-1].replace('""', '"')
            yield CaptionRecord(match[1].strip(), extract_captions(caption))
        elif (
            match
            or _LEADING_IMAGE_NAME.match(line)
            or (has_records and _MALFORMED_TOKEN_LINE.search(line))
        ):
            raise DatasetError(f"Line {line_number} must be only NAME.jpg#0, a tab and a caption.")
        elif has_records and any(map(str.isalnum, line)) and not line.startswith(_COMMENT_PREFIXES):
            yield CaptionRecord(to_cell(line), ())  # reported later as a missing image


def _score_rows(rows: list[list[str]], role: CaptionRole) -> tuple[bool, int]:
    """Score a delimiter by whether `rows` has a header, then by the count of image rows."""
    multi_cell_rows = [cells for cells in rows if len(cells) > 1]
    image_row_count = sum(any(map(_IMAGE_SUFFIX.search, cells)) for cells in multi_cell_rows)
    return any(_is_header(cells, role) for cells in multi_cell_rows), image_row_count


def _parse_table(
    rows: list[TableRow], delimiter: str, role: CaptionRole
) -> Iterator[CaptionRecord]:
    header, rows = _split_header(rows, delimiter, role)
    keys = tuple(map(normalize_key, header))
    caption_indices = [
        index for index, key in enumerate(keys) if key in find_caption_keys(keys, role)
    ]
    last_column_index = len(keys) - 1
    for row in rows:
        if row.cells == header:  # concatenated files repeat the header
            continue
        cells = row.cells + [""] * (len(keys) - len(row.cells))
        if any(cells[len(keys) :]):
            if caption_indices != [last_column_index] or delimiter == "\t":
                raise DatasetError(
                    f"Line {row.number} has more cells than the header. "
                    f"Quote captions that contain {delimiter!r}."
                )
            cells[last_column_index:] = [
                f"{delimiter} ".join(filter(None, cells[last_column_index:]))
            ]
        elif len(row.cells) == last_column_index and (
            match := re.fullmatch(r"\d+\s+(\D.*)", row.cells[-1])
        ):
            cells[last_column_index] = match[1]  # one row of Flickr30k lacks its last delimiter
        captions = extract_captions([cells[index] for index in caption_indices])
        record = CaptionRecord.from_fields(dict(zip(keys, cells, strict=False)), captions)
        if record.captions and not record.image:
            raise DatasetError(f"Line {row.number} has a caption but no image name.")
        # Yield a single-cell row only if `role` is "references", to report it as excluded.
        should_report = role == "references" and not record.image.startswith(_COMMENT_PREFIXES)
        if record.image and (len(row.cells) > 1 or should_report):
            yield record


def _is_header(cells: list[str], role: CaptionRole) -> bool:
    keys = tuple(map(normalize_key, cells))
    return any(key in IMAGE_KEYS for key in keys) and bool(find_caption_keys(keys, role))


def _split_header(
    rows: list[TableRow], delimiter: str, role: CaptionRole
) -> tuple[list[str], list[TableRow]]:
    """Return the header and the data rows. The header of a two-column table can be inferred."""
    sample_rows = rows[:_SAMPLE_ROW_COUNT]
    for index, row in enumerate(sample_rows):
        if _is_header(row.cells, role):
            return row.cells, rows[index + 1 :]
    for index, row in enumerate(sample_rows):
        cells = list(filter(None, row.cells))
        if len(cells) > 1 and any(map(_IMAGE_SUFFIX.search, cells)):
            data_rows = rows[index:]
            cell_counts = {sum(map(bool, data_row.cells)) for data_row in data_rows}
            # If only some rows exceed 2 cells, the cause is unquoted commas, not a third column.
            if cell_counts == {2} or (2 in cell_counts and delimiter == ","):
                is_image_first = _IMAGE_SUFFIX.search(cells[0])
                return ["image", "caption"] if is_image_first else ["caption", "image"], data_rows
            break
    first_line = delimiter.join(rows[0].cells)[:120] if rows else ""
    raise DatasetError(
        f"Cannot infer the columns from {first_line!r}. Add the header `image,caption`, "
        "or use COCO JSON, Karpathy JSON, JSON Lines or a Flickr token file."
    )
