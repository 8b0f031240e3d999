"""Terminal output: data goes to stdout and messages go to stderr."""

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime


def escape_unprintable(text: str) -> str:
    """Escape tabs, newlines and terminal control sequences, which a file name may contain."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_local_time(timestamp: datetime) -> str:
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M}"


def print_stderr(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    column_widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, column_widths)).rstrip())
