"""Claiming rows by due time: bulk steps, webhook deliveries and originals.

The claimant locks due rows and moves their due time forward in the same transaction. If its
process dies, the rows become due again at that time.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from captiond_core.db.connection import Row, Transaction


def has_due_rows(
    tx: Transaction, due_column: sa.Column[datetime], *conditions: sa.ColumnElement[bool]
) -> bool:
    return bool(tx.fetch_scalar(sa.select(sa.exists().where(due_column <= tx.now, *conditions))))


def lock_due_rows(
    tx: Transaction,
    query: sa.Select[*tuple[Any, ...]],
    due_column: sa.Column[datetime],
    *,
    limit: int | None = None,
) -> Sequence[Row]:
    """Lock and return the due rows of `query`, skipping rows that another transaction has locked.

    Rows are sorted by the order of `query`, then by `due_column`.
    """
    query = query.where(due_column <= tx.now).order_by(due_column).limit(limit)
    return tx.fetch_all(query.with_for_update(of=due_column.table, skip_locked=True))
