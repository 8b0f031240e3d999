"""Discovery of the images under local paths."""

import errno
import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from captiond_core import paths
from captiond_core.errors import CaptiondError
from captiond_core.filesystem import skip_reasons
from captiond_core.filesystem.allowlist import PathAllowlist, resolve_location
from captiond_core.filesystem.entries import Entry
from captiond_core.filesystem.errors import build_read_error
from captiond_core.filesystem.mounts import read_mount_points
from captiond_core.images import formats
from captiond_core.paths import GlobFilter, escape_path, unescape_path

_MAX_MTIME_NS = 2**63 - 1
_LINK_DEVICE = -1  # differs from every device number, so a linked directory counts as a mount


def find_images(input_paths: Iterable[Path]) -> Iterator[Entry]:
    """Walk each directory in `input_paths`. Yield other paths as images, regardless of suffix."""
    walker = DirectoryWalker(GlobFilter(""))
    for path in input_paths:
        if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises when permission is denied
            yield from walker.walk_tree(str(path))
        else:
            yield Entry(escape_path(path))


def read_image(source: str, *, limit_bytes: int) -> bytes:
    try:
        with Path(unescape_path(source)).open("rb") as file:
            formats.check_file_size(os.fstat(file.fileno()).st_size, limit_bytes=limit_bytes)
            content = file.read(limit_bytes + 1)  # fstat reports no size for a pipe
    except OSError as error:
        raise build_read_error("file", error) from error
    formats.check_file_size(len(content), limit_bytes=limit_bytes)
    return content


class DirectoryWalker:
    """Yields a directory's files in name order, then its subdirectories, each at most once."""

    def __init__(self, glob_filter: GlobFilter, allowlist: PathAllowlist | None = None) -> None:
        self._glob_filter = glob_filter
        self._allowlist = allowlist
        self._visited_inodes: set[tuple[int, int]] = set()
        self._mount_points = read_mount_points()
        self._mount_names = {Path(mount_point).name for mount_point in self._mount_points}

    def walk_tree(self, root: str) -> Iterator[Entry]:
        directory_queue: deque[tuple[str, int | None]] = deque([(root, None)])
        while directory_queue:
            directory, parent_device = directory_queue.popleft()
            try:
                stat_result = Path(directory).stat()
                if (stat_result.st_dev, stat_result.st_ino) in self._visited_inodes:
                    yield _build_skipped_entry(
                        escape_path(directory), skip_reasons.REPEATED_DIRECTORY
                    )
                    continue
                self._visited_inodes.add((stat_result.st_dev, stat_result.st_ino))
                names = sorted(os.listdir(directory))  # noqa: PTH208 - a Path per name is slow
            except OSError as error:
                warning = build_read_error("directory", error).message
                yield Entry(escape_path(directory), "unlisted", note=warning)
                continue
            is_other_device = parent_device not in {None, stat_result.st_dev}
            if names and (is_other_device or self._is_mount_point(directory)):
                yield Entry(escape_path(directory), "mount")
            subdirectories = []
            prefix = "" if directory == "." else f"{directory.rstrip('/')}/"
            for name in names:
                path = prefix + name
                if entry := self._classify_path(path, name):
                    yield entry
                elif os.path.islink(path):  # noqa: PTH114
                    # Links are entered last, so that a directory is reported under its real path.
                    directory_queue.append((path, _LINK_DEVICE))
                else:
                    subdirectories.append((path, stat_result.st_dev))
            directory_queue.extendleft(reversed(subdirectories))

    def _is_mount_point(self, directory: str) -> bool:
        is_candidate = directory.rpartition("/")[2] in self._mount_names  # realpath is slow
        return is_candidate and os.path.realpath(directory) in self._mount_points

    def _classify_path(self, path: str, name: str) -> Entry | None:
        """Return the entry for `path`, or None if `path` is a directory to enter."""
        source = path if path.isascii() else escape_path(path)
        suffix = paths.get_suffix(name)
        if paths.is_system_file(name):
            return _build_skipped_entry(source, skip_reasons.HIDDEN)
        if self._glob_filter.is_excluded(source):
            return _build_skipped_entry(source, skip_reasons.EXCLUDED)
        try:
            stat_result = os.lstat(path)
            if stat.S_ISLNK(stat_result.st_mode):
                if self._allowlist and (
                    denial_reason := self._allowlist.get_denial_reason(resolve_location(source))
                ):
                    warning = f"The link's target {denial_reason}."
                    return _build_skipped_entry(source, skip_reasons.FORBIDDEN_LINK, warning)
                stat_result = os.stat(path)  # noqa: PTH116
        except OSError as error:
            if suffix in paths.IMAGE_SUFFIXES and self._glob_filter.matches(source):
                return Entry(source)  # the fetch stage reports the read error
            if suffix in paths.NON_IMAGE_SUFFIXES:
                return _build_skipped_entry(source, skip_reasons.classify_suffix(suffix))
            if error.errno in {errno.ENOENT, errno.ELOOP}:
                return _build_skipped_entry(source, skip_reasons.BROKEN_LINK)
            return Entry(
                source, "unlisted", note=build_read_error("directory entry", error).message
            )
        if stat.S_ISDIR(stat_result.st_mode):
            is_internal = self._allowlist and self._allowlist.is_internal(source)
            return (
                _build_skipped_entry(source, skip_reasons.INTERNAL_STORAGE) if is_internal else None
            )
        # Opening a FIFO would block indefinitely.
        if suffix in paths.NON_IMAGE_SUFFIXES or not stat.S_ISREG(stat_result.st_mode):
            return _build_skipped_entry(source, skip_reasons.classify_suffix(suffix))
        if not self._glob_filter.matches(source):
            return _build_skipped_entry(source, skip_reasons.EXCLUDED)
        if suffix not in paths.IMAGE_SUFFIXES and not _has_image_signature(path):
            return _build_skipped_entry(source, skip_reasons.NOT_AN_IMAGE)
        rank = -max(0, min(stat_result.st_mtime_ns, _MAX_MTIME_NS))  # newest first
        return Entry(source, "image", f"{stat_result.st_size} {stat_result.st_mtime_ns}", rank)


def _build_skipped_entry(source: str, reason: str, warning: str | None = None) -> Entry:
    return Entry(source, "skipped", note=warning, skip_reason=reason)


def _has_image_signature(path: str) -> bool:
    try:
        with Path(path).open("rb") as file:
            return bool(formats.detect_format(file.read(formats.HEADER_BYTES)))
    except (OSError, CaptiondError):
        return False
