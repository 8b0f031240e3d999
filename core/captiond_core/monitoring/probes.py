"""Database probes for the API's health checks and for `captiond doctor`."""

import sqlalchemy as sa

from captiond_core.backends import Backends
from captiond_core.db.connection import Transaction


def check_database(backends: Backends) -> None:
    """Raise the driver's error unless the database answers a query."""
    with backends.begin_read() as tx:
        tx.execute(sa.select(1))


def get_database_version(tx: Transaction) -> str:
    """Return the product name and version, such as `PostgreSQL 17.2`."""
    version = ".".join(map(str, tx.connection.dialect.server_version_info or ()))
    return f"{'SQLite' if tx.is_sqlite else 'PostgreSQL'} {version}"
