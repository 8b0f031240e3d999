"""A workbook as rows, in memory proportional to its filled cells.

calamine allocates a sheet's whole bounding box, which is gigabytes if one cell is distant. It
therefore reads only dense sheets, and the formats that cannot be packed have other readers.
"""

import io
import zipfile
from collections.abc import Iterator

from captiond_core.errors import CaptiondError
from captiond_core.tabular.text import InvalidInputFileError, TableRow
from captiond_core.tabular.url_cells import is_url
from captiond_core.tabular.workbooks.ods import read_ods
from captiond_core.tabular.workbooks.sheet import Sheet
from captiond_core.tabular.workbooks.xls import read_xls
from captiond_core.tabular.workbooks.xlsx import read_xlsx

MAX_UNCOMPRESSED_BYTES = 2**31
_MAX_NUMBERED_COLUMNS = 256  # bounds the row width when a distant cell has a URL


def read_workbook_rows(content: bytes) -> Iterator[TableRow]:
    """Return the rows of the only sheet that has URLs, as cell text or as hyperlink targets."""
    try:
        sheets = list(filter(_apply_links, _read_sheets(content)))
    except CaptiondError:
        raise
    except Exception as error:  # on a corrupt file, the parsers raise many exception types
        raise InvalidInputFileError(f"The file cannot be read as a workbook: {error}.") from None
    if len(sheets) > 1:
        sheet_names = " and ".join(sheet.name for sheet in sheets)
        raise InvalidInputFileError(
            f"The sheets {sheet_names} each have URLs. Save one sheet as CSV."
        )
    return _to_rows(sheets[0]) if sheets else iter(())


def _read_sheets(content: bytes) -> Iterator[Sheet]:
    if not content.startswith(b"PK"):
        return read_xls(content)
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(part.file_size for part in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
        raise InvalidInputFileError(
            f"The workbook is over {MAX_UNCOMPRESSED_BYTES:,} bytes uncompressed. Split the list."
        )
    return read_ods(archive) if "content.xml" in archive.namelist() else read_xlsx(archive, content)


def _apply_links(sheet: Sheet) -> bool:
    """Replace the text of linked cells with their targets, and return whether `sheet` has URLs."""
    url_column_indexes = _find_url_columns(sheet) if sheet.links else set()
    for (row_index, column_index), target in sheet.links.items():
        # If a column has URLs as text, hyperlinks in other columns are assumed to be page URLs.
        if column_index in url_column_indexes or not url_column_indexes:
            cells = sheet.rows.setdefault(row_index, {})
            if not is_url(cells.get(column_index, "")):
                cells[column_index] = target
    return any(any(map(is_url, cells.values())) for cells in sheet.rows.values())


def _find_url_columns(sheet: Sheet) -> set[int]:
    column_indexes: set[int] = set()
    for cells in sheet.rows.values():
        for column_index, cell in cells.items():
            if column_index not in column_indexes and is_url(cell):
                column_indexes.add(column_index)
    return column_indexes


def _to_rows(sheet: Sheet) -> Iterator[TableRow]:
    # Empty columns are dropped, except before a column of URLs, which may be selected by number.
    numbered_column_count = min(max(_find_url_columns(sheet)), _MAX_NUMBERED_COLUMNS)
    used_indexes = set().union(*sheet.rows.values())
    column_indexes = sorted(used_indexes.union(range(numbered_column_count)))
    for row_index in sorted(sheet.rows):
        cells = sheet.rows.pop(row_index)
        yield TableRow(
            row_index + 1, [cells.get(column_index, "") for column_index in column_indexes]
        )
