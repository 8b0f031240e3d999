"""Minimal workbook writers. Each takes the cells of one sheet, keyed by 0-based (row, column)."""

import io
import struct
import zipfile
from itertools import groupby
from xml.sax.saxutils import escape

import xlwt

_RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def to_cells(table):
    return {
        (row_index, column_index): value
        for row_index, values in enumerate(table)
        for column_index, value in enumerate(values)
        if value != ""
    }


def write_xlsx(cells, *, links=None, has_cell_references=True):
    def format_cell(row_index, column_index, value):
        reference = (
            f' r="{_format_reference(row_index, column_index)}"' if has_cell_references else ""
        )
        if isinstance(value, str):
            text = f'<t xml:space="preserve">{escape(value)}</t>'
            return f'<c{reference} t="inlineStr"><is>{text}</is></c>'
        return f"<c{reference}><v>{value}</v></c>"

    rows = "".join(
        f'<row r="{row_index + 1}">'
        f"{''.join(format_cell(row_index, *cell) for cell in row_cells)}</row>"
        for row_index, row_cells in _group_rows(cells)
    )
    links = links or {}
    hyperlinks = "".join(
        f'<hyperlink ref="{_format_reference(*position)}" r:id="r{index}"/>'
        for index, position in enumerate(links)
    )
    return _zip_parts(
        {
            "_rels/.rels": _format_relationships("officeDocument", ["xl/workbook.xml"]),
            "xl/workbook.xml": f'<workbook xmlns:r="{_RELATIONSHIPS}"><sheets>'
            '<sheet name="Notes" r:id="r0"/><sheet name="Data" r:id="r1"/></sheets></workbook>',
            "xl/_rels/workbook.xml.rels": _format_relationships(
                "worksheet", ["worksheets/sheet1.xml", "worksheets/sheet2.xml"]
            ),
            "xl/worksheets/sheet1.xml": '<worksheet><sheetData><row r="1">'
            '<c r="A1"><v>1</v></c></row></sheetData></worksheet>',
            "xl/worksheets/_rels/sheet2.xml.rels": _format_relationships(
                "hyperlink", links.values()
            ),
            "xl/worksheets/sheet2.xml": f'<worksheet xmlns:r="{_RELATIONSHIPS}"><sheetData>{rows}'
            f"</sheetData><hyperlinks>{hyperlinks}</hyperlinks></worksheet>",
        }
    )


def write_xlsb(cells):
    """Return an XLSB workbook. The record types are defined in [MS-XLSB], section 2.3."""
    records = [_encode_record(129), _encode_record(148, bytes(16)), _encode_record(145)]
    for row_index, row_cells in _group_rows(cells):
        records.append(_encode_record(0, struct.pack("<I13x", row_index)))
        for column_index, value in row_cells:
            position = struct.pack("<I4x", column_index)
            if isinstance(value, str):
                records.append(_encode_record(6, position + _encode_wide_string(value)))
            else:
                records.append(_encode_record(5, position + struct.pack("<d", value)))
    sheet_record = _encode_record(
        156, bytes(8) + _encode_wide_string("r0") + _encode_wide_string("Data")
    )
    return _zip_parts(
        {
            "_rels/.rels": _format_relationships("officeDocument", ["xl/workbook.bin"]),
            "xl/workbook.bin": sheet_record + _encode_record(144) + _encode_record(132),
            "xl/_rels/workbook.bin.rels": _format_relationships(
                "worksheet", ["worksheets/sheet1.bin"]
            ),
            "xl/worksheets/sheet1.bin": b"".join(
                [*records, _encode_record(146), _encode_record(130)]
            ),
        }
    )


def write_xls(cells):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("Data")
    for (row_index, column_index), value in cells.items():
        sheet.write(row_index, column_index, value)
    file = io.BytesIO()
    workbook.save(file)
    return file.getvalue()


def write_ods(cells):
    rows = []
    next_row_index = 0
    for row_index, row_cells in _group_rows(cells):
        if row_index > next_row_index:
            rows.append(
                f'<table:table-row table:number-rows-repeated="{row_index - next_row_index}">'
                "<table:table-cell/></table:table-row>"
            )
        cell_elements = []
        next_row_index = row_index + 1
        next_column_index = 0
        for column_index, value in row_cells:
            if skipped_column_count := column_index - next_column_index:
                cell_elements.append(
                    f'<table:table-cell table:number-columns-repeated="{skipped_column_count}"/>'
                )
            next_column_index = column_index + 1
            if isinstance(value, str):
                text = "".join(f"<text:p>{escape(line)}</text:p>" for line in value.split("\n"))
                cell_elements.append(
                    f'<table:table-cell office:value-type="string">{text}</table:table-cell>'
                )
            else:
                cell_elements.append(
                    f'<table:table-cell office:value-type="float" office:value="{value}"/>'
                )
        rows.append(f"<table:table-row>{''.join(cell_elements)}</table:table-row>")
    return write_ods_rows("".join(rows))


def write_ods_rows(xml):
    return _zip_parts(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest/>",
            "content.xml": f'<office:spreadsheet><table:table table:name="Data">{xml}'
            "</table:table></office:spreadsheet>",
        }
    )


WRITERS = {"xlsx": write_xlsx, "xlsb": write_xlsb, "xls": write_xls, "ods": write_ods}


def _group_rows(cells):
    for row_index, group in groupby(sorted(cells.items()), key=lambda cell: cell[0][0]):
        yield row_index, [(column_index, value) for (_, column_index), value in group]


def _format_reference(row_index, column_index):
    column_label = ""
    column_number = column_index + 1
    while column_number:
        column_number, remainder = divmod(column_number - 1, 26)
        column_label = chr(ord("A") + remainder) + column_label
    return f"{column_label}{row_index + 1}"


def _format_relationships(relationship_type, targets):
    elements = "".join(
        f'<Relationship Id="r{index}" Type="{_RELATIONSHIPS}/{relationship_type}" '
        f'Target="{target}"/>'
        for index, target in enumerate(targets)
    )
    return f"<Relationships>{elements}</Relationships>"


def _encode_record(record_type, payload=b""):
    return _encode_varint(record_type) + _encode_varint(len(payload)) + payload


def _encode_varint(value):
    return (
        bytes([value]) if value < 128 else bytes([value % 128 + 128]) + _encode_varint(value // 128)
    )


def _encode_wide_string(text):
    utf16_bytes = text.encode("utf-16-le")
    return struct.pack("<I", len(utf16_bytes) // 2) + utf16_bytes


def _zip_parts(parts):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file.getvalue()
