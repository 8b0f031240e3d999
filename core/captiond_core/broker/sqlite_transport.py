"""A kombu transport on one SQLite table. kombu's SQLAlchemy transport is slow and polls."""

import sqlite3
import time
from pathlib import Path
from queue import Empty
from typing import Any
from urllib.parse import unquote

from kombu.transport import virtual
from kombu.utils import json

from captiond_core.db.connection import SQLITE_TIMEOUT_S, enable_wal
from captiond_core.ipc import FifoChannel, FifoSubscriber

_RECEIVE_TIMEOUT_S = 0.25  # Celery checks for a shutdown request only between waits
_POLL_INTERVAL_S = 0.02  # used if the file system does not support FIFOs


class Channel(virtual.Channel):  # type: ignore[misc]
    do_restore = False  # messages never need redelivery

    def __init__(self, connection: "Transport", **options: Any) -> None:
        super().__init__(connection, **options)
        self._sqlite_connection = sqlite3.connect(
            connection.path, timeout=SQLITE_TIMEOUT_S, isolation_level=None, check_same_thread=False
        )
        enable_wal(self._sqlite_connection, connection.path, synchronous="NORMAL")
        self._execute_sql("CREATE TABLE IF NOT EXISTS messages (queue TEXT, body TEXT)")

    def close(self) -> None:
        super().close()
        self._sqlite_connection.close()

    def _put(self, queue: str, message: Any, **_: Any) -> None:
        self._execute_sql("INSERT INTO messages VALUES (?, ?)", queue, json.dumps(message))
        self.connection.fifo_channel.publish(queue)

    def _get_many(self, queues: list[str], timeout: float | None = None) -> None:
        # Select before deleting: most polls find no message, and a SELECT needs no write lock.
        select_sql = (
            f"SELECT queue, body FROM messages WHERE queue IN ({', '.join('?' * len(queues))})"
        )
        for queue, body in self._execute_sql(f"{select_sql} ORDER BY rowid LIMIT 1", *queues):
            # Each body has a unique id. RETURNING would require SQLite 3.35 even with PostgreSQL.
            if self._sqlite_connection.execute(
                "DELETE FROM messages WHERE body = ?", [body]
            ).rowcount:
                self.connection._deliver(json.loads(body), queue)
            return  # not `Empty`, even if another worker deleted the row: more may be queued
        raise Empty

    def _size(self, queue: str) -> int:
        return int(self._execute_sql("SELECT count(*) FROM messages WHERE queue = ?", queue)[0][0])

    def _execute_sql(self, statement: str, *parameters: str) -> list[Any]:
        return self._sqlite_connection.execute(statement, parameters).fetchall()


class Transport(virtual.Transport):  # type: ignore[misc]
    Channel = Channel
    can_parse_url = True
    driver_type = driver_name = "sqlite"
    connection_errors = (sqlite3.OperationalError,)

    def __init__(self, client: Any, **options: Any) -> None:
        super().__init__(client, **options)
        self.path = Path(unquote(client.hostname.removeprefix("sqlite://")))
        self.fifo_channel = FifoChannel(self.path.with_name("bells") / "queue")
        self.subscriber: FifoSubscriber | None = None

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        # Subscribe before querying, so that no notification is missed.
        subscriber = self.subscriber = self.subscriber or self.fifo_channel.subscribe()
        try:
            self.cycle.get(self._deliver, timeout=timeout)
        except Empty:
            if subscriber:
                subscriber.receive(timeout_s=_RECEIVE_TIMEOUT_S)
            else:
                time.sleep(_POLL_INTERVAL_S)
            raise TimeoutError from None

    def close_connection(self, connection: Any) -> None:
        super().close_connection(connection)
        subscriber = self.subscriber
        self.subscriber = None
        if subscriber:
            subscriber.close()
