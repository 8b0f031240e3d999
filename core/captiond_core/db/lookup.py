"""Lookup of a resource by a user-supplied id."""

import sqlalchemy as sa

from captiond_core.db.connection import Row, Transaction
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.ids import is_id


def get_row_or_raise(
    tx: Transaction, query: sa.Executable, resource_id: str, *, id_prefix: str, resource_name: str
) -> Row:
    """Return the first row of `query`, or raise `not_found`.

    A malformed `resource_id` is not sent to the database, because PostgreSQL rejects NUL.
    """
    row = tx.execute(query).first() if is_id(resource_id, id_prefix) else None
    if row is None:
        raise CaptiondError(ErrorCode.NOT_FOUND, f"There is no such {resource_name}.")
    return row
