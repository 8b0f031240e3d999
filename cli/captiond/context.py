"""The settings, backends and API client that a command runs with."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from captiond_core.errors import CaptiondError, ErrorCode

if TYPE_CHECKING:
    from captiond.client import Client
    from captiond_core.backends import Backends
    from captiond_core.settings import Settings


def configure_process(**flags: object) -> "Settings":
    """Load the settings and set up logging. Export `flags` for child processes to inherit."""
    from captiond_core.settings import ENV_PREFIX, load_settings
    from captiond_core.telemetry.logs import configure_logging

    flag_names = [name for name, value in flags.items() if value is not None]
    for name in flag_names:
        os.environ[ENV_PREFIX + name.upper()] = str(flags[name])
    settings = load_settings(flag_names)
    configure_logging(settings)
    return settings


@contextmanager
def open_backends(
    settings: "Settings", *, upgrade: bool = False, timeout_s: float = 0
) -> Iterator["Backends"]:
    """Check or `upgrade` the schema, waiting up to `timeout_s` for an unavailable database."""
    from captiond_core.backends import BACKEND_ERRORS, Backends, format_error
    from captiond_core.disk_space import check_disk_space
    from captiond_migrations import migrate_database
    from captiond_worker.retry import retry_on_transient_error

    try:
        backends = Backends(settings)
        retry_on_transient_error(
            backends,
            lambda: migrate_database(backends.database, upgrade=upgrade),
            timeout_s=timeout_s,
        )
        _ = backends.storage  # open eagerly, so that an invalid storage URL raises here
        try:
            yield backends
        finally:
            backends.database.close_connections()  # SQLite checkpoints its WAL on the last close
    except BACKEND_ERRORS as error:
        check_disk_space(settings.home, "CAPTIOND_HOME")  # SQLite may raise IOERR for a full disk
        raise CaptiondError(
            ErrorCode.SERVICE_UNAVAILABLE,
            f"The database or storage cannot be used: {format_error(error)}. "
            "See `captiond doctor`.",
        ) from error


def has_database(settings: "Settings") -> bool:
    return bool(settings.database_url) or (settings.home / "captiond.db").exists()


def find_server_client(settings: "Settings", *, retry_for_s: float) -> "Client | None":
    """Return None if `CAPTIOND_URL` is unset and no server is running for `settings.home`."""
    from captiond.client import ApiError, Client

    if settings.url is None:
        try:
            with Client(retry_for_s=0) as client:
                client.models()
        except ApiError as error:
            serves_other_home = error.code == ErrorCode.UNAUTHORIZED and settings.api_key is None
            if serves_other_home or error.code in {"unreachable", "unexpected_reply"}:
                return None
    return Client(retry_for_s=retry_for_s)


@contextmanager
def open_client(*, allow_embedded: bool = False, retry_for_s: float = 0) -> Iterator["Client"]:
    """If no server is running, `allow_embedded` serves an existing database in this process."""
    from captiond.client import Client

    settings = configure_process()
    with exit_on_api_error(), ExitStack() as stack:
        if not (allow_embedded and has_database(settings)):
            yield stack.enter_context(Client(retry_for_s=retry_for_s))
        elif client := find_server_client(settings, retry_for_s=retry_for_s):
            yield stack.enter_context(client)
        else:
            from captiond.embedded_api import open_embedded_client

            backends = stack.enter_context(open_backends(configure_process(log_level="error")))
            yield stack.enter_context(open_embedded_client(backends))


@contextmanager
def exit_on_api_error() -> Iterator[None]:
    from captiond.client import ApiError

    try:
        yield
    except ApiError as error:
        message = error.reason if error.field == "source" else error.detail
        hint = " Set CAPTIOND_API_KEY." if error.code == ErrorCode.UNAUTHORIZED else ""
        sys.exit(f"Error: {message}{hint}")
