"""Excel 97-2003 workbooks."""

import io
from collections.abc import Iterator
from datetime import time
from functools import partial
from typing import Any

import xlrd  # type: ignore[import-untyped]

from captiond_core.tabular.workbooks.sheet import Sheet

_MAX_DATE_SERIAL = 2_957_003  # the year 9999 in either date system


def read_xls(content: bytes) -> Iterator[Sheet]:
    workbook = xlrd.open_workbook(
        file_contents=content,
        ragged_rows=True,
        logfile=io.StringIO(),  # stdout by default
        ignore_workbook_corruption=True,  # some writers overlap sectors, which Excel accepts
    )
    convert_value = partial(_convert_cell_value, workbook.datemode)
    for xlrd_sheet in workbook.sheets():
        sheet = Sheet(xlrd_sheet.name)
        for row_index in range(xlrd_sheet.nrows):
            sheet.set_row(
                row_index,
                map(
                    convert_value, xlrd_sheet.row_types(row_index), xlrd_sheet.row_values(row_index)
                ),
            )
        yield sheet


def _convert_cell_value(date_mode: int, cell_type: int, value: Any) -> object:
    """Return the value that calamine reads for the same cell in a newer format."""
    match cell_type:
        case xlrd.XL_CELL_ERROR:
            return ""
        case xlrd.XL_CELL_BOOLEAN:
            return bool(value)
        case xlrd.XL_CELL_DATE if 0 <= value <= _MAX_DATE_SERIAL:
            timestamp = xlrd.xldate_as_datetime(value, date_mode)
            if value < 1:
                return timestamp.time()
            return timestamp.date() if timestamp.time() == time.min else timestamp
    return value
