"""Notifications that a job has finished, which reduce the query count of a long poll.

Delivery is best effort, so a subscriber must still poll at a low rate.
"""

import asyncio
import threading
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any

import sqlalchemy as sa
import structlog

from captiond_core.db.connection import Database, Transaction
from captiond_core.ipc import FifoChannel, FifoSubscriber
from captiond_core.settings import Settings

log = structlog.get_logger()

_POSTGRES_CHANNEL = "captiond_job_finished"


class JobNotifier:
    """The interface. This base class has no transport, so its subscribers only poll."""

    def __init__(self) -> None:
        self._job_ids_by_event: dict[asyncio.Event, str] = {}

    def publish_before_commit(self, tx: Transaction) -> None:
        """Publish the jobs that `tx` finished, if the transport is transactional."""

    def publish_after_commit(self, tx: Transaction) -> None:
        """Publish the jobs that `tx` finished, if the transport is not transactional."""

    @contextmanager
    def subscribe(self, job_id: str) -> Iterator[asyncio.Event | None]:
        """Yield an event that is set when `job_id` finishes, or None if no listener is active.

        Call this on the event loop, before the first read of the job.
        """
        if not self._start_listener(asyncio.get_running_loop()):
            yield None
            return
        event = asyncio.Event()
        self._job_ids_by_event[event] = job_id
        try:
            yield event
        finally:
            del self._job_ids_by_event[event]

    def _start_listener(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Dispatch notifications on `loop` from now on. Return whether the listener is active."""
        return False

    def _set_events(self, finished_job_ids: Collection[str]) -> None:
        for event, job_id in self._job_ids_by_event.items():
            if job_id in finished_job_ids:
                event.set()


class FifoJobNotifier(JobNotifier):
    """For the SQLite database in the home directory, whose processes are all on one machine."""

    def __init__(self, channel: FifoChannel) -> None:
        super().__init__()
        self._channel = channel

    def publish_after_commit(self, tx: Transaction) -> None:
        for job_id in tx.finished_job_ids:
            self._channel.publish(job_id)

    @cached_property
    def _subscriber(self) -> FifoSubscriber | None:
        return self._channel.subscribe()

    def _start_listener(self, loop: asyncio.AbstractEventLoop) -> bool:
        subscriber = self._subscriber
        if subscriber is None:
            return False
        loop.add_reader(subscriber.descriptor, lambda: self._set_events(set(subscriber.receive())))
        return True


class PostgresJobNotifier(JobNotifier):
    """LISTEN/NOTIFY on one dedicated connection, which the first subscription opens.

    Subscribers poll while that connection is down, and always behind a pooler such as PgBouncer,
    where LISTEN would be bound to a server session that other clients share.
    """

    def __init__(self, engine: sa.Engine) -> None:
        super().__init__()
        self._engine = engine
        self._loop: asyncio.AbstractEventLoop
        self._thread: threading.Thread | None = None
        self._is_listening = False
        self._is_pooled = False

    def publish_before_commit(self, tx: Transaction) -> None:
        # Send NOTIFY even through a pooler, because a subscriber may have a direct connection.
        if tx.finished_job_ids:
            notify_calls = (
                sa.func.pg_notify(_POSTGRES_CHANNEL, job_id) for job_id in tx.finished_job_ids
            )
            tx.execute(sa.select(*notify_calls))

    def _start_listener(self, loop: asyncio.AbstractEventLoop) -> bool:
        self._loop = loop
        if not self._is_pooled and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run_listener, daemon=True)
            self._thread.start()
        return self._is_listening

    def _run_listener(self) -> None:
        try:
            pool_connection = self._engine.raw_connection()
            self._is_pooled = pool_connection.info["is_pooled"]
            connection: Any = pool_connection.driver_connection
            pool_connection.detach()
            with closing(connection):
                if not self._is_pooled:
                    self._receive_notifications(connection)
        except Exception as error:  # the next subscription reconnects
            log.debug("The LISTEN connection failed; falling back to polling", error=str(error))

    def _receive_notifications(self, connection: Any) -> None:
        connection.autocommit = True
        connection.execute(f"LISTEN {_POSTGRES_CHANNEL}")
        self._is_listening = True
        try:
            for notification in connection.notifies():
                with suppress(RuntimeError):  # the event loop is closed
                    self._loop.call_soon_threadsafe(self._set_events, [notification.payload])
        finally:
            self._is_listening = False


def create_job_notifier(settings: Settings, database: Database) -> JobNotifier:
    if settings.database_url is None:
        return FifoJobNotifier(FifoChannel(settings.home / "bells" / "jobs"))
    if database.engine.dialect.name == "postgresql":
        return PostgresJobNotifier(database.engine)
    return JobNotifier()  # processes that share this SQLite file may differ in CAPTIOND_HOME
