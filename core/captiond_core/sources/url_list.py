"""A file that lists image URLs, as a source."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice

from more_itertools import always_iterable

from captiond_core.errors import CaptiondError
from captiond_core.filesystem.base import FileSystem, read_limited_bytes
from captiond_core.filesystem.entries import MAX_SOURCE_CHARS, Entry
from captiond_core.schemas.options import MAX_CONTEXT_CHARS, MAX_LABEL_CHARS, Options
from captiond_core.tabular.columns import Layout, detect_layout, get_cell, has_url
from captiond_core.tabular.rows import SAMPLE_ROW_COUNT, Table, read_table
from captiond_core.tabular.text import IMAGE_SUFFIX_PATTERN, InvalidInputFileError, TableRow
from captiond_core.tabular.url_cells import is_image_url, is_url, is_url_like, split_urls

MAX_LIST_BYTES = 2**28

_COMMENT = re.compile(r"```|#+(\s|$)")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_TRAILING_IMAGE_SUFFIX = re.compile(f"{IMAGE_SUFFIX_PATTERN}$")


@dataclass(frozen=True)
class UrlListSource:
    filesystem: FileSystem
    location: str
    url_column: str | Sequence[str] | None = None
    encoding: str | None = None

    def scan(self) -> Iterator[Entry]:
        """Yield the warnings, then an entry for each URL and for each row without a URL."""
        try:
            yield from self._parse_list()
        except CaptiondError as error:
            raise CaptiondError(error.code, f"{self.location}: {error.message}") from None

    def _parse_list(self) -> Iterator[Entry]:
        with self.filesystem.open(self.location) as file:
            content = read_limited_bytes(file, MAX_LIST_BYTES + 1)
        if len(content) > MAX_LIST_BYTES:
            raise InvalidInputFileError(f"The list is over {MAX_LIST_BYTES:,} bytes. Split it.")
        url_columns = list(always_iterable(self.url_column))
        table = read_table(content, url_columns=url_columns, encoding=self.encoding)
        layout = detect_layout(_read_sample(table.rows), table.header, url_columns)
        for warning in filter(None, [table.encoding_warning, *layout.warnings]):
            yield Entry(self.location, "note", note=warning[:MAX_LABEL_CHARS])
        yield from _read_entries(table, layout)


def _read_sample(rows: Iterator[TableRow]) -> list[TableRow]:
    sample_rows = list(islice(rows, SAMPLE_ROW_COUNT))
    while not any(map(has_url, sample_rows[-SAMPLE_ROW_COUNT:])):
        additional_rows = list(islice(rows, SAMPLE_ROW_COUNT))
        if not additional_rows:
            raise InvalidInputFileError("The list has no URL that starts with http:// or https://.")
        sample_rows += additional_rows
    return sample_rows


def _read_entries(table: Table, layout: Layout) -> Iterator[Entry]:
    rank_counter = count()
    header_cells = layout.header.cells if layout.header else None
    column_count = (
        len(header_cells) if header_cells else max(len(row.cells) for row in layout.data_rows)
    )
    # Data rows may have a trailing delimiter that the header lacks, which adds an empty cell.
    padded_column_count = max(
        column_count, min(len(row.cells) for row in layout.data_rows if has_url(row))
    )
    for row in chain(layout.data_rows, table.rows):
        if row.cells == header_cells:  # a repeated header, from concatenated files
            continue
        cells = [cell for index in layout.url_indexes if (cell := get_cell(row, index))]
        if row.cells[0].startswith(("#", "```")) and not any(map(is_url, cells)):
            if _is_comment(row, column_count):
                continue
            cells = [cell for cell in cells if is_url_like(cell) and cell != row.cells[0]]
        elif table.delimiter and (
            len(row.cells) > padded_column_count or any(row.cells[column_count:])
        ):
            row = _resolve_extra_cells(row, layout, column_count, table.delimiter)
            cells = [cell for index in layout.url_indexes if (cell := get_cell(row, index))]
        if not cells:
            yield Entry(
                f"Row {row.number}", "skipped", note="The row has no URL.", skip_reason="no URL"
            )
            continue
        custom_id = get_cell(row, layout.id_index) or row.parent_id or None
        if custom_id and len(custom_id) > MAX_LABEL_CHARS:
            raise InvalidInputFileError(
                f"The id in row {row.number} is over {MAX_LABEL_CHARS:,} characters."
            )
        context = get_cell(row, layout.context_index)[:MAX_CONTEXT_CHARS] or None
        options = row.options
        if options and options.context:
            context = options.context
            options = _remove_context(options)
        for cell in cells:
            for url in split_urls(cell):
                yield Entry(
                    url[: MAX_SOURCE_CHARS + 1],  # an overlong URL still fails validation
                    rank=next(rank_counter),
                    custom_id=custom_id,
                    context=context,
                    options=options,
                )


def _is_comment(row: TableRow, column_count: int) -> bool:
    """Return whether `row` is a comment. The id `#1001` and the error value `#N/A` are data."""
    if len(row.cells) == 1:
        return not _SPREADSHEET_ERROR.fullmatch(row.cells[0])
    is_table_row = len(row.cells) == column_count and any(row.cells[1:])
    return not is_table_row and _COMMENT.match(row.cells[0]) is not None


def _resolve_extra_cells(
    row: TableRow, layout: Layout, column_count: int, delimiter: str
) -> TableRow:
    """Interpret a row with more than `column_count` cells.

    The cause is an unquoted delimiter or a trailing comment. Raise if those two interpretations
    result in different URLs, ids or context.
    """
    first_url_index = min(layout.url_indexes)
    last_url_index = max(layout.url_indexes)
    extra_cells = list(filter(None, row.cells[column_count:]))
    if (
        last_url_index == column_count - 1
        and extra_cells
        and all(map(is_url, [row.cells[last_url_index], *extra_cells]))
    ):
        return row._replace(
            cells=[
                *row.cells[:last_url_index],
                delimiter.join([row.cells[last_url_index], *extra_cells]),
            ]
        )
    url = get_cell(row, last_url_index)
    next_cell = get_cell(row, last_url_index + 1)
    is_url_shifted = not is_url(get_cell(row, first_url_index)) and any(
        map(is_url, row.cells[first_url_index:])
    )
    is_url_truncated = bool(extra_cells and url) and (
        not _TRAILING_IMAGE_SUFFIX.search(url) or is_image_url(next_cell)
    )
    # A URL in the expected column shows that no cell before it has shifted.
    id_index = layout.id_index or 0
    context_index = layout.context_index or 0
    is_id_shifted = id_index > last_url_index + 1 and any(row.cells[id_index + 1 :])
    is_context_truncated = context_index > last_url_index and any(row.cells[context_index + 1 :])
    if (
        (extra_cells and is_url_shifted)
        or is_url_truncated
        or (url and (is_id_shifted or is_context_truncated))
    ):
        raise InvalidInputFileError(
            f"Row {row.number} has more cells than the header. "
            f"Quote any value that contains {delimiter!r}."
        )
    return row


def _remove_context(options: Options) -> Options | None:
    values = options.model_dump(exclude_unset=True, exclude={"context"})
    return Options.model_validate(values) if values else None
