"""File suffixes, path escaping and glob filters."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from wcmatch import glob


def _parse_suffixes(extensions: str) -> frozenset[str]:
    return frozenset(f".{extension}" for extension in extensions.split())


# These formats often share a stem with a JPEG or PNG export, which then gets the sidecar.
SECONDARY_IMAGE_SUFFIXES = _parse_suffixes("ico j2c j2k jp2 jpf jpx jxl psb psd svg svgz")
IMAGE_SUFFIXES = SECONDARY_IMAGE_SUFFIXES | _parse_suffixes(
    "apng avif avifs bmp gif heic heif hif jfif jpe jpeg jpg mpo png tif tiff webp"
)
OTHER_MEDIA_SUFFIXES = _parse_suffixes(
    "3gp avi m2ts m4v mkv mov mp4 mpg mts webm wmv "
    "3fr arw cr2 cr3 crw dng erf iiq kdc mrw nef nrw orf pef raf raw rw2 rwl sr2 srf srw x3f"
)
NON_IMAGE_SUFFIXES = OTHER_MEDIA_SUFFIXES | _parse_suffixes(
    "aae caption csv json jsonl lrv npz thm txt xmp"
)
LIST_SUFFIXES = _parse_suffixes(
    "csv json jsonl list lst ndjson tab tsv txt urls ods xls xlsb xlsm xlsx"
)

_SYSTEM_FILE_NAMES = frozenset(
    {"@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "$recycle.bin"}
    | {"__macosx", "lost+found", "system volume information"}
)
_GLOB_FLAGS = glob.GLOBSTAR | glob.IGNORECASE | glob.BRACE | glob.DOTGLOB
_ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")


def get_suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122 - a Path is several times slower


def is_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def is_within(location: str, directory: str) -> bool:
    return f"{location}/".startswith(f"{directory.rstrip('/')}/")


def escape_path(path: str | Path) -> str:
    """Return `path` as text, with a backslash escape for each byte that is not valid UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def unescape_path(text: str) -> str:
    """Invert `escape_path`, unless a file exists whose name contains the escapes literally."""
    path = os.fsdecode(text.encode())
    if "\\x" not in path or os.path.lexists(path):
        return path
    return _ESCAPED_BYTE.sub(lambda match: os.fsdecode(bytes.fromhex(match[1])), path)


class GlobFilter:
    """Include and exclude patterns under `root`. A pattern without `/` matches at any depth."""

    def __init__(self, root: str, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
        self._root = f"{root.rstrip('/')}/"
        self._include = self._compile_patterns(include)
        self._exclude = self._compile_patterns(exclude)

    def matches(self, source: str) -> bool:
        if self._include is not None and not self._include.match(source.removeprefix(self._root)):
            return False
        return not self.is_excluded(source)

    def is_excluded(self, source: str) -> bool:
        return self._exclude is not None and self._exclude.match(source.removeprefix(self._root))

    def _compile_patterns(self, patterns: Sequence[str]) -> "glob.WcMatcher[str] | None":
        globs = []
        for raw_pattern in patterns:
            pattern = raw_pattern.rstrip("/")
            relative_pattern = pattern.removeprefix(self._root).removeprefix("./").lstrip("/")
            anchored_pattern = relative_pattern if "/" in pattern else f"**/{relative_pattern}"
            # A pattern that matches a directory also matches its contents.
            globs += [anchored_pattern, f"{anchored_pattern}/**"]
        return glob.compile(globs, flags=_GLOB_FLAGS) if globs else None
