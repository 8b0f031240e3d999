"""A URL list as rows of cells, from delimited text, JSON or a workbook."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from captiond_core.tabular import columns
from captiond_core.tabular.delimited import SEPARATOR_LINE, detect_delimiter, split_rows
from captiond_core.tabular.json_rows import read_json_rows
from captiond_core.tabular.text import (
    IMAGE_SUFFIX_PATTERN,
    JSON_START,
    WORKBOOK_SIGNATURES,
    InvalidInputFileError,
    TableRow,
    decode_text,
    iter_lines,
    to_cell,
)
from captiond_core.tabular.url_cells import is_url, split_urls

SAMPLE_ROW_COUNT = 1000
_COMPLETE_IMAGE_URL = re.compile(rf"[^?]*{IMAGE_SUFFIX_PATTERN}")


@dataclass(frozen=True)
class Table:
    rows: Iterator[TableRow]  # without blank lines
    header: TableRow | None = None  # set only for JSON; other formats need header detection
    delimiter: str | None = None
    encoding_warning: str | None = None


def read_table(content: bytes, *, url_columns: Sequence[str], encoding: str | None) -> Table:
    if content.startswith(WORKBOOK_SIGNATURES):
        from captiond_core.tabular.workbooks import read_workbook_rows  # slow to import

        return Table(read_workbook_rows(content))
    text, encoding_warning = decode_text(content, encoding)
    if JSON_START.match(text):
        header, rows = read_json_rows(text, url_columns)
        return Table(rows, header=header, encoding_warning=encoding_warning)
    delimiter = _detect_list_delimiter(text, url_columns)
    if delimiter:
        rows = split_rows(iter_lines(text), delimiter, is_key=is_url)
        if SEPARATOR_LINE.match(text):
            rows = islice(rows, 1, None)
    else:  # one URL per line, so commas and semicolons belong to the URL
        lines = enumerate(iter_lines(text), start=1)
        rows = (
            TableRow(line_number, [_unquote_line(to_cell(line))]) for line_number, line in lines
        )
    return Table(
        (row for row in rows if any(row.cells)),
        delimiter=delimiter,
        encoding_warning=encoding_warning,
    )


def _detect_list_delimiter(text: str, url_columns: Sequence[str]) -> str | None:
    """Return the delimiter, or None for a single-column list. Raise if it is ambiguous."""
    sample_lines = list(islice(filter(str.strip, iter_lines(text)), SAMPLE_ROW_COUNT))
    url_line_count = sum("://" in line for line in sample_lines)
    is_header = partial(columns.is_header, url_columns=url_columns)
    ambiguity_messages = []

    def score_rows(rows: list[list[str]], delimiter: str) -> tuple[int, int, int] | None:
        data_rows = [cells for cells in rows if len(cells) > 1 and any(map(is_url, cells))]
        if not data_rows:
            return None
        leading_rows = rows[: rows.index(data_rows[0])]
        header_width = max((len(cells) for cells in leading_rows if is_header(cells)), default=0)
        multi_column_row_count = sum(_is_multi_column(cells, delimiter) for cells in data_rows)
        if header_width > 1:
            return header_width, multi_column_row_count, len(data_rows)
        score = (0, multi_column_row_count, len(data_rows))
        if 2 * multi_column_row_count > url_line_count:
            return score
        is_rectangular = len(data_rows) == url_line_count and len(set(map(len, data_rows))) == 1
        if is_rectangular and _has_trailing_id_column(data_rows):
            if leading_rows and len(leading_rows[-1]) == len(data_rows[0]):
                return score  # the preceding row is a header with unrecognized labels
            if not header_width:
                ambiguity_messages.append(
                    f"The {delimiter!r} in {delimiter.join(data_rows[0])[:200]} could be part of "
                    "the URL or start another column. "
                    f"Add a header line: `url`, or `url{delimiter}custom_id`."
                )
        return None

    delimiter = detect_delimiter(text, sample_lines, is_key=is_url, score_rows=score_rows)
    if delimiter is None and ambiguity_messages:
        raise InvalidInputFileError(ambiguity_messages[-1])
    return delimiter


def _is_multi_column(cells: list[str], delimiter: str) -> bool:
    """Return whether `cells` cannot be one URL that contains `delimiter`."""
    first_cell = cells[0]
    if delimiter == "\t" or not is_url(first_cell) or _COMPLETE_IMAGE_URL.fullmatch(first_cell):
        return True
    other_cells = list(filter(None, cells[1:]))
    if other_cells and len(split_urls(delimiter.join(cells))) == 1:  # possibly with nested URLs
        return False
    # A non-URL cell can be part of the URL in `first_cell` only as its path or query.
    return all(is_url(cell) or ("/" not in cell and "?" not in first_cell) for cell in other_cells)


def _has_trailing_id_column(data_rows: list[list[str]]) -> bool:
    """Return False if the last cells resemble URL parts or are all equal, as in `?crop=1,2`."""
    last_cells = {cells[-1] for cells in data_rows}
    if any(re.search(rf"[/=&]|{IMAGE_SUFFIX_PATTERN}$", cell) for cell in last_cells):
        return False
    return len(last_cells) > 1 or len(data_rows) == 1


def _unquote_line(line: str) -> str:
    return line[1:-1].replace('""', '"') if re.fullmatch('".*"', line) else line
