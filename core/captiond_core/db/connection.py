"""Connections and transactions that behave identically on SQLite and PostgreSQL."""

import sqlite3
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock
from sqlalchemy.dialects import postgresql, sqlite

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.settings import Settings

Row = sa.Row[*tuple[Any, ...]]
Values = Mapping[str, Any]
MetricDeltas = defaultdict[tuple[str, ...], float]  # keyed by metric name and labels

SQLITE_TIMEOUT_S = 30
_POOL_SIZE = 8
_MAX_CONNECTIONS = 42  # one for each of the API's threads
_MIN_SQLITE_VERSION = (3, 35)  # for RETURNING


def create_metric_deltas() -> MetricDeltas:
    return defaultdict(float)


class Transaction:
    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.is_sqlite = connection.dialect.name == "sqlite"
        # `Backends.begin_write` publishes these when the transaction commits.
        self.pending_notifications: set[str] = set()
        self.finished_job_ids: set[str] = set()
        self.metric_deltas = create_metric_deltas()

    @cached_property
    def now(self) -> datetime:
        """The database's time, so that clock skew between hosts does not affect leases."""
        if self.is_sqlite:
            return datetime.now(UTC)
        now: datetime = self.fetch_scalar(sa.select(sa.func.clock_timestamp()))
        return now.astimezone(UTC)

    def execute(
        self, statement: sa.Executable, rows: Sequence[Values] | None = None
    ) -> sa.CursorResult[*tuple[Any, ...]]:
        return self.connection.execute(statement, rows)

    def fetch_all(self, statement: sa.Executable, **parameters: Any) -> Sequence[Row]:
        """Return all rows. Binding `parameters` is faster than rebuilding `statement`."""
        return self.connection.execute(statement, parameters).all()

    def fetch_one(self, statement: sa.Executable) -> Row | None:
        return self.execute(statement).first()

    def fetch_scalar(self, statement: sa.Executable) -> Any:
        return self.execute(statement).scalar()

    def acquire_advisory_lock(self, name: str) -> None:
        """Lock `name` until the transaction ends. A no-op on SQLite, which has one writer."""
        if not self.is_sqlite:
            key = zlib.crc32(f"captiond {name}".encode())
            self.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.cast(key, sa.BigInteger))))

    def build_insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        """Return an INSERT that supports `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)


class Database:
    def __init__(self, settings: Settings) -> None:
        url = _get_database_url(settings)
        self._write_lock: AbstractContextManager[Any] = nullcontext()
        engine_options: dict[str, Any] = {
            "hide_parameters": True,
            "pool_size": _POOL_SIZE,
            "max_overflow": _MAX_CONNECTIONS - _POOL_SIZE,
        }
        if url.get_backend_name() == "sqlite":
            # No overflow: opening a connection per request causes lock contention under load.
            engine_options |= {
                "pool_size": _MAX_CONNECTIONS,
                "max_overflow": 0,
                "pool_use_lifo": True,
            }
            url = url.update_query_dict(
                {"timeout": url.query.get("timeout", str(SQLITE_TIMEOUT_S))}
            )
            connect_args = {"isolation_level": None}
            self.engine = sa.create_engine(url, connect_args=connect_args, **engine_options)
            sa.event.listen(self.engine, "do_connect", lambda *_: _check_sqlite_library())
            _configure_sqlite(self.engine)
            # SQLite's busy handler polls with backoff, so threads queue on a mutex first.
            self._write_lock = threading.Lock()
        else:
            from captiond_core.db import postgres  # psycopg is slow to import

            idle_timeout_s = max(10, settings.lease_seconds)
            self.engine = postgres.create_engine(
                url, idle_timeout_s=idle_timeout_s, **engine_options
            )

    def close_connections(self) -> None:
        """Close the pool's idle connections. Later transactions open new ones."""
        self.engine.dispose()

    def begin_read(self) -> AbstractContextManager[Transaction]:
        return self._begin_transaction("BEGIN")

    @contextmanager
    def begin_write(self) -> Iterator[Transaction]:
        # On SQLite, upgrading a read transaction fails if another write committed after it began.
        with self._write_lock, self._begin_transaction("BEGIN IMMEDIATE") as transaction:
            yield transaction

    @contextmanager
    def _begin_transaction(self, sqlite_begin_sql: str) -> Iterator[Transaction]:
        with self.engine.begin() as connection:
            transaction = Transaction(connection)
            if transaction.is_sqlite:
                connection.exec_driver_sql(sqlite_begin_sql)
            yield transaction


def enable_wal(connection: sqlite3.Connection, path: Path, *, synchronous: str) -> None:
    # The busy timeout does not apply to a change of the journal mode.
    with FileLock(f"{path}.lock"):
        connection.execute("PRAGMA journal_mode = WAL")
    connection.execute(f"PRAGMA synchronous = {synchronous}")


def _configure_sqlite(engine: sa.Engine) -> None:
    """Enable foreign keys, and durable commits so that an accepted job survives power loss."""

    @sa.event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _record: object) -> None:
        enable_wal(connection, Path(str(engine.url.database)), synchronous="FULL")
        connection.execute("PRAGMA foreign_keys = ON")


def _check_sqlite_library() -> None:
    if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
        reason = "is too old"
    elif not _has_fts5():
        reason = "was built without FTS5"
    else:
        return
    raise CaptiondError(
        ErrorCode.BAD_CONFIGURATION,
        f"This Python's SQLite {sqlite3.sqlite_version} {reason}: captiond requires SQLite "
        f"{'.'.join(map(str, _MIN_SQLITE_VERSION))} or later with FTS5. Use a Python that bundles "
        "it, such as uv's or conda-forge's, or set CAPTIOND_DATABASE_URL to PostgreSQL.",
    )


def _has_fts5() -> bool:
    with closing(sqlite3.connect(":memory:")) as connection:
        query = "SELECT 1 FROM pragma_module_list WHERE name = 'fts5'"
        return connection.execute(query).fetchone() is not None


def _get_database_url(settings: Settings) -> sa.URL:
    if settings.database_url is None:
        return sa.URL.create("sqlite", database=str(settings.get_home_path("captiond.db")))
    try:
        url = sa.make_url(settings.database_url)
        if url.get_backend_name() in {"postgres", "postgresql"} and "@" not in (url.host or ""):
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() == "sqlite" and url.database not in {None, "", ":memory:"}:
            return url
    except (sa.exc.ArgumentError, ValueError):
        pass
    raise CaptiondError(
        ErrorCode.BAD_CONFIGURATION,
        "CAPTIOND_DATABASE_URL must be postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH. "
        "In a password, write @ as %40.",
    )
