"""The `FileSystem` implementation for S3-compatible buckets."""

import io
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache, partial
from typing import IO, Any, cast

from botocore.exceptions import BotoCoreError, ClientError

from captiond_core import paths
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem import skip_reasons
from captiond_core.filesystem.allowlist import S3_SCHEME, PathAllowlist
from captiond_core.filesystem.entries import Entry
from captiond_core.filesystem.errors import LocationError
from captiond_core.storage.s3_client import create_client, has_object, is_transient, iter_objects
from captiond_core.storage.s3_deletion import ObjectDeleter

# A failed listing or write fails the whole job, whereas a failed read is retried with its item.
_get_client = cache(partial(create_client, default_max_attempts=8))
_get_read_client = cache(create_client)


class S3FileSystem:
    def __init__(self, allowlist: PathAllowlist) -> None:
        self._allowlist = allowlist

    def scan(self, directory: str, glob_filter: paths.GlobFilter) -> Iterator[Entry]:
        for key, metadata in self._list_objects(directory, recursive=True):
            if not key or key.endswith("/"):  # a directory marker from an S3 console
                continue
            source = f"{directory}/{key}"
            suffix = paths.get_suffix(key)
            if any(map(paths.is_system_file, key.split("/"))):
                reason = skip_reasons.HIDDEN
            elif self._allowlist.is_internal(source):
                reason = skip_reasons.INTERNAL_STORAGE
            elif suffix and suffix not in paths.IMAGE_SUFFIXES:  # avoids a GET of the header
                reason = skip_reasons.classify_suffix(suffix)
            elif not glob_filter.matches(source):
                reason = skip_reasons.EXCLUDED
            else:
                rank = -int(metadata["LastModified"].timestamp() * 1e9)  # newest first
                yield Entry(source, "image", f"{metadata['Size']} {metadata['ETag']}", rank)
                continue
            yield Entry(source, "skipped", skip_reason=reason)

    def list_names(self, directory: str) -> list[str]:
        return [key for key, _ in self._list_objects(directory, recursive=False)]

    def exists(self, location: str) -> bool:
        bucket, key = self._parse_location(location)
        with _translate_errors(ErrorCode.SOURCE_UNAVAILABLE, location, "cannot be looked up"):
            return has_object(_get_client(), bucket, key)

    def get_fingerprint(self, location: str) -> str:
        bucket, key = self._parse_location(location)
        with _translate_read_errors():
            return _get_read_client().head_object(Bucket=bucket, Key=key)["ETag"]

    @contextmanager
    def open(self, location: str) -> Iterator[IO[bytes]]:
        bucket, key = self._parse_location(location)
        with (
            _translate_read_errors(),
            closing(_get_read_client().get_object(Bucket=bucket, Key=key)["Body"]) as body,
        ):
            yield cast(IO[bytes], body)

    def write(self, location: str, content: IO[bytes]) -> None:
        bucket, key = self._parse_location(location)
        with _translate_errors(ErrorCode.UNWRITABLE_OUTPUT, location, "cannot be written"):
            _get_client().put_object(Bucket=bucket, Key=key, Body=content)

    def check_write_access(self, directory: str, *, probe_write: bool) -> None:
        if not probe_write:
            return
        bucket, key = self._parse_location(f"{directory}/.captiond-{secrets.token_hex(8)}")
        with _translate_errors(ErrorCode.UNWRITABLE_OUTPUT, directory, "cannot be written"):
            client = _get_client()
            client.put_object(Bucket=bucket, Key=key, Body=io.BytesIO())
            if client.delete_object(Bucket=bucket, Key=key).get("DeleteMarker"):
                ObjectDeleter(client, bucket).purge_versions([key])

    def _list_objects(self, directory: str, *, recursive: bool) -> Iterator[tuple[str, Any]]:
        """Yield each object's key, relative to `directory`, and its listing metadata."""
        bucket, key = self._parse_location(directory)
        prefix = f"{key}/" if key else ""
        with _translate_errors(ErrorCode.SOURCE_UNAVAILABLE, directory, "cannot be listed"):
            for metadata in iter_objects(_get_client(), bucket, prefix, recursive=recursive):
                yield metadata["Key"].removeprefix(prefix), metadata

    def _parse_location(self, location: str) -> tuple[str, str]:
        """Return the bucket and key of `location`. Raise if the allowlist denies it."""
        path = self._allowlist.resolve_allowed_location(location).removeprefix(S3_SCHEME)
        bucket, _, key = path.partition("/")
        return bucket, key


@contextmanager
def _translate_errors(code: ErrorCode, location: str, detail: str) -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise LocationError(code, location, f"{detail}: {str(error).rstrip('.')}.") from error


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    """Map a transient failure to an error code that the fetch stage retries."""
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        if not isinstance(error, ClientError):
            code = ErrorCode.CONNECTION_FAILED
        elif is_transient(error):
            code = ErrorCode.HOST_ERROR
        else:
            code = ErrorCode.UNREADABLE_FILE
        reason = f"The object cannot be read: {str(error).rstrip('.')}."
        raise CaptiondError(code, reason) from error
