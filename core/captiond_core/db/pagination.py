"""Keyset pagination with one transaction per page, so that a slow consumer holds none open."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import sqlalchemy as sa

from captiond_core.db.connection import Row, Transaction

TransactionFactory = Callable[[], AbstractContextManager[Transaction]]


def iter_pages(
    begin_transaction: TransactionFactory,
    query: sa.Select[*tuple[Any, ...]],
    *,
    order_by: Sequence[sa.ColumnElement[Any]],
    page_size: int,
) -> Iterator[Sequence[Row]]:
    """Yield the rows of `query` in non-empty pages, ascending by `order_by`.

    `order_by` must be a unique key, made of the same column or label objects that `query` selects.
    """
    first_page_query = query.order_by(*order_by).limit(page_size)
    page_query = first_page_query
    while True:
        with begin_transaction() as tx:
            rows = tx.execute(page_query).all()
        if rows:
            yield rows
        if len(rows) < page_size:
            return
        last_key = tuple(rows[-1]._mapping[column] for column in order_by)
        page_query = first_page_query.where(sa.tuple_(*order_by) > last_key)
