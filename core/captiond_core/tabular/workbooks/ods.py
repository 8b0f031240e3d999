"""OpenDocument spreadsheets, read as a stream of XML events."""

import zipfile
from collections.abc import Iterator
from xml.parsers import expat

from captiond_core.tabular.text import InvalidInputFileError, to_cell
from captiond_core.tabular.workbooks.sheet import Sheet

_CELL_TAGS = ("table:table-cell", "table:covered-table-cell")
_WHITESPACE = {"text:s": " ", "text:tab": "\t", "text:line-break": "\n"}
# A repeat count is a few bytes in the file, but allocates one cell per repetition in memory.
_MAX_REPEATED_CELLS = 2**22


def read_ods(archive: zipfile.ZipFile) -> Iterator[Sheet]:
    handler = _ContentHandler()
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = handler.start_element
    parser.EndElementHandler = handler.end_element
    parser.CharacterDataHandler = handler.add_text
    with archive.open("content.xml") as content:
        parser.ParseFile(content)
    return iter(handler.sheets)


class _ContentHandler:
    def __init__(self) -> None:
        self.sheets: list[Sheet] = []
        self._row_index = 0
        self._row_count = 1
        self._cells: dict[int, str] = {}
        self._column_index = 0
        self._cell_attributes: dict[str, str] = {}
        self._text_parts: list[str] = []
        self._in_paragraph = False
        self._in_comment = False
        self._repeated_cell_count = 0

    def start_element(self, tag: str, attributes: dict[str, str]) -> None:
        if tag in _CELL_TAGS:
            self._cell_attributes = attributes
            self._text_parts = []
        elif tag == "text:p":
            self._in_paragraph = not self._in_comment
            self.add_text("\n")  # `to_cell` strips the leading newline
        elif tag == "table:table-row":
            self._row_count = int(attributes.get("table:number-rows-repeated", 1))
            self._cells = {}
            self._column_index = 0
        elif tag in _WHITESPACE:
            self.add_text(_WHITESPACE[tag] * min(int(attributes.get("text:c", 1)), 1024))
        elif tag == "office:annotation":
            self._in_comment = True
        elif tag == "table:table":
            self.sheets.append(Sheet(attributes.get("table:name", "")))
            self._row_index = 0

    def add_text(self, text: str) -> None:
        if self._in_paragraph:
            self._text_parts.append(text)

    def end_element(self, tag: str) -> None:
        if tag == "text:p":
            self._in_paragraph = False
        elif tag in _CELL_TAGS:
            self._end_cell()
        elif tag == "table:table-row":
            self._end_row()
        elif tag == "office:annotation":
            self._in_comment = False

    def _end_cell(self) -> None:
        column_count = int(self._cell_attributes.get("table:number-columns-repeated", 1))
        cell = to_cell(self._get_cell_value())
        if cell and column_count == 1:
            self._cells[self._column_index] = cell
        elif cell:
            self._count_repeated_cells(column_count - 1)
            self._cells |= dict.fromkeys(
                range(self._column_index, self._column_index + column_count), cell
            )
        self._column_index += column_count

    def _end_row(self) -> None:
        if self._cells:
            self._count_repeated_cells((self._row_count - 1) * len(self._cells))
            for row_index in range(self._row_index, self._row_index + self._row_count):
                self.sheets[-1].rows[row_index] = self._cells
        self._row_index += self._row_count

    def _get_cell_value(self) -> object:
        attributes = self._cell_attributes
        if "office:value" in attributes:
            return float(attributes["office:value"])
        if "office:date-value" in attributes:
            return attributes["office:date-value"].replace("T", " ")
        if "office:boolean-value" in attributes:
            return attributes["office:boolean-value"].lower() == "true"
        return attributes.get("office:string-value") or "".join(self._text_parts)

    def _count_repeated_cells(self, cell_count: int) -> None:
        self._repeated_cell_count += cell_count
        if self._repeated_cell_count > _MAX_REPEATED_CELLS:
            raise InvalidInputFileError(
                f"The workbook has over {_MAX_REPEATED_CELLS:,} repeated cells "
                f"by row {self._row_index + 1}. Save it as CSV."
            )
