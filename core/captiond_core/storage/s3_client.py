"""boto3 clients. The standard `AWS_*` variables and config file override the defaults here."""

import base64
import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import boto3
import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from captiond_core.errors import CaptiondError, ErrorCode

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import ObjectTypeDef

_DIRECTORY_BUCKET_SUFFIX = "--x-s3"  # S3 Express One Zone, which rejects Content-MD5


def create_client(*, default_max_attempts: int = 3) -> "S3Client":
    # A value in `Config` would override the environment; a session variable's default does not.
    session_variables = {
        name: (name, f"AWS_{name.upper()}", default_value, type(default_value))
        for name, default_value in {
            "max_attempts": default_max_attempts,
            # Not every S3-compatible server accepts the checksums that boto3 sends by default.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        }.items()
    }
    config = Config(
        signature_version="s3v4", max_pool_connections=40, connect_timeout=3, read_timeout=30
    )
    try:
        session = boto3.Session(botocore_session=botocore.session.Session(session_variables))
        client = session.client("s3", config=config)
    except (BotoCoreError, ValueError) as error:
        raise CaptiondError(
            ErrorCode.BAD_CONFIGURATION,
            f"An AWS_ variable is invalid: {error}. AWS_ENDPOINT_URL requires http:// or https://.",
        ) from None
    client.meta.events.register("before-call.s3.PutObject", _add_put_checksum)
    client.meta.events.register("before-call.s3.DeleteObjects", _set_content_md5)
    return client


def has_object(client: "S3Client", bucket: str, key: str) -> bool:
    """Check `key` with ListObjectsV2, because HeadObject can return 403 for a missing key."""
    response = client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
    return any(record["Key"] == key for record in response.get("Contents", []))


def iter_objects(
    client: "S3Client", bucket: str, prefix: str, *, recursive: bool = True
) -> Iterator["ObjectTypeDef"]:
    """Yield the listing record of each object whose key starts with `prefix`."""
    options: dict[str, Any] = {} if recursive else {"Delimiter": "/"}
    paginator = client.get_paginator("list_objects_v2")
    for page in paginator.paginate(Bucket=bucket, Prefix=prefix, **options):
        yield from page.get("Contents", [])  # an empty page has no "Contents"


def get_error_code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def is_transient(error: ClientError) -> bool:
    status_code = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    return status_code == 429 or (status_code >= 500 and status_code != 501)  # 501: NotImplemented


def _add_put_checksum(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    """Add Content-MD5 to a PUT that has no checksum, because Object Lock requires one."""
    if "request_algorithm" not in context.get("checksum", {}):
        _set_content_md5(params, context)


def _set_content_md5(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    """Replace boto3's CRC32, which MinIO up to January 2025 does not accept on DeleteObjects."""
    if context["input_params"]["Bucket"].endswith(_DIRECTORY_BUCKET_SUFFIX):
        return
    context.get("checksum", {}).pop("request_algorithm", None)
    body = params["body"]
    md5 = hashlib.md5(usedforsecurity=False)
    if isinstance(body, bytes):
        md5.update(body)
    else:
        start_offset = body.tell()
        while chunk := body.read(2**20):
            md5.update(chunk)
        body.seek(start_offset)
    params["headers"]["Content-MD5"] = base64.b64encode(md5.digest()).decode()
