"""Dataset parsing: file formats, encodings, splits, image names and errors."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from captiond_core.errors import ErrorCode
from captiond_training.data.caption_files import read_records
from captiond_training.data.datasets import Dataset
from captiond_training.data.errors import DatasetError

DOG_CAPTION = 'A dog, wet, by a "stop" sign'
CAFE_CAPTION = "A café; it's shut"
CAT_CAPTION = "Two cats"
EXPECTED = {"a.jpg": (DOG_CAPTION, CAFE_CAPTION), "b.png": (CAT_CAPTION,)}
PAIRS = [(name, text) for name, texts in EXPECTED.items() for text in texts]


def format_csv(rows, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    return buffer.getvalue()


def format_karpathy_json(**splits_by_stem):
    images = [
        {
            "filepath": "val2014",
            "filename": name,
            "cocoid": 40 + index,
            "sentids": [1, 2],
            "split": splits_by_stem.get(name[0], "val"),
            "sentences": [{"raw": text, "tokens": text.split()} for text in texts],
        }
        for index, (name, texts) in enumerate(EXPECTED.items())
    ]
    return json.dumps({"images": images})


COCO_JSON = json.dumps(
    {
        "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 9, "file_name": "b.png"}],
        "annotations": [
            {"id": index, "image_id": 7 if name == "a.jpg" else 9, "caption": f"{text}\n"}
            for index, (name, text) in enumerate(PAIRS)
        ],
    }
)
CONTENT_BY_FORMAT = {
    "coco": COCO_JSON,
    "karpathy": format_karpathy_json(),
    "tokens": "".join(f"{name}#{index}\t{text}\n" for index, (name, text) in enumerate(PAIRS)),
    "tokens saved by Excel": format_csv(
        [(f"{name}#{index}", text) for index, (name, text) in enumerate(PAIRS)], "\t"
    ),
    "kaggle": format_csv([("image", "caption"), *PAIRS]),
    "kaggle, unquoted": "image,caption\n" + "".join(f"{name},{text}\n" for name, text in PAIRS),
    "flickr30k": "image_name| comment_number| comment\n"
    + "".join(f"{name}| {index}| {text}\n" for index, (name, text) in enumerate(PAIRS)),
    "excel": format_csv(
        [
            ("My captions", ""),
            (),
            ("Caption", "File Name"),
            *((text, name) for name, text in PAIRS),
            ("", ""),
        ],
        ";",
    ),
    "no header": format_csv(PAIRS),
    "no header, tabs": "".join(f"{name}\t{text}\n" for name, text in PAIRS),
    "wide": format_csv(
        [
            ("id", "image", "caption_1", "caption_2"),
            (1, "a.jpg", DOG_CAPTION, CAFE_CAPTION),
            (2, "b.png", CAT_CAPTION, ""),
        ]
    ),
    "pandas": format_csv(
        [
            ("", "filename", "captions"),
            *((0, name, list(texts)) for name, texts in EXPECTED.items()),
        ]
    ),
    "imagefolder": "".join(
        f"{json.dumps({'file_name': name, 'text': text})}\n" for name, text in PAIRS
    ),
    "numpy": format_csv(
        [
            ("image", "caption"),
            *(
                (name, repr(list(texts)).replace("', \"", "'\n \""))
                for name, texts in EXPECTED.items()
            ),
        ]
    ),
    "with a prediction column": format_csv(
        [("image", "caption", "Ground truth"), *((name, "No", text) for name, text in PAIRS)]
    ),
    "language suffix": format_csv([("image", "caption_en"), *PAIRS, ("a.jpg", "#N/A")]),
    "caption first": format_csv([(text, name) for name, text in PAIRS]),
    "column-oriented": json.dumps(
        {
            key: {row: pair[column] for row, pair in enumerate(PAIRS)}
            for column, key in enumerate(["image", "caption"])
        }
    ),
    "hub rows": json.dumps(
        [{"image": {"path": name}, "sentences": {"raw": text}} for name, text in PAIRS]
    ),
    "keyed by name": json.dumps(EXPECTED),
    "Windows paths": format_csv(
        [("path", "text"), *((f"C:\\Pictures\\{name.upper()}", text) for name, text in PAIRS)]
    ),
    "without suffixes": format_csv(
        [("image_id", "caption"), *((name[0], text) for name, text in PAIRS)]
    ),
}


@pytest.fixture
def create_dataset(tmp_path):
    def create_dataset(text, *, image_names=EXPECTED, encoding="utf-8", **dataset_options):
        for name in image_names:
            (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "images" / name).touch()
        (tmp_path / "captions").write_bytes(text.encode(encoding))
        return Dataset(tmp_path / "captions", tmp_path / "images", **dataset_options)

    return create_dataset


def get_references(dataset):
    return {example.name: example.references for example in dataset.examples}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("file_format", CONTENT_BY_FORMAT)
def test_all_formats_parse_to_equal_examples(create_dataset, file_format, encoding):
    dataset = create_dataset(CONTENT_BY_FORMAT[file_format], encoding=encoding)
    assert get_references(dataset) == EXPECTED


@given(
    st.lists(
        st.text('ab ,;|"\t#', min_size=1).map(lambda text: f"A {text} b"), min_size=1, max_size=6
    ),
    st.sampled_from(",;\t|"),
)
def test_csv_captions_round_trip_with_any_delimiter(tmp_path_factory, captions, delimiter):
    path = tmp_path_factory.getbasetemp() / "generated.csv"
    rows = [("image", "caption"), *(("a.jpg", text) for text in captions)]
    path.write_text(format_csv(rows, delimiter))
    assert [record.captions for record in read_records(path, "references")] == [
        (" ".join(text.split()),) for text in captions
    ]


def test_split_is_selected_by_name_or_by_split_file(create_dataset, tmp_path):
    text = format_karpathy_json(b="test")
    assert list(get_references(create_dataset(text, default_split="test"))) == ["b.png"]
    assert list(get_references(create_dataset(text, split="Validation"))) == ["a.jpg"]
    assert get_references(create_dataset(text, split="all", default_split="test")) == EXPECTED
    split_path = tmp_path / "dev.txt"
    split_path.write_text("image\r\nB.png\r\n\r\nmissing.jpg\r\n")
    dataset = create_dataset(CONTENT_BY_FORMAT["tokens"], split=str(split_path))
    assert list(get_references(dataset)) == ["b.png"]
    assert dataset.missing_names == ["missing.jpg"]
    with pytest.raises(DatasetError, match="Available splits: test, val"):
        create_dataset(text, split="tset")


def test_names_resolve_in_subdirectories_unless_ambiguous(create_dataset):
    rows = [("image", "caption"), ("x/1.jpg", "One"), ("z/1.jpg", "Other"), ("2.jpg", "Two")]
    dataset = create_dataset(format_csv(rows), image_names=["x/1.jpg", "y/1.jpg", "y/2.jpg"])
    assert get_references(dataset) == {"x/1.jpg": ("One",), "y/2.jpg": ("Two",)}
    assert dataset.missing_names == ["z/1.jpg"]
    with pytest.raises(DatasetError, match=r"1.jpg matches both x/1.jpg and y/1.jpg"):
        create_dataset("image,caption\n1.jpg,One", image_names=[])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("image,caption\n", "has no captions"),
        ('image,caption\na.jpg,"A dog\nb.png,Cats', "Line 2 is not CSV"),
        ("caption,image\nA dog, wet,a.jpg", "Line 2 has more cells"),
        ("image,caption\n,A dog", "Line 2 has a caption but no image name"),
        ("a.jpg,A dog,A pup\nb.png,A cat,A kit", "Add the header"),
        ("a.jpg\tA dog\t0.93", "Add the header"),
        ("a.jpg#0\tA dog\t0.93", "Line 1 must be"),
        ("image,description,text\na.jpg,A dog,STOP", "caption columns: description and text"),
        (
            "image,caption_en,caption_de\na.jpg,A dog,Ein Hund",
            "caption columns: captionen and captionde",
        ),
        ("a.jpg,0,A dog", "Add the header"),
        ('{"images": [], "annotations": [{"image_id": 1, "bbox": []}]}', "Annotation 1 must have"),
        ('[{"file_name": "a.jpg"}]', "Entry 1 must have"),
        (COCO_JSON[:-9], "is not JSON"),
        ("image,caption\nc.jpg,A dog", "has none of the images"),
        ("PK\x03\x04", "Unzip it"),
        ("a.jpg\tA dog\na.jpg#1\tA pup\nb.png#0\tCats", "Line 1 must be"),
        ('a.jpg#0\tA dog\nb.png#0\t"Two\ncats"\n', "Line 3 must be"),
        ('{"image": "a.jpg", "text": "A dog"}\n\n{"image": "b.png"}', "starts on line 3"),
    ],
)
def test_invalid_file_raises_dataset_error_with_cause(create_dataset, text, message):
    with pytest.raises(DatasetError, match=message) as exception_info:
        create_dataset(text)
    assert exception_info.value.code is ErrorCode.INVALID_DATASET


@pytest.mark.parametrize(
    "text",
    [
        '[{"image_id": 7, "caption": "Wet"}, {"image_id": 9, "caption": ""}]',
        '{"id": "0", "source": "x/a.jpg", "caption": "Wet"}\n{"source": "b.png", "caption": null}',
        "id,source,caption,model_caption\n0,https://example.com/a.jpg?w=9,Wet,Dry\n1,b.png,,",
        "image,caption,generated_caption\na.jpg,A dog,Wet\nb.png,Cats,",
        '{"a.jpg": "Wet", "b.png": ""}',
    ],
)
def test_predictions_are_matched_by_id_or_name(create_dataset, tmp_path, text):
    dataset = create_dataset(COCO_JSON)
    path = tmp_path / "predictions"
    path.write_text(text)
    captions = dataset.read_predictions(path)
    assert [captions[example.source] for example in dataset.examples] == ["Wet", ""]


def test_coco_id_resolves_and_row_without_last_delimiter_parses(create_dataset):
    text = "image_id| comment_number| comment\n139| 0| A room\n139| 4   A dog runs"
    image_names = ["COCO_val2014_000000000139.jpg", "IMG_139.jpg"]
    dataset = create_dataset(text, image_names=image_names)
    assert get_references(dataset) == {image_names[0]: ("A room", "A dog runs")}


@pytest.mark.parametrize("names", [("a.jpg", "b.jpg", "c.jpg"), ("139", "285", "632")])
def test_unescaped_quotes_do_not_merge_rows(tmp_path, names):
    rows = list(zip(names, ['"Stop sign', "A lamp", 'A TV of 55"'], strict=True))
    text = "".join(f"{name}\t{caption}\n" for name, caption in [("image", "caption"), *rows])
    path = tmp_path / "captions"
    path.write_text(text)
    assert [(record.image, *record.captions) for record in read_records(path, "references")] == rows
    path.write_text(text.replace("\t", ","))
    with pytest.raises(DatasetError, match="Line 2 opens a quote that closes on line 4"):
        read_records(path, "references")


@pytest.mark.parametrize(
    "text",
    [
        "image,caption\na.jpg,A dog\nrunning\n",
        "a.jpg#0\tA dog\na.jpg#1\tA pup\nb.png#0\tCats\nrunning\n# End\n",
    ],
)
def test_line_without_caption_is_reported_as_excluded(create_dataset, text):
    assert list(create_dataset(text).exclusions) == ["running"]


def test_cell_over_default_csv_field_limit_is_parsed(create_dataset):
    rows = [
        ("image", "caption", "html"),
        ("a.jpg", DOG_CAPTION, "<p>, " * 30_000),
        ("b.png", CAT_CAPTION, ""),
    ]
    dataset = create_dataset(format_csv(rows))
    assert get_references(dataset) == {"a.jpg": (DOG_CAPTION,), "b.png": (CAT_CAPTION,)}


def test_legacy_encoding_is_reported_only_when_detected(create_dataset, tmp_path):
    caption = "Красный стул"
    text = format_csv([("image", "caption"), ("a.jpg", caption)])
    dataset = create_dataset(text, encoding="cp1251")
    assert get_references(dataset) == {"a.jpg": (caption,)}
    assert "decoded as cp1251" in dataset.warnings[0]
    path = tmp_path / "captions"
    path.write_bytes(text.encode("koi8-r"))
    dataset = Dataset(path, tmp_path / "images", encoding="koi8-r")
    assert get_references(dataset) == {"a.jpg": (caption,)}
    assert dataset.warnings == []
