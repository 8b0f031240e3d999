"""Detects which columns or keys of a record contain the image name and the captions."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from captiond_core.tabular.text import to_cell
from captiond_training.data.errors import DatasetError

CaptionRole = Literal["references", "predictions"]

# Keys and patterns are in `normalize_key` format, and in order of precedence.
IMAGE_KEYS = (
    *("filename", "imagefilename", "imagepath", "imagefile", "imagename", "imgpath", "imgname"),
    *("filepath", "image", "images", "img", "file", "path", "source", "photo", "picture"),
    *("imageurl", "url", "imageid", "imgid", "name", "id"),
)
_ID_KEYS = ("cocoid", "imageid", "imgid", "id")
_REFERENCE_PATTERN = r"(reference|ref|groundtruth|gt|target|true|human|gold)(caption|text|str)?"
_PREDICTION_PATTERN = r"(prediction|predicted|pred|generated|output|hypothesis)(caption|text)?"
_GENERIC_PATTERNS = (
    "caption",
    r"caption[a-z]{2,3}(?<!id)(?<!idx)(?<!num)(?<!len)|sentence|text|description|alt(text)?",
    "comment|raw",
    "label",
)
_CAPTION_KEY_PATTERNS = {
    "references": (_REFERENCE_PATTERN, *_GENERIC_PATTERNS, _PREDICTION_PATTERN),
    "predictions": (_PREDICTION_PATTERN, *_GENERIC_PATTERNS),
}
_NULL_VALUES = frozenset({"", "#N/A", "N/A", "NA", "NaN", "nan", "None", "null", "NULL"})
_STRING_LITERAL = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_LIST_LITERAL = re.compile(rf"\[\s*(?:{_STRING_LITERAL}[,\s]*+)*+\]")


@dataclass(frozen=True, slots=True)
class CaptionRecord:
    image: str  # a file name, a path, or an id defined in another file
    captions: tuple[str, ...]
    id: str | None = None
    split: str | None = None

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], captions: tuple[str, ...]) -> "CaptionRecord":
        values = (fields.get(key) for key in IMAGE_KEYS)
        paths = (value.get("path") if isinstance(value, dict) else value for value in values)
        image_name = next((to_cell(path) for path in paths if path and isinstance(path, str)), "")
        image_id = next((to_cell(fields[key]) for key in _ID_KEYS if key in fields), None)
        return cls(image_name, captions, image_id, to_cell(fields.get("split")).lower() or None)


@lru_cache(maxsize=1024)
def normalize_key(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def normalize_fields(fields: Any) -> dict[str, Any]:
    """Return `fields` with normalized keys, or an empty dict if `fields` is not a dict."""
    if not isinstance(fields, dict):
        return {}
    return {normalize_key(name): value for name, value in fields.items()}


@lru_cache(maxsize=1024)
def find_caption_keys(keys: tuple[str, ...], role: CaptionRole) -> tuple[str, ...]:
    """Return the `keys` that match the highest-precedence pattern of `role`, e.g. caption1."""
    stems = {key: key.rstrip("0123456789").removesuffix("s") for key in keys}
    for pattern in _CAPTION_KEY_PATTERNS[role]:
        matched_keys = {key: stem for key, stem in stems.items() if re.fullmatch(pattern, stem)}
        if len(set(matched_keys.values())) > 1:
            raise DatasetError(
                f"Ambiguous caption columns: {' and '.join(matched_keys)}. Rename one to `caption`."
            )
        if matched_keys:
            return tuple(matched_keys)
    return ()


def extract_captions(value: Any) -> tuple[str, ...]:
    """Flatten a cell or JSON `value` to its non-null captions, with whitespace normalized."""
    if isinstance(value, list):
        return tuple(text for element in value for text in extract_captions(element))
    if isinstance(value, dict):  # an entry of `sentences` in the Karpathy format
        fields = normalize_fields(value)
        if caption_keys := find_caption_keys(tuple(fields), "references"):
            return extract_captions(fields[caption_keys[0]])
        return extract_captions(" ".join(map(str, fields.get("tokens", ()))))
    text = " ".join(to_cell(value).split())
    if _LIST_LITERAL.fullmatch(text):  # the repr of a list, or of a NumPy array (no commas)
        with suppress(ValueError, SyntaxError):
            literals = re.findall(_STRING_LITERAL, text)
            return extract_captions([ast.literal_eval(literal) for literal in literals])
    return () if text in _NULL_VALUES else (text,)
