"""Creating, verifying and revoking API keys. Only a key's hash is stored."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from captiond_core.accounts.webhook_secrets import generate_secret
from captiond_core.db.connection import Row, Transaction
from captiond_core.db.tables import api_keys, owners
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.schemas.accounts import Key, KeyRequest, NewKey

_OWNER_NAME_PATTERN = re.compile(r"\w[\w .@+-]{0,99}")


@dataclass(frozen=True)
class Caller:
    owner_id: int
    admin: bool
    key_id: str = ""

    def build_owner_filter(self, owner_column: sa.ColumnElement[int]) -> sa.ColumnElement[bool]:
        return sa.true() if self.admin else owner_column == self.owner_id

    def can_access(self, owner_id: int) -> bool:
        return self.admin or owner_id == self.owner_id


def generate_key() -> str:
    return f"cpd_{secrets.token_hex(24)}"


def add_key(
    tx: Transaction, key: str, *, owner: str, admin: bool, from_setting: bool = False
) -> str | None:
    """Store the hash of `key`. Return its id, or None if the key already exists."""
    if not _OWNER_NAME_PATTERN.fullmatch(owner):
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST,
            "An owner's name is up to 100 letters, digits, spaces and the characters . @ + - _.",
        )
    owner_statement = tx.build_insert(owners).values(name=owner, webhook_secret=generate_secret())
    tx.execute(owner_statement.on_conflict_do_nothing())
    key_statement = tx.build_insert(api_keys).values(
        id=f"key_{secrets.token_hex(6)}",
        owner_id=sa.select(owners.c.id).where(owners.c.name == owner).scalar_subquery(),
        sha256=_hash_key(key),
        admin=admin,
        from_setting=from_setting,
        created_at=tx.now,
    )
    key_id: str | None = tx.fetch_scalar(
        key_statement.on_conflict_do_nothing().returning(api_keys.c.id)
    )
    return key_id


_ACTIVE_KEYS = sa.select(*api_keys.c["sha256", "owner_id", "admin", "id"]).where(
    api_keys.c.sha256.in_(sa.bindparam("digests")), api_keys.c.revoked_at.is_(None)
)


def get_key_caller(tx: Transaction, key: str) -> Caller | None:
    return get_callers_by_key(tx, [key]).get(key)


def get_callers_by_key(tx: Transaction, keys: Iterable[str]) -> dict[str, Caller]:
    """Return the caller of each key, omitting unknown and revoked keys."""
    keys_by_digest = {_hash_key(key): key for key in keys}
    rows = tx.fetch_all(_ACTIVE_KEYS, digests=list(keys_by_digest))
    return {keys_by_digest[digest]: Caller(*caller_fields) for digest, *caller_fields in rows}


def list_keys(tx: Transaction) -> Sequence[Row]:
    query = sa.select(api_keys, owners.c.name.label("owner")).join(owners)
    return tx.fetch_all(query.order_by(api_keys.c.created_at))


def list_visible_keys(tx: Transaction, caller: Caller) -> list[Key]:
    return [Key(**row._asdict()) for row in list_keys(tx) if caller.can_access(row.owner_id)]


def revoke_key(tx: Transaction, id_or_key: str) -> None:
    result = tx.execute(
        sa.update(api_keys)
        .where((api_keys.c.id == id_or_key) | (api_keys.c.sha256 == _hash_key(id_or_key)))
        .values(revoked_at=sa.func.coalesce(api_keys.c.revoked_at, tx.now))
    )
    if not result.rowcount:
        raise CaptiondError(
            ErrorCode.NOT_FOUND, "There is no such key. `captiond keys list` shows ids."
        )


def has_admin_key(tx: Transaction) -> bool:
    is_active = api_keys.c.revoked_at.is_(None)
    return (
        tx.fetch_one(sa.select(api_keys.c.id).where(is_active, api_keys.c.admin).limit(1))
        is not None
    )


def _hash_key(key: str) -> str:
    # SHA-256 suffices: `key` has high entropy, so a slow password hash would only add latency.
    return hashlib.sha256(key.encode()).hexdigest()


def create_key(tx: Transaction, caller: Caller, request: KeyRequest) -> NewKey:
    if not caller.admin:
        raise CaptiondError(ErrorCode.FORBIDDEN, "Only an admin key may create keys.")
    key = generate_key()
    key_id = add_key(tx, key, owner=request.owner, admin=request.admin)
    return NewKey(id=str(key_id), key=key)


def revoke_visible_key(tx: Transaction, caller: Caller, key_id: str) -> None:
    """Revoke `key_id` if `caller` is an admin, or owns it and it is not an admin key."""
    key = next((key for key in list_visible_keys(tx, caller) if key.id == key_id), None)
    if key is None:
        raise CaptiondError(ErrorCode.NOT_FOUND, "There is no such key.")
    if key.admin and not caller.admin:
        raise CaptiondError(ErrorCode.FORBIDDEN, "Only an admin key may revoke an admin key.")
    revoke_key(tx, key.id)
