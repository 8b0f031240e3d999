"""Queries over every column that holds a storage key."""

from collections.abc import Collection

import sqlalchemy as sa

from captiond_core.db.connection import Transaction
from captiond_core.db.tables import items, jobs, originals

_ITEM_KEYS = sa.select(items.c.object_key)
_ORIGINAL_KEYS = sa.select(originals.c.object_key)
_LISTING_KEYS = sa.select(jobs.c.listing_key).where(jobs.c.finished_at.is_(None))


def find_unreferenced_keys(tx: Transaction, keys: Collection[str]) -> list[str]:
    query = sa.union_all(
        _ITEM_KEYS.where(items.c.object_key.in_(keys)),
        _LISTING_KEYS,
        _ORIGINAL_KEYS.where(originals.c.object_key.in_(keys)),
    )
    return sorted(set(keys) - set(tx.execute(query).scalars()))


def has_object_references(tx: Transaction, *, include_temporary: bool) -> bool:
    """Return whether any row refers to an upload or an original.

    With `include_temporary`, staged objects and listings also count.
    """
    item_key_query = _ITEM_KEYS.where(items.c.object_key.is_not(None))
    queries = [_ORIGINAL_KEYS.where(originals.c.object_key.is_not(None))]
    if include_temporary:
        queries += [item_key_query, _LISTING_KEYS.where(jobs.c.listing_key.is_not(None))]
    else:
        queries.append(item_key_query.where(items.c.host.is_(None)))
    return any(tx.fetch_one(query.limit(1)) is not None for query in queries)
