"""Object storage for uploads and staged images: a local directory or an S3 bucket."""

from pathlib import Path

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.settings import Settings
from captiond_core.storage.base import ByteRange, Storage, StorageError
from captiond_core.storage.local import LocalStorage

__all__ = ["ByteRange", "Storage", "StorageError", "open_storage"]


def open_storage(settings: Settings, *, namespace: str, create_missing: bool) -> Storage:
    """Open the subdirectory or prefix `namespace` of the configured storage.

    Unless `create_missing` is set, a missing directory is treated as an unmounted volume.
    """
    location = settings.storage_location
    if location is None:
        raise CaptiondError(
            ErrorCode.BAD_CONFIGURATION,
            "CAPTIOND_STORAGE_URL must be a directory or s3://BUCKET/PREFIX.",
        )
    if location.startswith("s3://"):
        from captiond_core.storage.s3 import S3Storage  # boto3 is slow to import

        bucket, _, prefix = location.removeprefix("s3://").partition("/")
        return S3Storage(bucket=bucket, prefix=f"{prefix}/{namespace}")
    directory = Path(location) if settings.storage_url else settings.get_home_path("objects")
    storage = LocalStorage(directory / namespace)
    if create_missing:
        storage.create_root()
    return storage
