"""Redis connections for kombu and the rate limiter: verified TLS, standalone or in cluster mode.

kombu has no cluster client. Every key therefore has the same hash tag, which puts all keys in one
slot, and each connection goes to the node that serves that slot.
"""

# redis-py's connection classes are only partly annotated.
# mypy: allow-untyped-calls

import re
from pathlib import Path
from typing import Any

import redis
from kombu.transport import redis as kombu_redis
from redis import exceptions
from redis.connection import parse_url

from captiond_core.errors import CaptiondError, ErrorCode

KEY_PREFIX = "{captiond}"

_URL_PATTERN = re.compile(r"rediss?://([^/?#]*@)?(\[[^]]+]|[^/?#@:]+)(:\d{1,5})?(/\d*)?(\?[^@]*)?")
_ADDRESS_OPTIONS = {"host", "port", "db", "username", "password", "connection_class"}
_SOCKET_OPTIONS = {
    "socket_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "health_check_interval",
}
_TLS_PATH_OPTIONS = {"ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile"}
_TLS_OPTIONS = _TLS_PATH_OPTIONS | {
    "ssl_ca_data",
    "ssl_cert_reqs",
    "ssl_check_hostname",
    "ssl_ciphers",
    "ssl_min_version",
    "ssl_password",
}
# The slot is migrating or has moved, or this node is no longer its primary.
_ROUTING_ERRORS = (
    exceptions.AskError,
    exceptions.ClusterDownError,
    exceptions.ReadOnlyError,
    exceptions.TryAgainError,
)


class SlotConnection(redis.Connection):
    """Follows the cluster's redirect for `KEY_PREFIX`. A standalone server sends none."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._configured_address = (self.host, self.port)

    def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
        if self._sock:
            return
        self.host, self.port = self._configured_address
        super().connect_check_health(*args, **kwargs)
        self.send_command("LLEN", KEY_PREFIX, check_health=False)
        try:
            super().read_response()
        except exceptions.MovedError as redirect:
            self.disconnect()
            self.host = redirect.host or self.host  # a node with no known endpoint omits its host
            self.port = redirect.port
            super().connect_check_health(*args, **kwargs)
        except exceptions.ResponseError as error:
            self.disconnect()
            raise exceptions.ConnectionError(str(error)) from error

    def read_response(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().read_response(*args, **kwargs)
        except _ROUTING_ERRORS as error:
            self.disconnect()  # the next command reconnects, and finds the slot's new node
            raise exceptions.ConnectionError(f"{type(error).__name__}: {error}") from error


class TlsSlotConnection(SlotConnection, redis.SSLConnection):
    pass


class Channel(kombu_redis.Channel):  # type: ignore[misc]
    connection_class = SlotConnection
    connection_class_ssl = TlsSlotConnection


class Transport(kombu_redis.Transport):  # type: ignore[misc]
    Channel = Channel


def build_celery_config(url: str) -> dict[str, Any]:
    options = _parse_options(url)
    return {
        "broker_transport": f"{__name__}:Transport",
        "broker_use_ssl": {name: options[name] for name in options.keys() & _TLS_OPTIONS},
        "broker_channel_error_retry": True,  # a failover interrupts BRPOP with an error reply
        "broker_transport_options": {
            "global_keyprefix": KEY_PREFIX,
            # Messages never need redelivery. With emulation, a lost acknowledgement counts against
            # the prefetch limit permanently, which eventually blocks the consumer.
            "ack_emulation": False,
            "priority_steps": [0],  # one Redis list per queue (kombu's default is four)
            # Without timeouts, publishing to an unreachable server can block indefinitely.
            "socket_timeout": 5,
            "socket_connect_timeout": 2,
            "max_retries": 0,
            **{name: options[name] for name in options.keys() & _SOCKET_OPTIONS},
        },
    }


def create_connection_pool(url: str, *, timeout_s: float) -> redis.ConnectionPool:
    """Create a pool for non-kombu clients. Their keys must start with `KEY_PREFIX`."""
    timeouts: dict[str, Any] = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
    return redis.ConnectionPool(**timeouts | _parse_options(url))


def _parse_options(url: str) -> dict[str, Any]:
    """Return the keyword arguments of a redis-py connection pool."""
    if not _URL_PATTERN.fullmatch(url):
        raise _build_url_error(
            "must be redis://:PASSWORD@HOST:PORT/NUMBER, or rediss://…. "
            "In a password, write / as %2F, ? as %3F and # as %23."
        )
    try:
        options: dict[str, Any] = parse_url(url)
    except ValueError as error:
        raise _build_url_error(f"is invalid: {error}") from None
    uses_tls = url.startswith("rediss:")
    supported_options = _SOCKET_OPTIONS | _TLS_OPTIONS if uses_tls else _SOCKET_OPTIONS
    if options.keys() - _ADDRESS_OPTIONS - supported_options:
        raise _build_url_error(
            f"has an unsupported parameter. {url.partition(':')[0]}:// supports "
            f"{', '.join(sorted(supported_options))}."
        )
    if not uses_tls:
        return options | {"connection_class": SlotConnection}
    for name in options.keys() & _TLS_PATH_OPTIONS:
        if not Path(options[name]).exists():
            raise _build_url_error(f"has {name}={options[name]}, which does not exist.")
    # Also accept Celery's `ssl_cert_reqs` format, such as CERT_REQUIRED.
    verify_mode = options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if verify_mode not in {"required", "optional", "none"}:
        raise _build_url_error(f"has ssl_cert_reqs={verify_mode}; expected required or none.")
    return (
        {"ssl_check_hostname": True}
        | options
        | {"ssl_cert_reqs": verify_mode, "connection_class": TlsSlotConnection}
    )


def _build_url_error(message: str) -> CaptiondError:
    return CaptiondError(ErrorCode.BAD_CONFIGURATION, f"CAPTIOND_BROKER_URL {message}")
