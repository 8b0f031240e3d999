"""Deleting S3 objects. In a versioned bucket, a deletion by key only adds a delete marker."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import structlog
from botocore.exceptions import ClientError
from more_itertools import chunked

from captiond_core.storage.base import StorageError
from captiond_core.storage.s3_client import get_error_code, is_transient

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

log = structlog.get_logger()

_KEYS_PER_REQUEST = 1000  # the limit of DeleteObjects
_LISTING_THREADS = 8
_VERSIONS_PER_PAGE = 10  # an object is written once, so it has one version and one delete marker

Record = dict[str, Any]  # an entry of a request or response, with `Key` and optional `VersionId`


class ObjectDeleter:
    def __init__(self, client: "S3Client", bucket: str) -> None:
        self._client = client
        self._bucket = bucket
        self._has_warned = False

    def delete_objects(self, keys: Sequence[str]) -> None:
        deleted_records, errors = self._send_delete_requests([{"Key": key} for key in keys])
        self.purge_versions(
            [record["Key"] for record in deleted_records if record.get("DeleteMarker")]
        )
        if errors:
            raise StorageError(f"{len(errors)} objects were not deleted: {errors[0].get('Code')}")

    def purge_versions(self, keys: Sequence[str]) -> None:
        """Delete every version of `keys`. A key with a protected version keeps its marker."""
        if not keys:
            return
        try:
            with ThreadPoolExecutor(_LISTING_THREADS) as executor:
                listings = list(executor.map(self._list_versions, keys))
            _, errors = self._send_delete_requests(
                [version for versions, _ in listings for version in versions]
            )
            # Removing the delete marker of a retained version would restore that version.
            retained_keys = {error["Key"] for error in errors}
            _, marker_errors = self._send_delete_requests(
                [
                    marker
                    for _, markers in listings
                    for marker in markers
                    if marker["Key"] not in retained_keys
                ]
            )
            error_codes = [error.get("Code") for error in errors + marker_errors]
        except ClientError as error:
            if is_transient(error):
                raise
            error_codes = [get_error_code(error)]
        if error_codes and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Versions of deleted objects remain in the bucket. Deleting them requires "
                "s3:ListBucketVersions, s3:DeleteObjectVersion and no Object Lock retention",
                bucket=self._bucket,
                error=error_codes[0],
            )

    def _list_versions(self, key: str) -> tuple[list[Record], list[Record]]:
        """Return the versions and the delete markers whose key equals `key`."""
        records: dict[str, list[Record]] = {"Versions": [], "DeleteMarkers": []}
        pages: Any = self._client.get_paginator("list_object_versions").paginate(
            Bucket=self._bucket, Prefix=key, PaginationConfig={"PageSize": _VERSIONS_PER_PAGE}
        )
        for page in pages:
            for field, matching_records in records.items():
                matching_records += [
                    {"Key": key, "VersionId": record["VersionId"]}
                    for record in page.get(field, [])
                    if record["Key"] == key
                ]
            if any(record["Key"] != key for field in records for record in page.get(field, [])):
                break  # the remaining pages have only longer keys with the prefix `key`
        return records["Versions"], records["DeleteMarkers"]

    def _send_delete_requests(self, objects: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Return the `Deleted` and `Errors` entries. A response with errors has status 200."""
        deleted_records: list[Any] = []
        errors: list[Any] = []
        for batch in chunked(objects, _KEYS_PER_REQUEST):
            response = self._client.delete_objects(Bucket=self._bucket, Delete={"Objects": batch})
            deleted_records += response.get("Deleted", [])
            errors += response.get("Errors", [])
        return deleted_records, errors
