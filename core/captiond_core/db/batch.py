"""Statements over many rows.

PostgreSQL receives one array per column, because per-row statements or parameters would dominate
the run time of server and driver. The driver rejects an array that mixes int and float.
"""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from captiond_core.db.connection import Transaction, Values

MAX_ROWS_PER_STATEMENT = 5000


def insert_rows(
    tx: Transaction,
    table: sa.Table,
    rows: Sequence[Values],
    *,
    common_values: Values,
    ignore_conflicts: bool = False,
) -> None:
    """Insert `rows` in order, each extended by `common_values`. All rows have the same keys."""
    if not rows:
        return
    statement = tx.build_insert(table)
    if ignore_conflicts:
        statement = statement.on_conflict_do_nothing()
    if tx.is_sqlite:
        tx.execute(statement.values(common_values), rows)
    else:
        constants = (sa.literal(value, table.c[name].type) for name, value in common_values.items())
        new_rows = sa.select(_build_unnest(table, tuple(rows[0])), *constants)
        statement = statement.from_select([*rows[0], *common_values], new_rows)
        tx.connection.execute(statement, _to_array_parameters(rows))


def update_rows(tx: Transaction, table: sa.Table, changes: Mapping[Any, Values]) -> None:
    """Apply `changes`, which maps row ids to new values. All values have the same keys."""
    if not changes:
        return
    if tx.is_sqlite:
        statement = sa.update(table).where(table.c.id == sa.bindparam("input_id"))
        rows = [{"input_id": row_id, **values} for row_id, values in changes.items()]
        tx.execute(statement, rows)
    else:
        rows = [{"id": row_id, **values} for row_id, values in changes.items()]
        statement = _build_array_update(table, tuple(rows[0]))
        tx.connection.execute(statement, _to_array_parameters(rows))


def cap_timestamps(tx: Transaction, column: sa.Column[datetime], max_delay: timedelta) -> None:
    """Limit every value of `column` to `max_delay` after the current time."""
    max_time = tx.now + max_delay
    tx.execute(sa.update(column.table).where(column > max_time).values({column.name: max_time}))


def build_in_filter(
    tx: Transaction, column: sa.ColumnElement[Any], values: Collection[Any]
) -> sa.ColumnElement[bool]:
    if tx.is_sqlite:
        return column.in_(values)
    return column == sa.any_(sa.literal(list(values), _get_array_type(column)))


@cache
def _build_array_update(table: sa.Table, column_names: tuple[str, ...]) -> sa.Update:
    input_columns = _build_unnest(table, column_names).c
    values = {name: input_columns[name] for name in column_names if name != "id"}
    return sa.update(table).where(table.c.id == input_columns.id).values(values)


@cache
def _build_unnest(table: sa.Table, column_names: tuple[str, ...]) -> sa.TableValuedAlias:
    arrays = (
        sa.bindparam(f"input_{name}", type_=_get_array_type(table.c[name])) for name in column_names
    )
    return sa.func.unnest(*arrays).table_valued(*column_names).render_derived("input_rows")


def _get_array_type(column: sa.ColumnElement[Any]) -> postgresql.ARRAY[Any]:
    return postgresql.ARRAY(column.type, dimensions=1)


def _to_array_parameters(rows: Sequence[Values]) -> dict[str, list[Any]]:
    return {f"input_{name}": [row[name] for row in rows] for name in rows[0]}
