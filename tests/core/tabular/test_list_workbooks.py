"""URL lists in each workbook format."""

import json
import subprocess
import sys

import pytest

from captiond_core.errors import CaptiondError
from captiond_core.tabular import workbooks
from tests.support.url_lists import URL_A, URL_B, read_images
from tests.support.workbooks import WRITERS, to_cells, write_ods_rows, write_xlsx

TABLE = to_cells([["id", "url"], [7, URL_A], ["b", URL_B]])
EXPECTED_IMAGES = [(URL_A, "7", None), (URL_B, "b", None)]
LAST_CELL = (1_048_575, 16_383)

# The limits are set after the imports, whose memory use varies by host.
RESOURCE_LIMITED_SCRIPT = """
import json, resource, sys
import psutil
import captiond_core.tabular.workbooks
from tests.support.url_lists import read_entries

memory_bytes = psutil.Process().memory_info().vms + 150 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    with open(path, "rb") as file:
        print(json.dumps([entry.source for entry in read_entries(file.read())]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_sheet_with_a_distant_cell_is_read_in_bounded_memory(tmp_path, pytestconfig):
    urls = [f"https://h.example/{index}.jpg" for index in range(2000)]
    cells = to_cells([["id", "url"], *enumerate(urls)])
    expected = {}
    for extension, write_workbook in WRITERS.items():
        row_index, column_index = (65_535, 255) if extension == "xls" else LAST_CELL
        corner_path = tmp_path / f"corner.{extension}"
        corner_path.write_bytes(write_workbook(cells | {(row_index, column_index): URL_A}))
        last_column_path = tmp_path / f"right.{extension}"
        last_column_path.write_bytes(write_workbook(cells | {(1, column_index): "x"}))
        expected |= {corner_path: [*urls, f"Row {row_index + 1}"], last_column_path: urls}
    command = [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, *expected]
    result = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert result.returncode == 0, result.stderr
    assert list(map(json.loads, result.stdout.splitlines())) == list(expected.values())


@pytest.mark.parametrize("extension", WRITERS)
def test_column_numbers_and_headerless_ids_are_unaffected_by_a_distant_cell(extension):
    cells = to_cells([[], ["", 7, "", URL_A], ["", "b", "", URL_B]]) | {(500, 200): "x"}
    assert read_images(WRITERS[extension](cells), "4") == EXPECTED_IMAGES


def test_sparse_sheet_keeps_its_hyperlinks():
    cells = TABLE | {(2, 1): "View", (5000, 200): "x"}
    assert read_images(write_xlsx(cells, links={(2, 1): URL_B})) == EXPECTED_IMAGES


def test_cells_without_references_get_consecutive_positions():
    assert (
        read_images(write_xlsx(TABLE | {(5000, 0): "x"}, has_cell_references=False))
        == EXPECTED_IMAGES
    )


def format_ods_row(cell_xml, row_count=1, column_count=1):
    return (
        f'<table:table-row table:number-rows-repeated="{row_count}">'
        f"<table:table-cell><text:p>{URL_A}</text:p></table:table-cell>"
        f'<table:table-cell table:number-columns-repeated="{column_count}">{cell_xml}'
        "</table:table-cell></table:table-row>"
    )


def test_ods_reader_expands_repeats_and_spaces_and_skips_comments():
    comment = "<office:annotation><text:p>Check</text:p></office:annotation>"
    text = '<text:p>a<text:s text:c="2"/><text:span>b</text:span></text:p><text:p>c</text:p>'
    content = write_ods_rows(format_ods_row(comment + text, row_count=2))
    assert read_images(content) == [(URL_A, "a  b\nc", None)] * 2
    with pytest.raises(CaptiondError, match="repeated cells"):
        read_images(write_ods_rows(format_ods_row(text, 1_048_576, 1024)))


@pytest.mark.parametrize("extension", WRITERS)
def test_truncated_workbook_is_rejected(extension):
    content = WRITERS[extension](TABLE)
    with pytest.raises(CaptiondError, match="cannot be read as a workbook"):
        read_images(content[: len(content) // 4])


def test_workbook_over_the_uncompressed_size_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_UNCOMPRESSED_BYTES", 1000)
    with pytest.raises(CaptiondError, match="over 1,000 bytes uncompressed"):
        read_images(write_xlsx(TABLE))
