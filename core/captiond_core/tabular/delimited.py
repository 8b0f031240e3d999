"""CSV and TSV as rows, whether or not the writer escaped the quotes in its values."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import Enum

from captiond_core.tabular.text import InvalidInputFileError, TableRow, to_cell

DELIMITERS = "\t;,|"
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s', re.IGNORECASE)  # Excel's delimiter declaration

# Cells with these delimiters are rarely quoted, so an unbalanced quote is read literally.
_UNQUOTED_DELIMITERS = "\t|"

csv.field_size_limit(2**31 - 1)  # the default is 128 KiB; callers limit the file's size

CellPredicate = Callable[[str], object]
DelimiterScorer = Callable[[list[list[str]], str], tuple[int, ...] | None]


def detect_delimiter(
    text: str, sample_lines: list[str], *, is_key: CellPredicate, score_rows: DelimiterScorer
) -> str | None:
    """Return the delimiter that `text` declares, or else the one with the highest score.

    `score_rows` receives the cells of `sample_lines` as split by one delimiter, and that delimiter.
    It returns None to reject the delimiter. Ties are resolved in the order of `DELIMITERS`.
    """
    if declaration := SEPARATOR_LINE.match(text):
        return declaration[1]
    scores = {}
    for delimiter in DELIMITERS:
        rows = split_rows(sample_lines, delimiter, is_key=is_key, strict=False)
        score = score_rows([row.cells for row in rows], delimiter)
        if score is not None:
            scores[delimiter] = score
    return max(scores, key=scores.__getitem__, default=None)


def split_rows(
    lines: Iterable[str], delimiter: str, *, is_key: CellPredicate, strict: bool = True
) -> Iterator[TableRow]:
    """Yield the rows of `lines`.

    `is_key` recognizes the cell that identifies a row, such as a URL or a file name.
    If `strict`, an ambiguous quote raises an error; otherwise it is read as text.
    """
    line_buffer = _LineBuffer(lines)
    reader = csv.reader(line_buffer, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    column_count = 0
    stray_quote: _StrayQuote | None
    while True:
        record_lines = line_buffer.start_record()
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = []
            stray_quote = _classify_invalid_record(record_lines, delimiter)
        else:
            if cells is None:
                return
            stray_quote = _classify_record(record_lines, cells, delimiter, is_key, column_count)
        if stray_quote is None:
            records = [(cells, len(record_lines))]
        elif strict and stray_quote is not _StrayQuote.LITERAL:
            last_line_number = line_number + len(record_lines) - 1
            raise InvalidInputFileError(
                f"Line {line_number} {stray_quote.value.format(last_line_number)}. "
                'Enclose the value in quotes, and escape each " inside it as "".'
            )
        else:
            # Only the last line can start a quoted cell. Reparsing every line would be quadratic.
            if len(record_lines) > 1:
                line_buffer.push_back_line(record_lines.pop())
            records = [(_split_line(line, delimiter), 1) for line in record_lines]
        for cells, line_count in records:
            yield TableRow(line_number, [cell.strip().strip("\ufeff\u200b") for cell in cells])
            line_number += line_count
            column_count = len(cells) if any(cells) else column_count


class _StrayQuote(Enum):
    LITERAL = "has a quote that is part of its value"
    INVALID = "is not CSV: a quote is not closed or not doubled"
    ENCLOSES_ROWS = "opens a quote that closes on line {}, enclosing lines that resemble rows"


class _LineBuffer:
    """An iterator that records the lines of the current record, with pushback."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._pushback_lines: list[str] = []
        self._record_lines: list[str] = []

    def __iter__(self) -> "_LineBuffer":
        return self

    def __next__(self) -> str:
        line = self._pushback_lines.pop() if self._pushback_lines else next(self._lines)
        self._record_lines.append(line)
        return line

    def start_record(self) -> list[str]:
        self._record_lines = []
        return self._record_lines

    def push_back_line(self, line: str) -> None:
        self._pushback_lines.append(line)


def _split_line(line: str, delimiter: str) -> list[str]:
    """Split `line` leniently: unquote only well-formed quoted cells that contain no tab."""
    escaped_delimiter = re.escape(delimiter)
    cells = re.findall(
        rf'(?: *"((?:[^"\t]|"")*+)" *|([^{escaped_delimiter}]*)){escaped_delimiter}',
        line.rstrip("\r\n") + delimiter,
    )
    return [quoted_cell.replace('""', '"') or literal_cell for quoted_cell, literal_cell in cells]


def _classify_invalid_record(lines: list[str], delimiter: str) -> _StrayQuote:
    """Classify invalid CSV. An unambiguous value, such as `"Big" chair`, is read literally."""
    if delimiter in _UNQUOTED_DELIMITERS:
        return _StrayQuote.LITERAL
    is_unclosed = any(cell.lstrip().rfind('"') == 0 for cell in _split_line(lines[0], delimiter))
    if len(lines) > 1 or is_unclosed or '\\"' in lines[0]:
        return _StrayQuote.INVALID
    return _StrayQuote.LITERAL


def _classify_record(
    lines: list[str], cells: list[str], delimiter: str, is_key: CellPredicate, column_count: int
) -> _StrayQuote | None:
    """Detect a pair of stray quotes, which parses as valid CSV.

    `column_count` is the previous record's cell count.
    """
    if len(lines) == 1 and len(cells) == column_count:
        return None
    if len(lines) > 1 and _merges_keyed_rows(lines, cells, delimiter, is_key, column_count):
        is_literal = delimiter in _UNQUOTED_DELIMITERS
        return _StrayQuote.LITERAL if is_literal else _StrayQuote.ENCLOSES_ROWS
    tab_counts = {line.count("\t") for line in lines if line.strip("\r\n")}
    if delimiter == "\t" and column_count > 1 and tab_counts == {column_count - 1}:
        # Every line is a complete row, which is ambiguous only if the record is also complete.
        return _StrayQuote.ENCLOSES_ROWS if len(cells) == column_count else _StrayQuote.LITERAL
    return None


def _merges_keyed_rows(
    lines: list[str], cells: list[str], delimiter: str, is_key: CellPredicate, column_count: int
) -> bool:
    """Return whether two of a multi-line record's lines have a key in the same column."""
    quoted_text = "\n".join(cell for cell in cells if "\n" in cell or "\r" in cell)
    parts = map(str.strip, re.split(rf"[\r\n{re.escape(delimiter)}]", quoted_text))
    key_flags = [is_key(part) for part in parts if part]
    if len(cells) == column_count and not (
        any(key_flags) and quoted_text.count(delimiter) >= column_count - 1
    ):
        return False  # the record has `column_count` cells and no complete row is quoted
    if delimiter != "\t" and all(key_flags):  # several URLs in a cell
        return False
    # Commas are common in prose, so ignore lines with fewer cells than a table row.
    min_column_count = (
        2 if delimiter in _UNQUOTED_DELIMITERS else max(2, min(column_count, len(cells)))
    )
    if delimiter != "\t" and delimiter not in lines[-1]:  # the last line is not a table row
        return False
    key_counts = Counter(
        index
        for line_cells in (line.split(delimiter) for line in lines)
        if len(line_cells) >= min_column_count
        for index, cell in enumerate(line_cells)
        if is_key(to_cell(cell))
    )
    return max(key_counts.values(), default=0) > 1
