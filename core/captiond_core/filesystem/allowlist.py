"""The directories and S3 prefixes that captiond may read and write."""

import os
from collections.abc import Iterable
from copy import copy

from captiond_core.errors import ErrorCode
from captiond_core.filesystem.errors import LocationError
from captiond_core.paths import escape_path, is_within, unescape_path
from captiond_core.settings import Settings

S3_SCHEME = "s3://"


def resolve_location(location: str) -> str:
    """Return the canonical `location`: no symbolic links, `..` components or trailing slash."""
    if location.startswith(S3_SCHEME):
        return location.rstrip("/")
    return escape_path(os.path.realpath(unescape_path(location)))


class PathAllowlist:
    def __init__(self, roots: Iterable[str], settings: Settings) -> None:
        self.locations = [resolve_location(root) for root in roots]
        self._internal_locations = [
            resolve_location(escape_path(location))
            for location in (settings.home, settings.storage_location)
            if location
        ]

    def restrict_to_directory(self, directory: str) -> "PathAllowlist":
        allowlist = copy(self)
        allowlist.locations = [resolve_location(directory)]
        return allowlist

    def is_internal(self, location: str) -> bool:
        """Return whether `location` is inside captiond's home directory or object storage."""
        return any(is_within(location, directory) for directory in self._internal_locations)

    def get_denial_reason(self, location: str) -> str | None:
        """Return why the resolved `location` is not allowed, or None if it is allowed."""
        if self.is_internal(location):
            return "is inside captiond's own home directory or storage"
        # Some S3 servers and proxies resolve `..` in a key as a file system would.
        has_parent_reference = location.startswith(S3_SCHEME) and ".." in location.split("/")
        if has_parent_reference or not any(is_within(location, root) for root in self.locations):
            return "is outside CAPTIOND_FOLDER_ROOTS"
        return None

    def resolve_allowed_location(self, location: str) -> str:
        """Return the resolved `location`. Raise `forbidden` if it is not allowed."""
        resolved_location = resolve_location(location)
        if reason := self.get_denial_reason(resolved_location):
            hint = "" if self.locations else ", which is not set for the server"
            raise LocationError(ErrorCode.FORBIDDEN, location, f"{reason}{hint}.")
        return resolved_location
