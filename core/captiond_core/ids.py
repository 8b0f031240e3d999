"""Unguessable ids that sort by creation time."""

import hashlib
import re
import secrets
import time


def generate_id(prefix: str) -> str:
    return f"{prefix}_{time.time_ns() // 1000:014x}{secrets.token_hex(7)}"


def get_id_age_s(resource_id: str) -> float:
    """Return the age of `resource_id` by the local clock, or 0 if it is malformed."""
    match = re.fullmatch(r"[a-z]+_([0-9a-f]{14})[0-9a-f]{14}", resource_id)
    return max(0, time.time() - int(match[1], 16) / 1e6) if match else 0


def build_id_pattern(prefix: str) -> str:
    return f"^{prefix}_[0-9a-f]{{28}}$"


def is_id(text: str, prefix: str) -> bool:
    return re.fullmatch(build_id_pattern(prefix), text) is not None


def hash_text(text: str) -> bytes:
    """Return a 16-byte digest of `text`, which may itself be too long to index."""
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
