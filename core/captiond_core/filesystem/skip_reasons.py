"""The labels under which a scan counts the files that it skips."""

from collections import Counter

from captiond_core import paths

HIDDEN = "hidden or system file"
EXCLUDED = "excluded"
NOT_AN_IMAGE = "not an image"
BROKEN_LINK = "broken link"
FORBIDDEN_LINK = "link outside the allowed roots"
REPEATED_DIRECTORY = "directory already scanned"
INTERNAL_STORAGE = "captiond's own storage"

_VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".lrv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".mts"}
    | {".webm", ".wmv"}
)
_SIDECAR_SUFFIXES = frozenset({".aae", ".caption", ".thm", ".txt", ".xmp"})


def classify_suffix(suffix: str) -> str:
    """Return the label for a file that is skipped because of its type."""
    if suffix in _SIDECAR_SUFFIXES:
        return "sidecar or text file"
    if suffix in _VIDEO_SUFFIXES:
        return "video"
    return "camera RAW" if suffix in paths.OTHER_MEDIA_SUFFIXES else NOT_AN_IMAGE


def format_counts(counts_by_reason: Counter[str]) -> str:
    """Return text such as "video: 3, camera RAW: 1", with the largest count first."""
    return ", ".join(
        f"{reason}: {file_count:,}" for reason, file_count in counts_by_reason.most_common()
    )
