"""Creating the initial admin key."""

import os

import sqlalchemy as sa
import structlog

from captiond_core.accounts.keys import add_key, generate_key, get_key_caller, has_admin_key
from captiond_core.db.connection import Transaction
from captiond_core.db.tables import api_keys
from captiond_core.settings import KEY_FILE, Settings

log = structlog.get_logger()

ADMIN_OWNER = "admin"


def ensure_admin_key(tx: Transaction, settings: Settings) -> str | None:
    """Ensure that an admin key exists. Return the key if one was generated."""
    tx.acquire_advisory_lock("first key")
    is_active = api_keys.c.revoked_at.is_(None)
    if settings.api_key is not None:
        key = settings.api_key.get_secret_value()
        if key_id := add_key(tx, key, owner=ADMIN_OWNER, admin=True, from_setting=True):
            # Delete, not revoke, the previous CAPTIOND_API_KEY, so that it can be set again.
            tx.execute(
                sa.delete(api_keys).where(
                    api_keys.c.from_setting, is_active, api_keys.c.id != key_id
                )
            )
        elif get_key_caller(tx, key) is None:
            log.warning("CAPTIOND_API_KEY has been revoked, so it cannot authenticate")
    if has_admin_key(tx):
        return None
    key = generate_key()
    add_key(tx, key, owner=ADMIN_OWNER, admin=True)
    # Write the file before the commit: a committed key without its file is unrecoverable.
    key_path = settings.get_home_path(KEY_FILE)
    key_path.unlink(missing_ok=True)
    with os.fdopen(os.open(key_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f"{key}\n")
        file.flush()
        os.fsync(file.fileno())
    return key
