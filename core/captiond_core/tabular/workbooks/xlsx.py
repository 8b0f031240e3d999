"""XLSX and XLSB workbooks.

A sparse sheet is packed: its cells are moved next to each other, calamine reads their values,
and each value is returned to its original position.
"""

import io
import re
import struct
import zipfile
from collections.abc import Iterator

from python_calamine import CalamineWorkbook, HyperlinksNotSupported

from captiond_core.tabular.workbooks.sheet import Sheet

_PACKED_WIDTH = 26
# calamine uses 32 bytes per position, so a dense sheet uses at most four times its XML's size.
_MIN_XML_BYTES_PER_POSITION = 8
_SHEET_PART = re.compile(r"(sheets/[^/]+|/sheet[^/]*)\.(xml|bin)$", re.IGNORECASE)
_ROW_OR_CELL_TAG = re.compile(rb"<((?:\w+:)?(row|c))(?=[\s>/])([^>]*)>")
_REFERENCE = re.compile(rb"""\sr=["']([A-Za-z]*)(\d+)["']""")
# Record types in [MS-XLSB]: BrtRowHdr, and BrtCellBlank to BrtFmlaError.
_ROW_RECORD = 0
_CELL_RECORDS = range(1, 12)

# Every packed cell's original (row index, column index), shared by all sheets of a workbook.
_Positions = list[tuple[int, int]]


def read_xlsx(archive: zipfile.ZipFile, content: bytes) -> Iterator[Sheet]:
    sheet_parts = list(filter(_SHEET_PART.search, archive.namelist()))
    positions: _Positions = []
    is_dense = all(name.endswith(".xml") and _is_dense(archive.read(name)) for name in sheet_parts)
    file = io.BytesIO(content) if is_dense else _pack_workbook(archive, sheet_parts, positions)
    workbook = CalamineWorkbook.from_filelike(file)
    for name in workbook.sheet_names:
        sheet = Sheet(name)
        try:
            calamine_sheet = workbook.get_sheet_by_name(
                name, load_merged_cells=False, load_hyperlinks=True
            )
            sheet.links = {
                link.range[0]: link.target for link in calamine_sheet.hyperlinks if link.target
            }
        except HyperlinksNotSupported:
            calamine_sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        first_row_index, first_column_index = calamine_sheet.start or (0, 0)
        for row_index, values in enumerate(calamine_sheet.to_python(), first_row_index):
            if is_dense:
                sheet.set_row(row_index, values, first_column_index)
                continue
            for index, value in enumerate(values, row_index * _PACKED_WIDTH + first_column_index):
                if value != "":
                    sheet.set_cell(*positions[index], value)
        yield sheet


def _is_dense(xml: bytes) -> bool:
    column_letters = set(re.findall(rb' r="([A-Z]+)', xml))
    row_numbers = re.findall(rb' r="[A-Z]*(\d+)', xml)
    if not column_letters:  # the `r` attribute (cell reference) is optional
        return _ROW_OR_CELL_TAG.search(xml) is None
    position_count = (max(map(_parse_column_index, column_letters)) + 1) * max(
        map(int, set(row_numbers))
    )
    return position_count * _MIN_XML_BYTES_PER_POSITION <= len(xml)


def _pack_workbook(
    archive: zipfile.ZipFile, sheet_parts: list[str], positions: _Positions
) -> io.BytesIO:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as packed_archive:
        for name in archive.namelist():
            content = archive.read(name)
            if name in sheet_parts:
                pack_sheet = _pack_xml if name.endswith(".xml") else _pack_records
                content = pack_sheet(content, positions)
            packed_archive.writestr(name, content)
    file.seek(0)
    return file


def _pack_xml(xml: bytes, positions: _Positions) -> bytes:
    row_index = column_index = -1

    def move_cell(tag_match: re.Match[bytes]) -> bytes:
        nonlocal row_index, column_index
        name, local_name, attributes = tag_match.groups()
        # With no reference, a row or a cell follows the previous one.
        reference_match = _REFERENCE.search(attributes)
        if local_name == b"row":
            row_index = int(reference_match[2]) - 1 if reference_match else row_index + 1
            column_index = -1
            return tag_match[0]
        column_index = (
            _parse_column_index(reference_match[1]) if reference_match else column_index + 1
        )
        packed_row_index, packed_column_index = divmod(len(positions), _PACKED_WIDTH)
        positions.append(
            (int(reference_match[2]) - 1 if reference_match else row_index, column_index)
        )
        attributes = _REFERENCE.sub(b"", attributes)
        return b'<%s r="%c%d"%s>' % (
            name,
            ord("A") + packed_column_index,
            packed_row_index + 1,
            attributes,
        )

    return _ROW_OR_CELL_TAG.sub(move_cell, xml)


def _parse_column_index(letters: bytes) -> int:
    column_number = 0
    for letter in letters.upper():
        column_number = 26 * column_number + letter - ord("A") + 1
    return column_number - 1


def _pack_records(content: bytes, positions: _Positions) -> bytes:
    packed_file = io.BytesIO()
    row_index = end_offset = 0
    packed_row_index = None
    while (start_offset := end_offset) < len(content):
        record_type, offset = _read_varint(content, start_offset)
        record_size, offset = _read_varint(content, offset)
        end_offset = offset + record_size
        if record_type == _ROW_RECORD:
            [row_index] = struct.unpack_from("<I", content, offset)
        elif record_type in _CELL_RECORDS:
            next_row_index, packed_column_index = divmod(len(positions), _PACKED_WIDTH)
            if next_row_index != packed_row_index:
                packed_row_index = next_row_index
                packed_file.write(struct.pack("<BBI13x", _ROW_RECORD, 17, packed_row_index))
            positions.append((row_index, struct.unpack_from("<I", content, offset)[0]))
            packed_file.write(
                content[start_offset:offset]
                + struct.pack("<I", packed_column_index)
                + content[offset + 4 : end_offset]
            )
        else:
            packed_file.write(content[start_offset:end_offset])
    return packed_file.getvalue()


def _read_varint(content: bytes, offset: int) -> tuple[int, int]:
    """Return the value at `offset` and the offset after it."""
    value = shift = 0
    while content[offset] & 0x80:
        value |= (content[offset] & 0x7F) << shift
        shift += 7
        offset += 1
    return value | content[offset] << shift, offset + 1
