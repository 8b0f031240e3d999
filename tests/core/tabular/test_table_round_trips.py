"""A table round-trips without losing a row, or is rejected with a line number."""

import csv
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from captiond_core.errors import CaptiondError
from captiond_training.data.caption_files import read_records
from tests.support.url_lists import URL_A, URL_B, read_entries
from tests.support.workbooks import WRITERS, to_cells

URLS = [URL_A, URL_B + "?v=1", "https://h.example/7", "https://h.example/w_1,h_2/a.jpg?crop=1,2"]
WORDS = ["oak", "Café", "7", "photo", "#", "=", " ", ",", ";", "|", "'", '"', '"']


def build_text_strategy(extra_words=()):
    word_list_strategy = st.lists(st.sampled_from([*WORDS, *extra_words]), max_size=5)
    return word_list_strategy.map(lambda parts: "".join(parts).strip())


def is_quoted(text):
    """Return whether `text`, written without escaping, has the same bytes as a quoted cell."""
    return re.fullmatch(r'"([^"]|"")*"', text) is not None


@st.composite
def draw_format(draw):
    """Draw a function that encodes a table, and a strategy for the cell text that it supports."""
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]))
    line_ending = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    csv_options = {
        "dialect": draw(st.sampled_from(["excel", "excel-tab", "unix"])),
        "delimiter": draw(st.sampled_from(",;\t|")),
        "quoting": draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])),
    }

    def write_csv(table):
        buffer = io.StringIO()
        csv.writer(buffer, **csv_options).writerows(table)
        return buffer.getvalue().encode(encoding)

    def write_naive_tsv(table):
        return line_ending.join(map("\t".join, table)).encode(encoding)

    def write_json_lines(table):
        objects = (dict(zip(table[0], row, strict=True)) for row in table[1:])
        lines = (json.dumps(fields, ensure_ascii=False) for fields in objects)
        return "\n".join(lines).encode(encoding)

    multiline_strategy = build_text_strategy(["\n", "\t"])
    formats = [
        (write_csv, multiline_strategy),
        (write_naive_tsv, build_text_strategy().filter(lambda text: not is_quoted(text))),
        (write_json_lines, multiline_strategy),
    ]
    return draw(st.sampled_from(formats))


def draw_table(data_object, header, row_strategy):
    """Draw rows in the order of `header`. Return them and the table with shuffled columns."""
    rows = data_object.draw(st.lists(row_strategy, min_size=1, max_size=5))
    column_order = data_object.draw(st.permutations(range(len(header))))
    return rows, [[row[index] for index in column_order] for row in [header, *rows]]


def assert_list_round_trips(data_object, write_table, text_strategy):
    id_strategy = text_strategy.map(
        lambda value: value if value.strip("#") and value[0] != "#" else "#1"
    )
    row_strategy = st.tuples(
        st.sampled_from([*URLS, ""]), id_strategy, text_strategy, text_strategy
    )
    rows, table = draw_table(data_object, ("Image URL", "sku", "context", "name"), row_strategy)
    if not any(url for url, *_ in rows):
        with pytest.raises(CaptiondError, match=r"no URL|Line \d"):
            read_entries(write_table(table))
        return
    entries = [entry for entry in read_entries(write_table(table)) if entry.entry_type != "note"]
    assert [
        (entry.source, entry.custom_id, entry.context or "")
        if entry.entry_type == "image"
        else None
        for entry in entries
    ] == [(url, sku, context) if url else None for url, sku, context, _ in rows]


def assert_ambiguous_quote_error(error):
    """Assert that `error` reports a quote that may enclose rows, the only permitted error."""
    assert re.search(r"Line \d+ opens a quote", error.message), error.message


@given(st.data(), draw_format())
def test_text_list_round_trips(data, text_format):
    try:
        assert_list_round_trips(data, *text_format)
    except CaptiondError as error:
        assert_ambiguous_quote_error(error)


@given(st.data(), st.sampled_from(sorted(WRITERS)), st.integers(0, 40), st.integers(0, 40))
def test_workbook_list_round_trips(data, extension, row_offset, column_offset):
    def write_table(table):
        cells = to_cells(table).items()
        return WRITERS[extension](
            {(row_offset + row, column_offset + column): value for (row, column), value in cells}
        )

    assert_list_round_trips(data, write_table, build_text_strategy(["\n", "<", "&"]))


@given(st.data(), draw_format())
def test_caption_dataset_round_trips(tmp_path_factory, data, text_format):
    write_table, text_strategy = text_format
    name_strategy = st.sampled_from(["a.jpg", "dogs/b 2.png", "139"])
    row_strategy = st.tuples(name_strategy, text_strategy.filter(bool), text_strategy)
    rows, table = draw_table(data, ("image", "caption", "notes"), row_strategy)
    path = tmp_path_factory.getbasetemp() / "round-trip"
    path.write_bytes(write_table(table))
    try:
        records = read_records(path, "references")
    except CaptiondError as error:
        assert_ambiguous_quote_error(error)
    else:
        assert [(record.image, *record.captions) for record in records] == [
            (name, " ".join(caption.split())) for name, caption, _ in rows
        ]
