"""Detection of a full disk, which SQLite and the model runtimes report inconsistently."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from captiond_core.errors import CaptiondError, ErrorCode

_PROBE_BYTES = 2**20
_RETRY_AFTER_S = 30


@contextmanager
def translate_disk_full_errors(directory: Path, setting_name: str) -> Iterator[None]:
    """Convert ENOSPC and EDQUOT to a retryable error naming `directory` and `setting_name`."""
    try:
        yield
    except OSError as error:
        if error.errno not in {errno.ENOSPC, errno.EDQUOT}:
            raise
        raise CaptiondError(
            ErrorCode.SERVICE_UNAVAILABLE,
            f"The disk that holds {directory} is full. Free some space, or set {setting_name}.",
            retry_after_s=_RETRY_AFTER_S,
        ) from error


def check_disk_space(directory: Path, setting_name: str, *, required_bytes: int = 0) -> None:
    """Raise if a write in `directory` fails for lack of space, or `required_bytes` are not free."""
    with (
        suppress(OSError),  # a read-only or missing directory is not reported as full
        translate_disk_full_errors(directory, setting_name),
        TemporaryFile(dir=directory) as probe_file,
    ):
        if shutil.disk_usage(directory).free < required_bytes:
            raise OSError(errno.ENOSPC, "Insufficient free space")
        probe_file.write(bytes(_PROBE_BYTES))  # `disk_usage` does not reflect quotas
