"""PostgreSQL connections, direct or through a pooler such as PgBouncer."""

import os
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.types.array import ListBinaryDumper

from captiond_core.errors import CaptiondError, ErrorCode

# Without these, a connection to an unreachable host blocks for 15 minutes.
_DEFAULT_TIMEOUTS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 5,
    "keepalives_interval": 5,
    "keepalives_count": 2,
}
_IDLE_TIMEOUT_PARAMETER = "idle_in_transaction_session_timeout"


def create_engine(url: sa.URL, *, idle_timeout_s: float, **engine_options: Any) -> sa.Engine:
    """Create an engine that aborts transactions idle for `idle_timeout_s`, releasing locks."""
    connect_args: dict[str, Any] = {
        name: value for name, value in _DEFAULT_TIMEOUTS.items() if name not in url.query
    }
    if "PGCONNECT_TIMEOUT" in os.environ:
        connect_args.pop("connect_timeout", None)
    connect_args["client_encoding"] = "UTF8"
    engine = sa.create_engine(url, connect_args=connect_args, pool_pre_ping=True, **engine_options)
    timeout_assignment = f"{_IDLE_TIMEOUT_PARAMETER} = {idle_timeout_s * 1000:.0f}"

    # Inserted before SQLAlchemy's listener, so that no query runs on a rejected database.
    @sa.event.listens_for(engine, "connect", insert=True)
    def configure_connection(connection: psycopg.Connection[Any], record: Any) -> None:
        _check_encoding(connection)
        # The text dumper would hex-encode each thumbnail in an array and scan it for quoting.
        connection.adapters.register_dumper(list, ListBinaryDumper)
        record.info["is_pooled"] = _is_pooled(connection)
        if record.info["is_pooled"]:
            # Each transaction may get a different server session, so use no session state.
            connection.prepare_threshold = None
        elif _IDLE_TIMEOUT_PARAMETER not in connection.info.options:
            connection.execute(f"SET {timeout_assignment}")
        connection.commit()

    @sa.event.listens_for(engine, "begin")
    def configure_transaction(connection: sa.Connection) -> None:
        if connection.info["is_pooled"]:
            connection.exec_driver_sql(f"SET LOCAL {timeout_assignment}")

    return engine


def _check_encoding(connection: psycopg.Connection[Any]) -> None:
    encoding = connection.info.parameter_status("server_encoding")
    if encoding != "UTF8":
        database_name = connection.info.dbname
        connection.close()
        raise CaptiondError(
            ErrorCode.BAD_CONFIGURATION,
            f"The PostgreSQL database {database_name} has the encoding {encoding}, and captiond "
            "requires UTF8. "
            "Create one with `createdb --encoding=UTF8 --locale=C --template=template0`, "
            "copy any data with pg_dump, and name it in CAPTIOND_DATABASE_URL.",
        )


def _is_pooled(connection: psycopg.Connection[Any]) -> bool:
    """Detect a pooler: the PID that it reports at startup differs from `pg_backend_pid()`."""
    row = connection.execute("SELECT pg_backend_pid()").fetchone()
    return row != (connection.info.backend_pid,)
