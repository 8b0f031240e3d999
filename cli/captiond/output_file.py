"""The output of `captiond caption`, which has no database to record the files that it wrote."""

import csv
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import typer

from captiond.console import escape_unprintable, print_stderr
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.results import export
from captiond_core.schemas.items import EXPORT_SUFFIXES, ExportFormat, Item

_REQUIRED_FIELDS = {"id", "index", "source", "status", "caption", "confidence", "model", "cached"}
_MAX_LINE_CHARS = 2**24

ItemWriter = AbstractContextManager[Callable[[Item], object]]


def create_item_writer(
    output_path: Path | None, cache_directory: Path, *, overwrite: bool
) -> ItemWriter:
    """Validate `output_path`. No file is opened until the context is entered."""
    if output_path is None:
        return nullcontext(_print_caption)
    if str(output_path) == "-":
        return nullcontext(_print_json_line)
    export_format = EXPORT_SUFFIXES.get(output_path.suffix.lower())
    if export_format is None or output_path.is_dir() or not output_path.parent.is_dir():
        message = "expected a .jsonl or .csv file in an existing directory."
        raise typer.BadParameter(message, param_hint="--output")
    return OutputFile(output_path, export_format, cache_directory, overwrite=overwrite).open()


def _print_caption(item: Item) -> None:
    if item.caption:
        print(f"{escape_unprintable(item.source)}\t{item.caption}", flush=True)


def _print_json_line(item: Item) -> None:
    print(export.format_items([item], "jsonl"), end="", flush=True)


class OutputFile:
    def __init__(
        self, path: Path, export_format: ExportFormat, cache_directory: Path, *, overwrite: bool
    ) -> None:
        self._path = path
        self._partial_path = path.with_name(f"{path.name}.partial")
        self._export_format = export_format
        self._overwrite = overwrite
        path_digest = hashlib.sha256(os.fsencode(path.parent.resolve() / path.name)).hexdigest()
        self._digest_path = cache_directory / "output-digests" / path_digest

    @contextmanager
    def open(self) -> Iterator[Callable[[Item], object]]:
        """Yield a function that writes an item. The output is replaced only on a normal exit."""
        self._check_file_replaceable(self._path)
        self._check_file_replaceable(self._partial_path)
        self._partial_path.unlink(missing_ok=True)  # never write through a symlink
        try:
            with self._partial_path.open("x", encoding="utf-8", newline="", buffering=1) as file:
                file.write(export.format_header(self._export_format))
                yield lambda item: file.write(export.format_items([item], self._export_format))
            self._check_file_replaceable(self._path)  # it can be created or edited during the run
        except (KeyboardInterrupt, CaptiondError):
            print_stderr(f"Stopped. The partial output is in {self._partial_path}")
            raise
        with suppress(OSError):
            self._digest_path.unlink()
        self._partial_path.replace(self._path)
        with suppress(OSError):  # without a digest, the file is still recognized by its format
            self._digest_path.parent.mkdir(parents=True, exist_ok=True)
            self._digest_path.write_text(_compute_digest(self._path))

    def _check_file_replaceable(self, path: Path) -> None:
        if self._overwrite or not os.path.lexists(path):
            return
        if not (path.is_file() and self._is_generated_file(path)):
            raise CaptiondError(
                ErrorCode.UNWRITABLE_OUTPUT,
                f"{path} was not written by `captiond caption`, or was edited since. "
                "Pass another --output, or replace it with --overwrite.",
            )

    def _is_generated_file(self, path: Path) -> bool:
        if path.stat().st_size == 0:
            return True
        if path == self._path:
            with suppress(OSError):
                if expected_digest := self._digest_path.read_text():
                    return _compute_digest(path) == expected_digest
        return _has_generated_rows(path, self._export_format)


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _has_generated_rows(path: Path, export_format: ExportFormat) -> bool:
    """Return whether every row of `path` has only `Item` fields, and an `id` equal to its index.

    This excludes job exports, which have different ids and may contain corrections.
    """
    try:
        with path.open(encoding="utf-8", newline="") as file:
            rows = _read_rows(file, export_format)
            return all(
                row["id"] == str(row["index"]) == str(index) for index, row in enumerate(rows)
            )
    except (ValueError, TypeError, RecursionError, csv.Error):
        return False


def _read_rows(file: IO[str], export_format: ExportFormat) -> Iterator[dict[str, Any]]:
    """Yield the rows of `file`. Raise `ValueError` if their fields do not match `Item`."""
    lines = iter(lambda: file.readline(_MAX_LINE_CHARS), "")
    if export_format == "jsonl":
        for line in lines:
            row = json.loads(line)
            _check_fields(set(row), set(Item.model_fields))
            yield row
        return
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE_CHARS))  # for large `trace` cells
    reader = csv.reader(lines)
    header = next(reader)
    _check_fields(set(header), set(export.COLUMNS))
    for cells in reader:
        yield dict(zip(header, cells, strict=True))


def _check_fields(fields: set[str], allowed_fields: set[str]) -> None:
    if not _REQUIRED_FIELDS <= fields <= allowed_fields:
        raise ValueError(f"{sorted(fields)} do not match the fields of `Item`")
