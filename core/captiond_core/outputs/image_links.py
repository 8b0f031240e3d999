"""Symbolic links that expose images under a `metadata.jsonl`: `datasets` rejects `..` in paths."""

import os
import posixpath
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from captiond_core.paths import is_within, unescape_path

# The directory is hidden, so that neither `datasets` nor a scan finds the images a second time.
_LINK_DIRECTORY = ".captiond-images"


class ImageLinks:
    def __init__(self, source: str) -> None:
        self._source = source
        self._source_parent = posixpath.dirname(source).rstrip("/")
        self._targets: defaultdict[str, set[str]] = defaultdict(set)  # by metadata directory

    def get_file_name(self, image_location: str, directory: str) -> str:
        """Return a path to `image_location` within `directory`, and record any required link."""
        if (file_name := image_location.removeprefix(f"{directory}/")) != image_location:
            return file_name
        # A link to an ancestor of `directory` would be a cycle.
        target = self._source
        names = iter(image_location.removeprefix(f"{self._source}/").split("/"))
        while is_within(directory, target):
            target = f"{target}/{next(names)}"
        self._targets[directory].add(target)
        return _LINK_DIRECTORY + image_location.removeprefix(self._source_parent)

    def get_image_location(self, file_name: str, directory: str) -> str:
        """Return the image location for a `file_name` that `get_file_name` returned."""
        if file_name.startswith(f"{_LINK_DIRECTORY}/"):
            return self._source_parent + file_name.removeprefix(_LINK_DIRECTORY)
        return f"{directory}/{file_name}"

    def has_links(self, directory: str) -> bool:
        return directory in self._targets

    def sync_links(self, directory: str) -> None:
        """Create the links that `directory` needs, and remove obsolete links."""
        link_directory = Path(os.path.realpath(unescape_path(directory)), _LINK_DIRECTORY)
        missing_links = {}
        for target in self._targets.get(directory, ()):
            link = link_directory / unescape_path(target.removeprefix(f"{self._source_parent}/"))
            missing_links[link] = os.path.relpath(unescape_path(target), link.parent)
        if link_directory.is_symlink():
            raise NotADirectoryError(0, f"{link_directory} is a symbolic link")
        for parent, subdirectories, file_names in os.walk(link_directory, topdown=False):
            for path in (Path(parent, name) for name in (*subdirectories, *file_names)):
                if not path.is_symlink():
                    continue
                if missing_links.get(path) == str(path.readlink()):
                    del missing_links[path]
                else:
                    path.unlink()
            with suppress(OSError):  # the directory is not empty
                Path(parent).rmdir()
        for link, relative_target in missing_links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(relative_target)
