"""Detection of a URL list's header row and of its URL, id and context columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from captiond_core.tabular.text import InvalidInputFileError, TableRow
from captiond_core.tabular.url_cells import is_array, is_image_url, is_url, is_url_like

URL_LABEL = re.compile(
    r"(image|img|photo|picture)?(url|uri|link|src)s?|(image|img|photo|picture)s?"
)
ID_LABELS = ("customid", "id", "sku", "variantsku")  # in order of precedence

_IMAGE_LABEL = re.compile(r"image|img|photo|picture|thumb")


@dataclass(frozen=True)
class Layout:
    header: TableRow | None
    data_rows: list[TableRow]  # the sampled rows, without the title and header rows
    url_indexes: list[int]
    id_index: int | None
    context_index: int | None
    warnings: list[str]


def detect_layout(
    sample_rows: list[TableRow], header: TableRow | None, url_columns: Sequence[str]
) -> Layout:
    """Detect the columns, and the header if `header` is None. `sample_rows` must have a URL."""
    first_data_index = 0
    if header is None:
        header = _find_header(sample_rows, url_columns)
        first_data_index = (
            sample_rows.index(header) + 1 if header else _find_first_data_index(sample_rows)
        )
    data_rows = sample_rows[first_data_index:]
    labels = list(map(normalize_label, header.cells)) if header else []
    columns = _UrlColumns(data_rows, header.cells if header else [])
    url_indexes = columns.resolve_indexes(url_columns) if url_columns else [columns.detect_index()]
    warnings = [] if url_columns else columns.describe_unused_columns(url_indexes[0])
    # Rows above the data are skipped as titles, with a warning if one resembles data.
    title_rows = [
        row for row in sample_rows[:first_data_index] if row is not header and _resembles_data(row)
    ]
    if title_rows:
        warnings.append(
            f"Row {title_rows[0].number} was skipped as a title. "
            f"Data starts at row {data_rows[0].number}."
        )
    if header:
        id_index = next((labels.index(label) for label in ID_LABELS if label in labels), None)
    else:
        id_index = _find_only_text_column(data_rows, url_indexes)
    context_index = labels.index("context") if "context" in labels else None
    return Layout(header, data_rows, url_indexes, id_index, context_index, warnings)


def is_header(cells: list[str], *, url_columns: Sequence[str]) -> bool:
    if any(map(is_url, cells)):
        return False
    labels = set(map(normalize_label, cells))
    requested_labels = {normalize_label(name) for name in url_columns if not name.isdecimal()}
    return bool(labels & {"customid", *requested_labels}) or any(map(URL_LABEL.fullmatch, labels))


def has_url(row: TableRow) -> bool:
    return any(map(is_url, row.cells))


def get_cell(row: TableRow, index: int | None) -> str:
    return row.cells[index] if index is not None and index < len(row.cells) else ""


def normalize_label(label: str) -> str:
    return re.sub(r"[\W_]", "", label.casefold())


def _find_header(sample_rows: list[TableRow], url_columns: Sequence[str]) -> TableRow | None:
    """Return the row that labels the URL column, or else the last full-width row above the data."""
    candidates: list[TableRow] = []
    for row in sample_rows:
        if candidates and has_url(row):
            # A title or data row can also contain a label such as "Photo", so compare scores.
            return max(
                reversed(candidates),
                key=lambda candidate: _score_header(candidate, row, url_columns),
            )
        if is_header(row.cells, url_columns=url_columns):
            candidates.append(row)
        elif has_url(row) and row is not sample_rows[0]:  # a title row may contain a URL
            break
    first_data_index = _find_first_data_index(sample_rows)
    filled_indexes = [
        index for index, cell in enumerate(sample_rows[first_data_index].cells) if cell
    ]
    full_width_rows = [
        row
        for row in sample_rows[:first_data_index]
        if all(get_cell(row, index) for index in filled_indexes)
    ]
    return full_width_rows[-1] if full_width_rows else None


def _score_header(candidate: TableRow, data_row: TableRow, url_columns: Sequence[str]) -> int:
    """Count the recognized labels. A URL label counts only if `data_row` has a URL below it."""
    return sum(
        normalize_label(label) in (*ID_LABELS, "context")
        or (is_url(get_cell(data_row, index)) and is_header([label], url_columns=url_columns))
        for index, label in enumerate(candidate.cells)
    )


def _find_first_data_index(sample_rows: list[TableRow]) -> int:
    return next(index for index, row in enumerate(sample_rows) if any(map(is_url_like, row.cells)))


def _resembles_data(row: TableRow) -> bool:
    return (
        any(map(is_url_like, row.cells))
        or sum(map(bool, row.cells)) > 1
        or row.cells[0].isdecimal()
    )


def _find_only_text_column(data_rows: list[TableRow], url_indexes: list[int]) -> int | None:
    indexes = {
        index
        for row in data_rows
        if any(get_cell(row, url_index) for url_index in url_indexes)
        for index, cell in enumerate(row.cells)
        if cell and not is_url(cell) and index not in url_indexes
    }
    return indexes.pop() if len(indexes) == 1 else None


class _UrlColumns:
    """The columns that have URLs in the sampled rows."""

    def __init__(self, data_rows: list[TableRow], column_names: list[str]) -> None:
        self._names = column_names
        self._labels = list(map(normalize_label, column_names))
        urls_by_index: dict[int, list[str]] = {}
        for row in data_rows:
            for index, cell in enumerate(row.cells):
                if is_url(cell):
                    urls_by_index.setdefault(index, []).append(cell)
        self._urls_by_index = urls_by_index
        self._indexes = sorted(
            index for index in urls_by_index if index < len(column_names)
        ) or sorted(urls_by_index)

    def resolve_indexes(self, url_columns: Sequence[str]) -> list[int]:
        """Return the indexes of `url_columns`, which are names or 1-based numbers."""
        # If one requested column has URLs, the others may be empty throughout the sample.
        has_urls = any(self._find_index(name) in self._indexes for name in url_columns)
        indexes = []
        for name in url_columns:
            index = self._find_index(name)
            is_named = normalize_label(name) in self._labels
            if index is None or not (
                is_named
                or index in self._indexes
                or (has_urls and index < (len(self._names) or max(self._indexes) + 1))
            ):
                raise InvalidInputFileError(
                    f"The list has no column {name!r}. "
                    f"There are URLs in {self._format_columns(self._indexes)}."
                )
            indexes.append(index)
        return list(dict.fromkeys(indexes))

    def detect_index(self) -> int:
        scalar_indexes = [
            index for index in self._indexes if not all(map(is_array, self._urls_by_index[index]))
        ]
        indexes = scalar_indexes or self._indexes
        labeled_indexes = [
            index for index in indexes if URL_LABEL.fullmatch(self._get_label(index))
        ]
        candidates = labeled_indexes or indexes
        if len(candidates) == 1 and not self._has_images(candidates[0]):
            # A `url` column next to an image column usually has web page URLs.
            candidates = sorted({*candidates, *filter(self._has_images, self._indexes)})
        if len(candidates) > 1:
            raise InvalidInputFileError(
                f"The columns {self._format_columns(self._indexes)} have URLs. "
                "Select with --url-column, which can be repeated."
            )
        return candidates[0]

    def describe_unused_columns(self, used_index: int) -> list[str]:
        has_image_urls = any(map(is_image_url, self._urls_by_index[used_index]))
        unused_indexes = [
            index
            for index in self._indexes
            if index != used_index and (self._has_images(index) or not has_image_urls)
        ]
        if not unused_indexes:
            return []
        return [
            f"URLs were read from {self._format_columns([used_index])}, and not from "
            f"{self._format_columns(unused_indexes)}. "
            "Select with --url-column, which can be repeated."
        ]

    def _find_index(self, column_name: str) -> int | None:
        if (label := normalize_label(column_name)) in self._labels:
            return self._labels.index(label)
        return int(column_name) - 1 if column_name.isdecimal() and int(column_name) > 0 else None

    def _has_images(self, index: int) -> bool:
        is_labeled = _IMAGE_LABEL.search(self._get_label(index)) is not None
        return is_labeled or any(map(is_image_url, self._urls_by_index[index]))

    def _get_label(self, index: int) -> str:
        return self._labels[index] if index < len(self._labels) else ""

    def _format_columns(self, indexes: list[int]) -> str:
        return " and ".join(
            repr(self._names[index][:100]) if index < len(self._names) else str(index + 1)
            for index in indexes
        )
