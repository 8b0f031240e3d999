"""Atomic file replacement, and removal of the temporary files that a killed process left.

A writer holds a lock on its temporary file. The kernel releases the lock when the process dies.
"""

import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PREFIX = ".captiond-"
_TEMPORARY_NAME = re.compile(re.escape(PREFIX) + "[0-9a-f]{16}")


@contextmanager
def write_atomically(
    path: Path, *, mode: int | None = None, durable: bool = False
) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` if the block raises no exception.

    `mode` overrides the permissions that the umask allows. With `durable`, the content is synced
    to disk before the rename.
    """
    with _create_temporary_file(path.parent) as (temporary_path, file):
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        yield file
        file.flush()
        if durable:
            os.fsync(file.fileno())
        temporary_path.replace(path)


@contextmanager
def _create_temporary_file(directory: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    """Yield a locked file, which is removed if the block raises an exception."""
    while True:
        path = directory / f"{PREFIX}{secrets.token_hex(8)}"
        with path.open("xb") as file:
            try:
                with suppress(OSError):  # if flock is unsupported, cleanup skips `path` too
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # another process can unlink `path` before flock
                    yield path, file
                    return
            except BaseException:
                path.unlink(missing_ok=True)
                raise


def is_temporary_name(name: str) -> bool:
    return _TEMPORARY_NAME.fullmatch(name) is not None


def remove_file_if_abandoned(path: Path) -> bool:
    """Remove the temporary file at `path` unless it is locked. Return whether it was removed."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return True


def remove_abandoned_files(directory: Path) -> None:
    for path in directory.glob(f"{PREFIX}*"):
        if is_temporary_name(path.name):
            remove_file_if_abandoned(path)
