"""Header and body timeouts, and a connection limit.

uvicorn has no such timeouts, and its `limit_concurrency` lets idle connections block all others.
"""

import asyncio
import resource
import socket
import time
from collections import Counter
from operator import attrgetter
from typing import cast

import h11
import structlog
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

log = structlog.get_logger()

HEADER_TIMEOUT_S = 10  # for the request line and all headers
BODY_TIMEOUT_S = 30  # between two reads of the request body
LISTEN_BACKLOG = 2048
_MAX_OPEN_FILES = 8192
_RESERVED_FILE_COUNT = 128  # for the database, broker, storage and newly accepted sockets
_ACCEPT_BATCH_SIZE = 16
_TICKS_PER_SECOND = 10  # of `uvicorn.Server.on_tick`
_WARNING_INTERVAL_S = 60


class TimedConnection(H11Protocol):
    """Records timestamps that `LimitedServer` checks, which is cheaper than per-request timers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.request_started_at = self._received_at = time.monotonic()
        cast(_LimitedState, self.server_state).enforce_connection_limit()

    def data_received(self, data: bytes) -> None:
        self._received_at = time.monotonic()
        if self.timeout_keep_alive_task is not None:
            self.request_started_at = self._received_at
        super().data_received(data)
        if self._is_awaiting_headers() and not self.conn.trailing_data[0]:
            # uvicorn does not restart the keep-alive timer if a body ends after its response.
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    @property
    def key_id(self) -> str | None:
        """The id of the API key that authenticated the latest request."""
        return self.scope["state"].get("key_id") if self.scope else None

    def close_if_timed_out(self, now: float) -> None:
        if self.flow.read_paused:  # the delay is server backpressure, not a slow client
            self._received_at = now
        elif self.conn.their_state is h11.SEND_BODY:
            if now - self._received_at > BODY_TIMEOUT_S:
                self.abort_transport()
        elif self._is_awaiting_headers() and now - self.request_started_at > HEADER_TIMEOUT_S:
            self.abort_transport()

    def abort_transport(self) -> None:
        self.connections.discard(self)
        self.transport.abort()  # `close` would wait for a client that does not read

    def is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _is_awaiting_headers(self) -> bool:
        return self.conn.their_state is h11.IDLE and self.timeout_keep_alive_task is None


class _LimitedState(uvicorn.server.ServerState):
    def __init__(self, max_connections: int) -> None:
        super().__init__()
        self._max_connections = max_connections
        self._next_warning_at = 0.0

    def list_connections(self) -> list[TimedConnection]:
        return cast(list[TimedConnection], list(self.connections))

    def enforce_connection_limit(self) -> None:
        if len(self.connections) <= self._max_connections:
            return
        for connection in self._select_evictions():
            connection.abort_transport()
        if time.monotonic() >= self._next_warning_at:
            self._next_warning_at = time.monotonic() + _WARNING_INTERVAL_S
            log.warning("Closing connections over the limit", limit=self._max_connections)

    def _select_evictions(self) -> list[TimedConnection]:
        """Select existing connections to close. Rejecting new ones would fail health checks."""
        connections = sorted(self.list_connections(), key=attrgetter("request_started_at"))
        batch_size = max(1, self._max_connections // 32)  # evict in batches to amortize the sort
        # Every connection starts unauthenticated, so 1/8 of the limit is reserved for that state.
        unauthenticated_connections = [
            connection for connection in connections if not connection.key_id
        ]
        if len(unauthenticated_connections) > self._max_connections // 8:
            return unauthenticated_connections[:batch_size]
        authenticated_connections = [connection for connection in connections if connection.key_id]
        idle_connections = [
            connection for connection in authenticated_connections if not connection.is_serving()
        ]
        if idle_connections:
            return idle_connections[:batch_size]
        [(key_id, _)] = Counter(
            connection.key_id for connection in authenticated_connections
        ).most_common(1)
        key_connections = [
            connection for connection in authenticated_connections if connection.key_id == key_id
        ]
        return key_connections[-batch_size:]  # evicting the newest discards the least work


class LimitedServer(uvicorn.Server):
    server_state: _LimitedState

    def __init__(self, config: uvicorn.Config) -> None:
        config.http = TimedConnection
        config.ws = "none"
        # asyncio accepts this many sockets before any of them counts toward the limit.
        config.backlog = _ACCEPT_BATCH_SIZE
        super().__init__(config)
        # Allow 2 file descriptors per connection: its socket, and a spooled or static file.
        max_connections = (_raise_open_file_limit() - _RESERVED_FILE_COUNT) // 2
        self.server_state = _LimitedState(max(max_connections, _ACCEPT_BATCH_SIZE))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:
            listener.listen(LISTEN_BACKLOG)  # asyncio has set it to `config.backlog`

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            now = time.monotonic()
            for connection in self.server_state.list_connections():
                connection.close_if_timed_out(now)
        return await super().on_tick(counter)


def _raise_open_file_limit() -> int:
    """Raise the soft limit, often 1,024, toward `_MAX_OPEN_FILES`. Return the usable limit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    file_limit = min(hard_limit, _MAX_OPEN_FILES)
    if soft_limit < file_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (file_limit, hard_limit))
    return file_limit
