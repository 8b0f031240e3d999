"""The secrets that sign an owner's webhooks."""

import base64
import secrets
from datetime import timedelta

import sqlalchemy as sa

from captiond_core.db.connection import Row, Transaction
from captiond_core.db.tables import owners, retired_secrets
from captiond_core.schemas.webhooks import Secret

_MAX_RETIRED_SECRETS = 10  # each retired secret adds a signature to every request
_retired = retired_secrets.c


def generate_secret() -> str:
    return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"


def get_current_secret(tx: Transaction, owner_id: int) -> str:
    return str(tx.fetch_scalar(sa.select(owners.c.webhook_secret).where(owners.c.id == owner_id)))


def list_retired_secrets(tx: Transaction, owner_id: int) -> list[Row]:
    """Return the previous secrets that have not expired, newest first."""
    query = sa.select(retired_secrets).filter_by(owner_id=owner_id).order_by(_retired.id.desc())
    return list(tx.fetch_all(query.where(_retired.expires_at > tx.now).limit(_MAX_RETIRED_SECRETS)))


def list_signing_secrets(tx: Transaction, owner_id: int) -> list[str]:
    rows = list_retired_secrets(tx, owner_id)
    return [get_current_secret(tx, owner_id), *(row.secret for row in rows)]


def rotate_secret(tx: Transaction, owner_id: int, *, overlap: timedelta) -> None:
    """Generate a new secret. Every previous secret expires within `overlap` from now."""
    tx.acquire_advisory_lock(f"secret {owner_id}")
    owner_filter = _retired.owner_id == owner_id
    expires_at = tx.now + overlap
    row = {
        "owner_id": owner_id,
        "secret": get_current_secret(tx, owner_id),
        "expires_at": expires_at,
    }
    tx.execute(sa.insert(retired_secrets).values(row))
    tx.execute(
        sa.update(retired_secrets)
        .where(owner_filter, _retired.expires_at > expires_at)
        .values(expires_at=expires_at)
    )
    tx.execute(sa.delete(retired_secrets).where(owner_filter, _retired.expires_at <= tx.now))
    tx.execute(
        sa.update(owners).where(owners.c.id == owner_id).values(webhook_secret=generate_secret())
    )


def describe_secret(tx: Transaction, owner_id: int) -> Secret:
    expiry_times = [row.expires_at for row in list_retired_secrets(tx, owner_id)]
    return Secret(
        secret=get_current_secret(tx, owner_id), previous_expires_at=max(expiry_times, default=None)
    )
