"""Decoding of text files: encoding detection, lines and JSON values."""

import io
import json
import re
from collections.abc import Iterator
from itertools import filterfalse, islice
from typing import Any, NamedTuple

import chardet

from captiond_core import paths
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.schemas.options import Options

IMAGE_SUFFIX_PATTERN = rf"(?i:{'|'.join(map(re.escape, sorted(paths.IMAGE_SUFFIXES)))})"
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

# The encodings that Excel and Notepad write: Unicode, or the code page of the Windows locale.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp932", "gb18030", "cp949", "cp950"),
    *("cp1250", "cp1252", "cp1254", "cp1257", "cp1258"),
)
_NON_LATIN_ENCODINGS = ("cp874", "cp1251", "cp1253", "cp1255", "cp1256")
# cp1252 is by far the most common. Without the weight, "Hermès" is detected as cp1250.
_ENCODING_WEIGHTS: dict[str | None, float] = {"cp1252": 2}
_SAMPLE_LINE_COUNT = 10_000
_WORD_SEPARATOR = re.compile(rb'[\s,;/"]+')
_COMMENT_PATTERN = r"(?:#|//|```)[^\n]*+"  # a comment, or a Markdown code fence
_JSON_GAP = re.compile(rf"(?:[\s,]++|{_COMMENT_PATTERN})*+")
JSON_START = re.compile(_JSON_GAP.pattern + r'(\{\s*"|\[\s*["{\]])')
# Numbers are kept as their source text, because they are usually ids.
JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


class TableRow(NamedTuple):
    number: int
    cells: list[str]
    # JSON only: the id of the enclosing object, and the row's `options`.
    parent_id: str = ""
    options: Options | None = None


class DecodedText(NamedTuple):
    text: str
    warning: str | None  # names a detected encoding other than UTF-8


class InvalidInputFileError(CaptiondError):
    """A URL list, caption file or dataset that cannot be parsed."""

    def __init__(self, reason: str) -> None:
        super().__init__(ErrorCode.INVALID_LIST, reason)


def _detect_encoding(content: bytes) -> str:
    sample = content
    if b"\0" not in content:  # UTF-16 and UTF-32 cannot be split at ASCII bytes
        # ASCII text is the same in every candidate encoding, so sample only non-ASCII words.
        lines = islice(filterfalse(bytes.isascii, io.BytesIO(content)), _SAMPLE_LINE_COUNT)
        words = filterfalse(bytes.isascii, _WORD_SEPARATOR.split(b"".join(lines)))
        sample = b" ".join(dict.fromkeys(words))
    encodings: tuple[str, ...] = _ENCODINGS
    if sum(byte > 127 for byte in set(sample)) > 2:  # non-Latin text has over 2 non-ASCII bytes
        encodings += _NON_LATIN_ENCODINGS
    results = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=encodings, compat_names=False
    )
    most_likely_result = max(
        results,
        key=lambda result: result["confidence"] * _ENCODING_WEIGHTS.get(result["encoding"], 1),
    )
    return most_likely_result["encoding"] or "utf-8"


def decode_text(content: bytes, encoding: str | None = None) -> DecodedText:
    """Decode `content` with `encoding`, or with a detected encoding if that is None."""
    codec = encoding or _detect_encoding(content)
    try:
        text = content.decode(codec).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].decode(codec, "replace").count("\n") + 1
        raise InvalidInputFileError(
            f"Line {line_number} is not valid {codec}. Save the file as UTF-8, or set --encoding."
        ) from None
    except (LookupError, ValueError):
        raise InvalidInputFileError(
            f"{codec!r} is not a text encoding, such as utf-8 or cp1251."
        ) from None
    if text.startswith("{\\rtf") or text.count("\0", 0, 100) > 10:
        raise InvalidInputFileError(
            "The file is not plain text. Save it as text, CSV or an Excel workbook."
        )
    if encoding or codec.startswith("utf-8"):
        return DecodedText(text, None)
    return DecodedText(text, f"The file was decoded as {codec}. To override, set --encoding.")


def to_text(content: bytes) -> str:
    return decode_text(content).text


def iter_json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Yield (first line number, value) for each top-level value of JSON or JSON Lines."""
    line_number = 1
    previous_offset = end_offset = 0
    while (start_offset := _JSON_GAP.match(text, end_offset).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end_offset = JSON_DECODER.raw_decode(text, start_offset)
        except json.JSONDecodeError as error:
            raise InvalidInputFileError(f"Line {error.lineno} is not JSON: {error.msg}.") from None
        except RecursionError:
            raise InvalidInputFileError("The JSON is nested too deeply.") from None
        line_number += text.count("\n", previous_offset, start_offset)
        previous_offset = start_offset
        yield line_number, value


def iter_lines(text: str) -> Iterator[str]:
    return (line_match[0] for line_match in re.finditer(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+", text))


def to_cell(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # workbooks store integers as floats
        value = int(value)
    return "" if value is None else str(value).strip().strip("\ufeff\u200b")
