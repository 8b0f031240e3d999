"""Resolves a dataset's image names, which may be paths from another machine, to local files."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from captiond_core.filesystem.walk import find_images
from captiond_core.paths import escape_path, get_suffix
from captiond_training.data.errors import DatasetError

_PathParts = tuple[str, ...]


class _Match(NamedTuple):
    source: str
    suffix_length: int  # the number of trailing path components that match `source`
    prefix: _PathParts  # the leading components, which do not match


class ImageIndex:
    def __init__(self, directory: Path) -> None:
        self._root = f"{escape_path(directory.absolute()).rstrip('/')}/"
        self._root_depth = len(_split_path(self._root))
        self._sources_by_suffix: dict[_PathParts, list[str]] = defaultdict(list)
        for entry in find_images([directory.absolute()]):
            if entry.entry_type == "image":
                *parent_parts, file_name = _split_path(entry.source)
                stem = file_name.removesuffix(get_suffix(file_name))
                coco_ids = re.findall(r"(?:^|_)(?=\d{12}$)0*(\d+)", stem)
                for alias in {file_name, stem, *coco_ids}:
                    for start_index in range(len(parent_parts) + 1):
                        self._sources_by_suffix[(*parent_parts[start_index:], alias)].append(
                            entry.source
                        )

    def get_relative_path(self, source: str) -> str:
        return source.removeprefix(self._root)

    def resolve_names(self, image_names: Iterable[str]) -> dict[str, str]:
        """Map each of `image_names` to its source. Names that match no file are omitted."""
        matches = {name: match for name in image_names if (match := self._match_name(name))}
        matches_by_source: dict[str, set[_Match]] = defaultdict(set)
        for match in matches.values():
            matches_by_source[match.source].add(match)
        sources = {}
        for name, match in matches.items():
            # Prefer the longest suffix: the file dogs/1.jpg matches dogs/1.jpg, not cats/1.jpg.
            if match.prefix:
                candidates = matches_by_source[match.source]
                max_length = max(candidate.suffix_length for candidate in candidates)
                if match.suffix_length < max_length:
                    continue
                tie_count = sum(
                    1 for _, length, prefix in candidates if prefix and length == max_length
                )
                if tie_count > 1:
                    raise DatasetError(
                        f"{name} and a name in another directory both match "
                        f"{self.get_relative_path(match.source)}. "
                        "Set --images to the directory that the names are relative to."
                    )
            sources[name] = match.source
        return sources

    def _match_name(self, name: str) -> _Match | None:
        """Return the file that matches the longest suffix of `name`, which is a path or a URL."""
        parts = _split_path(unquote(urlsplit(name).path) if "://" in name else name)
        for start_index in range(len(parts)):
            suffix = parts[start_index:]
            sources = self._sources_by_suffix.get(suffix, [])
            if start_index:  # a proper suffix must include the file's full relative path
                max_depth = self._root_depth + len(suffix)
                sources = [source for source in sources if len(_split_path(source)) <= max_depth]
            if len(sources) > 1:
                sources = [self._disambiguate_sources(sources, name, suffix)]
            if sources:
                return _Match(sources[0], len(suffix), parts[:start_index])
        return None

    def _disambiguate_sources(self, sources: list[str], name: str, suffix: _PathParts) -> str:
        """Return the source whose relative path equals `name`, or else normalizes to `suffix`."""
        paths = list(map(self.get_relative_path, sources))
        paths = (
            [path for path in paths if path == name]
            or [path for path in paths if _split_path(path) == suffix]
            or paths
        )
        if len(paths) > 1:
            raise DatasetError(f"{name} matches both {paths[0]} and {paths[1]}. Use its full path.")
        return next(source for source in sources if self.get_relative_path(source) == paths[0])


def _split_path(path: str) -> _PathParts:
    # macOS stores file names in decomposed Unicode, and Windows is case-insensitive.
    normalized_path = unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
    return tuple(part for part in normalized_path.split("/") if part not in {"", ".", ".."})
