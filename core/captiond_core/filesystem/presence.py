"""Detection of a source that no longer exists at its path."""

from pathlib import Path

from captiond_core.filesystem.allowlist import S3_SCHEME, resolve_location
from captiond_core.paths import unescape_path


def is_source_missing(location: str) -> bool:
    """Return True if the resolved path is now missing, a symbolic link or an empty directory."""
    if location.startswith(S3_SCHEME):
        return False
    try:
        return resolve_location(location) != location or not any(
            Path(unescape_path(location)).iterdir()
        )
    except FileNotFoundError:
        return True
    except OSError:  # a list file, or a directory that cannot be read
        return False
