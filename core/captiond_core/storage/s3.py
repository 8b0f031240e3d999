"""Objects in an S3-compatible bucket. The endpoint and credentials are boto3's `AWS_*` settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import IO, Any

from botocore.exceptions import BotoCoreError, ClientError

from captiond_core.storage.base import ByteRange, StorageError
from captiond_core.storage.s3_client import (
    create_client,
    get_error_code,
    has_object,
    is_transient,
    iter_objects,
)
from captiond_core.storage.s3_deletion import ObjectDeleter


class S3Storage:
    def __init__(self, *, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._client = create_client()
        self._deleter = ObjectDeleter(self._client, bucket)

    def put(self, key: str, content: IO[bytes], *, durable: bool) -> None:
        with _translate_errors():
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=content)

    def get(self, key: str, byte_range: ByteRange | None = None) -> bytes | None:
        options: dict[str, Any] = {}
        if byte_range:
            options["Range"] = f"bytes={byte_range[0]}-{byte_range[1] - 1}"
        with _translate_errors():
            try:
                response = self._client.get_object(
                    Bucket=self._bucket, Key=self._prefix + key, **options
                )
            except ClientError as error:
                match get_error_code(error):
                    case "NoSuchKey":
                        return None
                    # Without bucket-wide s3:ListBucket, S3 returns AccessDenied for a missing key.
                    case "AccessDenied" if not self._has_object(key):
                        return None
                    case "InvalidRange":  # the object ends before `byte_range` starts
                        return b""
                raise
            return response["Body"].read()

    def list_objects(self, directory: str) -> Iterator[tuple[str, datetime]]:
        with _translate_errors():
            for record in iter_objects(self._client, self._bucket, f"{self._prefix}{directory}/"):
                yield record["Key"].removeprefix(self._prefix), record["LastModified"]

    def delete(self, keys: Sequence[str]) -> None:
        with _translate_errors():
            self._deleter.delete_objects([self._prefix + key for key in keys])

    def list_deleted_keys(self, directory: str) -> Iterator[str]:
        pages = self._client.get_paginator("list_object_versions").paginate(
            Bucket=self._bucket, Prefix=f"{self._prefix}{directory}/"
        )
        with _translate_errors():
            try:
                for page in pages:
                    for marker in page.get("DeleteMarkers", []):
                        if marker["IsLatest"]:
                            yield marker["Key"].removeprefix(self._prefix)
            except ClientError as error:
                if is_transient(error):  # otherwise version listing is denied or unsupported
                    raise

    def purge_versions(self, keys: Sequence[str]) -> None:
        with _translate_errors():
            self._deleter.purge_versions([self._prefix + key for key in keys])

    def check_availability(self) -> None:
        with _translate_errors():
            if not self._has_bucket():
                raise StorageError(f"The bucket {self._bucket} does not exist")

    def create_bucket(self) -> None:
        options: dict[str, Any] = {}
        if (region := self._client.meta.region_name) not in {"us-east-1", "aws-global"}:
            options["CreateBucketConfiguration"] = {"LocationConstraint": region}
        with _translate_errors():
            if not self._has_bucket():
                self._client.create_bucket(Bucket=self._bucket, **options)

    def _has_bucket(self) -> bool:
        """List within the prefix, because a policy limited to the prefix denies HeadBucket."""
        try:
            self._has_object("ready")
        except ClientError as error:
            match get_error_code(error):
                case "NoSuchBucket":
                    return False
                case "AccessDenied":
                    raise StorageError(
                        f"The bucket {self._bucket} denies these credentials s3:ListBucket "
                        f"on the prefix {self._prefix}*"
                    ) from error
            raise
        return True

    def _has_object(self, key: str) -> bool:
        return has_object(self._client, self._bucket, self._prefix + key)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise StorageError(str(error)) from error
