"""Mount points, including bind mounts, which have the same device number as their parent."""

import os
import re
from pathlib import Path

_MOUNT_TABLE = Path("/proc/self/mountinfo")
_MOUNT_POINT_FIELD = 4
_OCTAL_ESCAPE = re.compile(rb"\\([0-7]{3})")


def read_mount_points() -> frozenset[str]:
    """Return this process's mount points, or an empty set on non-Linux systems."""
    try:
        lines = _MOUNT_TABLE.read_bytes().rstrip(b"\n").split(b"\n")
    except OSError:
        return frozenset()
    escaped_paths = (line.split(b" ")[_MOUNT_POINT_FIELD] for line in lines if line)
    return frozenset(
        os.fsdecode(
            _OCTAL_ESCAPE.sub(lambda escape_match: bytes([int(escape_match[1], 8)]), escaped_path)
        )
        for escaped_path in escaped_paths
    )
