"""Parsing of URL lists in every supported format, layout and encoding."""

import csv
import io
import json
import zipfile
from xml.sax.saxutils import escape

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from captiond_core.errors import CaptiondError
from captiond_core.filesystem.entries import Entry
from captiond_core.schemas.options import Options
from tests.support.url_lists import URL_A, URL_B, URL_C, read_entries, read_images, read_notes

CDN_URL = "https://h.example/w_100,h_50;q=1/a b.jpg?crop=1,2"


def build_ods_workbook(**sheets):
    def format_cell(value):
        if isinstance(value, int):
            return f'<table:table-cell office:value-type="float" office:value="{value}"/>'
        return (
            '<table:table-cell office:value-type="string">'
            f"<text:p>{escape(value)}</text:p></table:table-cell>"
        )

    tables = "".join(
        f'<table:table table:name="{name}">'
        + "".join(
            f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in rows
        )
        + "</table:table>"
        for name, rows in sheets.items()
    )
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{tables}</office:spreadsheet>")
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        f"{URL_A}\n{URL_B}",
        f"\ufeff{URL_A}\r\n\r\n  {URL_B}\t\r\n",
        f"{URL_A}\r{URL_B}\r".encode("utf-16"),
        f"My pictures, for Tuesday\n\nImage URL\n{URL_A}\n# later\n{URL_B}\n",
        f'"{URL_A}"\n<{URL_B}>\n',
        f'"{URL_A}",\n"{URL_B}"\n',
        f"{URL_A},,\n,,\n{URL_B},,\n",
        f"url;;\n{URL_A};;\nurl;;\n{URL_B};;\n",
        f'Images,Price\n"{URL_A}, {URL_B}",3\n',
        f'url\n"=HYPERLINK(""{URL_A}"")"\n{URL_B}',
        f"name,price,Bild\nMug,1,{URL_A}\nCup,2,{URL_B}\nNo picture,3,\nTotal,6\n",
        f"Product URL,Image URL\nhttps://shop.example/1,{URL_A}\nhttps://shop.example/2,{URL_B}\n",
        f"Exported from,https://shop.example\nname,image\nMug,{URL_A}\nCup,{URL_B}\n",
        f"```csv\nurl\n{URL_A}\n{URL_B}\n```",
        f'```json\n// comment\n{{"url": "{URL_A}"}}\n"{URL_B}"\n```',
        f"# Pictures\n- {URL_A}\n2. ![A cup]({URL_B})\n",
        f'Name,Attachments\nMug,"a.jpg ({URL_A}),b 2.png ({URL_B})"\n',
        json.dumps([URL_A, URL_B], indent=2),
        json.dumps({"images": [URL_A, {"url": URL_B}]}),
        f'{{"URL": "{URL_A}"}}\n\n"{URL_B}"\n',
    ],
    ids=lambda content: ascii(content).replace("https://h.example", ""),
)
def test_list_without_ids_yields_only_urls(content):
    assert read_images(content) == [(URL_A, None, None), (URL_B, None, None)]


@pytest.mark.parametrize(
    "content",
    [
        f"url,custom_id,context\n{URL_A},7,Café\n{URL_B},b,\n",
        f"\ufeffCatalogue;;\r\n;;\r\nCustom ID;Image URL;Context\r\n"
        f"7;{URL_A};Café\r\n;;\r\nb;{URL_B};\r\n",
        f"sep=|\nid|link|context\n7|{URL_A}|Café\nb|{URL_B}\n".encode("cp1252"),
        f"SKU\tURL\tContext\n7\t{URL_A}\tCafé\nb\t{URL_B}\t\n".encode("utf-16"),
        f'"url", "custom_id", "context"\n"{URL_A}", "7", "Café"\n{URL_B} , b ,\n',
        f'{{"custom_id": 7, "url": "{URL_A}", "context": "Café"}}\n'
        f'{{"url": "{URL_B}", "custom_id": "b"}}',
        build_ods_workbook(
            Blank=[],
            Notes=[["Read me"]],
            Data=[["Title"], ["id", "URL", "context"], [7, URL_A, "Café"], ["b", URL_B]],
        ),
    ],
    ids=range(7),
)
def test_ids_and_context_are_read_from_their_columns(content):
    assert read_images(content) == [(URL_A, "7", "Café"), (URL_B, "b", None)]


@pytest.mark.parametrize(
    "content", [f"{URL_A},1\n{URL_B},2\n", f"1;{URL_A}\n2;{URL_B}\n", f"{URL_A}\t1\n{URL_B}\t2"]
)
def test_single_text_column_is_the_id_without_a_header(content):
    assert read_images(content) == [(URL_A, "1", None), (URL_B, "2", None)]


def test_unrecognized_header_still_determines_the_delimiter():
    images = read_images("Bild,Name\nhttps://h.example/1,a\nhttps://h.example/2,b\n")
    assert [url for url, *_ in images] == ["https://h.example/1", "https://h.example/2"]


@pytest.mark.parametrize("header", ["", "url\n"])
@pytest.mark.parametrize(
    "urls", [[CDN_URL, URL_A], [URL_A + "?crop=1,2"] * 2, ["https://h.example/w_1,h_2/a.jpg"] * 2]
)
def test_commas_in_a_single_column_list_belong_to_the_url(header, urls):
    assert [url for url, *_ in read_images(header + "\n".join(urls))] == urls


def test_mistyped_url_is_an_entry_even_in_the_first_row():
    mistyped_urls = ["www.h.example/a.jpg", "htps:/h.example/b", "c.jpg"]
    assert [url for url, *_ in read_images("\n".join([*mistyped_urls, URL_A, "what?"]))] == [
        *mistyped_urls,
        URL_A,
        "what?",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            f"front,back\n{URL_A},{URL_B}\n",
            "'front' and 'back' have URLs. Select with --url-column",
        ),
        (f"url,image_url\n{URL_A},{URL_B}\n", "--url-column"),
        ("https://h.example/1,a\nhttps://h.example/2,b\n", "Add a header line"),
        (f"url,id\n{URL_A},1\nhttps://h.example/w_1,h_2/a.jpg,2\n", "Row 3 has more cells"),
        (f"id,url\n1,{URL_A}\nRed, large,{URL_B}\n", "Row 3 has more cells"),
        (f'url,id\n{URL_A},"open\n{URL_B},2\n', "Line 2 is not CSV"),
        (f'{{"url": "{URL_A}"}}\n{{"url": ', "Line 2 is not JSON"),
        ('["a",' + "[" * 10**5, "nested too deeply"),
        ("path\na.jpg\n", "no URL"),
        ("", "no URL"),
        (f"{{\\rtf1 {URL_A}}}", "not plain text"),
        (b"PK\x03\x04 truncated", "cannot be read as a workbook"),
        (build_ods_workbook(One=[[URL_A]], Two=[[URL_B]]), "One and Two each have URLs"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_ambiguous_or_malformed_list_error_names_the_cause(content, message):
    with pytest.raises(CaptiondError, match=message):
        read_images(content)


def test_excel_hyperlink_targets_are_read_as_urls():
    namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"

    def format_relationships(relationship_type, target):
        relationship = (
            f'<Relationship Id="r" Type="{namespace}/{relationship_type}" Target="{target}"/>'
        )
        return f"<Relationships>{relationship}</Relationships>"

    cells = '<c r="B2"><v>7</v></c><c r="C2" t="inlineStr"><is><t>View</t></is></c>'
    parts = {
        "_rels/.rels": format_relationships("officeDocument", "xl/workbook.xml"),
        "xl/workbook.xml": f'<workbook xmlns:r="{namespace}">'
        '<sheets><sheet name="S" r:id="r"/></sheets></workbook>',
        "xl/_rels/workbook.xml.rels": format_relationships("worksheet", "worksheets/s.xml"),
        "xl/worksheets/_rels/s.xml.rels": format_relationships("hyperlink", URL_A),
        "xl/worksheets/s.xml": f'<worksheet xmlns:r="{namespace}"><sheetData>'
        f'<row r="2">{cells}</row></sheetData>'
        '<hyperlinks><hyperlink ref="C2" r:id="r"/></hyperlinks></worksheet>',
    }
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    assert read_images(file.getvalue()) == [(URL_A, "7", None)]


def test_url_column_is_selected_by_name_or_number():
    assert read_images(f"front,Back view\n{URL_A},{URL_B}\n", "back_view") == [(URL_B, None, None)]
    assert read_images(f"{URL_A}\t{URL_B}\n", "2") == [(URL_B, None, None)]
    with pytest.raises(CaptiondError, match="no column 'side'"):
        read_images(f"front,back\n{URL_A},{URL_B}\n", "side")


CELL_TEXT_STRATEGY = st.text("abé€ ,;|\"'=\n\t", min_size=1, max_size=8).filter(
    lambda text: text == text.strip()
)


@given(
    rows=st.lists(
        st.tuples(st.sampled_from([URL_A, URL_B, CDN_URL]), CELL_TEXT_STRATEGY, CELL_TEXT_STRATEGY),
        min_size=1,
        max_size=4,
    ),
    order=st.permutations(range(3)),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title_rows=st.sampled_from([[], [["Images"], []], [["Spring", "2027", ""]]]),
)
def test_csv_round_trips_with_any_delimiter_quoting_and_encoding(
    rows, order, delimiter, quoting, encoding, title_rows
):
    table = [
        [row[index] for index in order] for row in [("Image URL", "custom_id", "Context"), *rows]
    ]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerows(title_rows + table)
    assert read_images(buffer.getvalue().encode(encoding)) == rows


def format_csv(rows, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    return buffer.getvalue()


def read_urls(content, url_column=None):
    return [url for url, *_ in read_images(content, url_column)]


PROXY_PREFIX = "https://proxy.example/?url="


@pytest.mark.parametrize("separator", [",", ";", "|", " ", "\n", ", ", " | ", ",\n", "||"])
@pytest.mark.parametrize(
    "urls",
    [
        [URL_A + "?v=1", URL_B + "?v=2&w=3", URL_C],
        ["https://h.example/1", "https://other.example/2"],
        [URL_A + "?crop=1,2", URL_B + "#top"],
        [PROXY_PREFIX + URL_A, PROXY_PREFIX + URL_B],
        [PROXY_PREFIX + URL_A + "&w=1", URL_B],
    ],
    ids=range(5),
)
def test_several_urls_in_a_cell_are_split(urls, separator):
    content = format_csv([("sku", "images"), ("1", separator.join(urls))])
    assert read_images(content) == [(url, "1", None) for url in urls]


@pytest.mark.parametrize(
    "cell",
    [
        json.dumps([URL_A, URL_B]),
        repr([URL_A, URL_B]),
        f"['{URL_A}' '{URL_B}']",
        f"{{{URL_A},{URL_B}}}",
        f"{URL_A}|{URL_B}|",
    ],
)
def test_array_in_a_cell_is_split(cell):
    assert read_urls(format_csv([("sku", "images"), ("1", cell)])) == [URL_A, URL_B]


@pytest.mark.parametrize(
    "content", [f"sku,url\n1,{URL_A}?v=1,{URL_B}\n", f"url\n{URL_A}?v=1|{URL_B}\n"]
)
def test_unquoted_urls_in_the_last_column_are_all_read(content):
    assert read_urls(content) == [URL_A + "?v=1", URL_B]


@pytest.mark.parametrize(
    "url",
    [
        PROXY_PREFIX + URL_A,
        f"{PROXY_PREFIX}{URL_A},{URL_B}",
        f"{PROXY_PREFIX}{URL_A}|{URL_B}&w=1",
        f"{PROXY_PREFIX}https://x.example/1,https://y.example/2",
        f"https://h.example/?w=1,2&src={URL_A}",
        f"https://h.example/fetch/w_1,h_2/{URL_A}",
    ],
)
def test_nested_url_is_not_split(url):
    assert read_urls(format_csv([("sku", "url"), ("1", url)])) == [url]
    assert read_urls(f"url\n{url}\n") == read_urls(f"{url}\n") == [url]


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize(
    "contexts",
    [('"Big chair', "Lamp", 'TV 55"'), ('"Big" chair', "Lamp", '"Desk'), ('"a', '"b', '"c')],
)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
def test_stray_quote_is_read_literally(delimiter, contexts, order):
    rows = list(zip((URL_A, URL_B, URL_C), "123", contexts, strict=True))
    table = [("url", "sku", "context"), *rows]
    assert (
        read_images("\n".join(delimiter.join(row[index] for index in order) for row in table))
        == rows
    )


def test_stray_quote_does_not_affect_unquoting_of_other_rows():
    content = f'url\tcontext\n{URL_A}\t"Big" chair\n{URL_B}\t"Two\n""lines"""\n'
    assert read_images(content) == [(URL_A, None, '"Big" chair'), (URL_B, None, 'Two\n"lines"')]
    assert read_images(f'url,context\n{URL_A},"Big" chair\n') == [(URL_A, None, '"Big" chair')]


def test_stray_quotes_in_every_row_are_read_literally():
    content = "sku\turl\tcontext\n" + f'55"\t{URL_A}\t"Big\n' * 5000
    assert read_images(content) == [(URL_A, '55"', '"Big')] * 5000


def test_multiline_description_with_urls_is_one_cell():
    description = f"<p>Oak, oiled</p>\n{URL_B}\n<p>See also, {URL_C}</p>"
    table = [("id", "name", "body", "image"), ("1", "Chair", description, URL_A)]
    assert read_images(format_csv(table)) == [(URL_A, "1", None)]
    assert read_urls(format_csv([("url", "body"), (URL_A, f"See\n{URL_B}, too\nThanks")])) == [
        URL_A
    ]


@pytest.mark.parametrize("delimiter", "\t|,")
def test_multiline_cell_between_two_url_columns_is_one_cell(delimiter):
    table = [("id", "page", "body", "image"), ("1", "https://h.example/1", "Oak\noiled", URL_A)]
    assert read_images(format_csv(table, delimiter)) == [(URL_A, "1", None)]


def test_delimiter_is_detected_with_a_page_url_in_the_first_column():
    content = f"Product URL,sku,Bild\nhttps://h.example/1,S1,{URL_A}\n"
    assert read_images(content, "3") == [(URL_A, "S1", None)]


@pytest.mark.parametrize("quote", ["", '"'])
def test_cell_over_the_default_csv_field_limit_is_read(quote):
    content = f"id,url,body\n1,{URL_A},{quote}{'x' * 140_000}{quote}\n2,{URL_B},\n"
    assert read_images(content) == [(URL_A, "1", None), (URL_B, "2", None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            f'id,url,context\n1,{URL_A},"Big\n2,{URL_B},Lamp\n3,{URL_C},55"\n',
            "Line 2 opens .* on line 4",
        ),
        (f'id\turl\tcontext\n1\t{URL_A}\t"Big\n2\t\t55"\n', "Line 2 opens .* on line 3"),
        (f'url,context\n{URL_A},"Big, red" chair\n', "Line 2 is not CSV"),
        (f'url,context\n{URL_A},"A \\"big\\" chair"\n', "Line 2 is not CSV"),
        (f"sku,url,context\n1,{URL_A},Red chair, oak\n", "Row 2 has more cells"),
        (f"url,context,notes\n{URL_A},Lamp,\n{URL_B},Red chair, oak,\n", "Row 3 has more cells"),
        (f"url,name,sku\n{URL_A},Red, large,S1\n", "Row 2 has more cells"),
        (f"url,id\n{URL_A},1\n{URL_B},{URL_C},2\n", "Row 3 has more cells"),
        (
            f"url,main_image_url\nhttps://h.example/1,{URL_A}\n",
            "'url' and 'main_image_url' have URLs",
        ),
        (f"link,Bild\nhttps://h.example/1,{URL_A}?v=1\n", "'link' and 'Bild' have URLs"),
        (
            f'{{"url": "https://h.example/1", "gallery": ["{URL_A}"]}}',
            "'url' and 'gallery' have URLs",
        ),
    ],
    ids=range(11),
)
def test_ambiguous_row_or_column_is_rejected(content, message):
    with pytest.raises(CaptiondError, match=message):
        read_images(content)


@pytest.mark.parametrize(
    "content",
    [
        f"url,id\n{URL_A},1,check this\n",
        f"id,url,name\n1,{URL_A},Red, large\n",
        f"id,url,context\n1,{URL_A},,\n",
        f"id,url,type\n0,,photo\n1,{URL_A},photo\n",
    ],
)
def test_extra_cells_that_cannot_change_the_result_are_ignored(content):
    assert read_images(content) == [(URL_A, "1", None)]


def test_unused_image_column_and_title_with_a_url_produce_warnings():
    content = f"url,thumbnail_url\n{URL_A},{URL_B}\n"
    assert read_urls(content) == [URL_A]
    [warning] = read_notes(content)
    assert "not from 'thumbnail_url'" in warning
    [warning] = read_notes(f"{URL_A}\nurl\n{URL_B}\n")
    assert warning.startswith("Row 1 was skipped as a title")
    assert read_notes(f"Catalogue\nProduct URL,Image URL\nhttps://h.example/1,{URL_A}\n") == []


@pytest.mark.parametrize("columns", [["2", "3", "4"], ["Image 1", "image_2", "3", "Image 3"]])
def test_several_url_columns_are_read_row_by_row(columns):
    content = f"SKU,Image 1,Image 2,Image 3\n001,{URL_A},{URL_B},\n002,,{URL_C},\n"
    assert read_images(content, columns) == [
        (URL_A, "001", None),
        (URL_B, "001", None),
        (URL_C, "002", None),
    ]
    with pytest.raises(CaptiondError, match="no column '5'"):
        read_images(content, [*columns, "5"])


def test_data_row_starting_with_a_hash_is_not_a_comment():
    entries = read_entries(f"id,url\n#1,{URL_A}\n# later, or, not\n#2,\n#3,www.h.example/c.jpg\n")
    assert [(entry.source, entry.skip_reason) for entry in entries] == [
        (URL_A, None),
        ("Row 4", "no URL"),
        ("www.h.example/c.jpg", None),
    ]
    assert [entry.entry_type for entry in read_entries(f"{URL_A}\n#N/A\n#later\n")] == [
        "image",
        "skipped",
    ]


LEGACY_TEXTS = {
    "cp1250": "Krzesło żółte",
    "cp1251": "Красный стул",
    "cp1252": "Crème brûlée, Piñata",
    "cp1253": "Κόκκινη καρέκλα",
    "cp1254": "Kırmızı sandalye",  # noqa: RUF001
    "cp932": "赤い椅子",
    "cp949": "빨간 의자",
    "big5": "紅色椅子",
    "gb18030": "红色椅子",
    "utf-16": "Красный стул",
    "utf-32": "Красный стул",
}


@pytest.mark.parametrize("ascii_row_count", [0, 7000])
@pytest.mark.parametrize("encoding", LEGACY_TEXTS)
def test_detected_encoding_is_reported_in_the_first_entry(encoding, ascii_row_count):
    text = LEGACY_TEXTS[encoding]
    rows = [
        ("sku", "url", "context"),
        *[("1", URL_A, "Chair")] * ascii_row_count,
        ("2", URL_B, text),
    ]
    warning_entry, *_, last_entry = read_entries(format_csv(rows, ";").encode(encoding))
    assert (warning_entry.entry_type, last_entry.context) == ("note", text)
    assert encoding in warning_entry.note


@pytest.mark.parametrize(
    "text",
    [
        "Piñata",
        "£5 mug",
        "Ærø",
        "Hermès scarf",
        "Café crème",
        "À la carte",
        "Più",
        "ÑANDÚ",
        "½ pint",
    ],
)
def test_cp1252_is_detected_from_few_accented_characters(text):
    content = format_csv([("url", "sku"), *[(URL_A, text)] * 50]).encode("cp1252")
    assert read_images(content)[0] == (URL_A, text, None)


def test_utf8_with_a_row_in_another_encoding_is_rejected():
    content = f"url,context\n{URL_A},Crème brûlée\n".encode() + f"{URL_B},Café\n".encode("cp1252")
    with pytest.raises(CaptiondError, match="Line 3 is not valid utf-8"):
        read_images(content)


def test_explicit_encoding_overrides_detection():
    content = f"url,id\n{URL_A},1\n{URL_B},Стул\n"
    assert read_notes(content) == read_notes(content.encode("utf-8-sig")) == []
    assert read_images(content.encode("koi8-r"), encoding="KOI8-R")[1] == (URL_B, "Стул", None)
    with pytest.raises(CaptiondError, match="Line 3 is not valid utf-8"):
        read_images(content.encode("cp1251"), encoding="utf-8")
    for encoding in ("unknown-encoding", "zlib"):
        with pytest.raises(CaptiondError, match="not a text encoding"):
            read_images(content, encoding=encoding)


def format_json_lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


@pytest.mark.parametrize(
    "product",
    [
        {"sku": 7, "context": "Chair", "images": [URL_A, URL_B]},
        {"id": 7, "context": "Chair", "image": [URL_A, URL_B]},
        {
            "custom_id": 7,
            "options": {"context": "Chair"},
            "photos": [{"src": URL_A}, {"src": URL_B}],
        },
        {
            "context": "Chair",
            "images": [{"url": url, "custom_id": 7} for url in (URL_A, URL_B)],
            "id": 1,
        },
    ],
    ids=range(4),
)
def test_product_images_inherit_its_id_and_context(product):
    expected = [(URL_A, "7", "Chair"), (URL_B, "7", "Chair")]
    assert (
        read_images(format_json_lines(product))
        == read_images(json.dumps([product], indent=1))
        == expected
    )


def test_json_arrays_are_selectable_columns_and_empty_arrays_are_skipped_rows():
    content = format_json_lines(
        {"id": 1, "cover": URL_A, "images": [URL_B]}, {"id": 2, "images": []}, {}
    )
    assert [entry.source for entry in read_entries(content)] == [URL_B, "Row 2", "Row 3"]
    assert read_images(content, ["cover", "images"]) == [(URL_A, "1", None), (URL_B, "1", None)]


@pytest.mark.parametrize("options", [{"color": "red"}, ["S", "M"]])
def test_product_options_are_ignored(options):
    [entry] = read_entries(json.dumps({"id": 1, "image": URL_A, "options": options}))
    assert (entry.source, entry.options) == (URL_A, None)


@pytest.mark.parametrize("images", [[URL_B], [URL_A, URL_B]])
def test_product_main_image_is_read_with_its_other_images(images):
    product = {"id": 1, "image": URL_A, "images": images}
    assert read_images(json.dumps(product)) == [(URL_A, "1", None), (URL_B, "1", None)]


def test_trailing_and_fullwidth_separators_are_not_part_of_a_url():
    content = f"id\timages\n1\t{URL_A}|\n2\t{URL_B};\n3\t{URL_A}\N{FULLWIDTH COMMA}{URL_B}\n"
    assert [url for url, *_ in read_images(content)] == [URL_A, URL_B, URL_A, URL_B]


def test_warning_names_unused_url_columns_if_the_detected_column_has_no_image_urls():
    [warning] = read_notes("id;url;Bild\n1;https://shop.example/p/1;https://shop.example/media/1\n")
    assert "'Bild'" in warning


def test_image_options_override_request_options():
    image = {"url": URL_B, "options": {"style": "caption", "context": "Lamp"}}
    request = {"images": [URL_A, image], "options": {"style": "alt-text", "max_tokens": 8}}
    first_entry, second_entry = read_entries(
        json.dumps(request | {"webhook_url": "https://h.example/hook"})
    )
    assert (first_entry.context, first_entry.options) == (
        None,
        Options(style="alt-text", max_tokens=8),
    )
    # Round-trip the entry through the JSON of a client's listing.
    adapter = TypeAdapter(Entry)
    second_entry = adapter.validate_json(adapter.dump_json(second_entry, exclude_defaults=True))
    assert second_entry.context == "Lamp"
    assert second_entry.options.model_dump(exclude_unset=True) == {
        "style": "caption",
        "max_tokens": 8,
    }


@pytest.mark.parametrize("options", [{"max_tokens": 1}, {"colour": "red"}, "fast"])
def test_invalid_options_are_rejected_with_their_line_number(options):
    images = [{"url": URL_A, "options": {"beams": 2}}, {"url": URL_B, "options": options}]
    with pytest.raises(CaptiondError, match="Line 3: options"):
        read_images("\n" + format_json_lines(*images))
    with pytest.raises(CaptiondError, match="Line 11: options"):
        read_images(json.dumps({"images": images}, indent=1))
