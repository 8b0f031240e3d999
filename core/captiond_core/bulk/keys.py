"""The stored keys of sources and files. Changing either would orphan existing rows."""

from captiond_core.ids import hash_text
from captiond_core.schemas.bulk import StoredBulkJobSpec


def build_source_key(spec: StoredBulkJobSpec, location: str) -> bytes:
    hostname = spec.sender.machine if spec.sender else ""
    return hash_text(f"{hostname}\n{spec.source_type}\n{location}")


def build_file_key(location: str) -> bytes:
    return hash_text(location)
