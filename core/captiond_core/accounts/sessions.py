"""Dashboard sessions. Only a token's hash is stored, and revoking its API key invalidates it."""

import secrets
from datetime import timedelta

import sqlalchemy as sa

from captiond_core.accounts.keys import Caller
from captiond_core.db.connection import Transaction
from captiond_core.db.tables import api_keys, sessions
from captiond_core.ids import hash_text

SESSION_TTL = timedelta(days=14)


def create_session(tx: Transaction, caller: Caller) -> str:
    tx.execute(sa.delete(sessions).where(sessions.c.expires_at < tx.now))
    token = secrets.token_urlsafe(32)
    row = {"digest": hash_text(token), "key_id": caller.key_id, "expires_at": tx.now + SESSION_TTL}
    tx.execute(sa.insert(sessions).values(row))
    return token


def authenticate_session(tx: Transaction, token: str) -> Caller | None:
    row = tx.fetch_one(
        sa.select(*api_keys.c["owner_id", "admin", "id"])
        .join(sessions)
        .where(
            sessions.c.digest == hash_text(token),
            sessions.c.expires_at > tx.now,
            api_keys.c.revoked_at.is_(None),
        )
    )
    return None if row is None else Caller(*row)


def delete_session(tx: Transaction, token: str) -> None:
    tx.execute(sa.delete(sessions).where(sessions.c.digest == hash_text(token)))


def derive_csrf_token(token: str) -> str:
    """Other origins cannot compute the result, because `token` is in an HttpOnly cookie."""
    return hash_text(f"csrf {token}").hex()
