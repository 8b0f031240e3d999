"""Runs the API in this process, for commands that run without a server."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from captiond.client import Client
from captiond_api import app
from captiond_core.accounts.bootstrap import ensure_admin_key
from captiond_core.accounts.keys import get_key_caller, has_admin_key
from captiond_core.backends import Backends
from captiond_core.settings import KEY_FILE


@contextmanager
def open_embedded_client(backends: Backends) -> Iterator[Client]:
    """Serve the API on a daemon thread until the process exits, and yield a client for it."""
    settings = backends.settings.model_copy(update={"host": "127.0.0.1", "port": 0})
    listener = app.create_listener(settings)
    threading.Thread(target=app.serve_forever, args=(backends, listener), daemon=True).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with Client(url, _find_valid_key(backends)) as client:
        yield client


def _find_valid_key(backends: Backends) -> str | None:
    settings = backends.settings
    keys = [settings.api_key.get_secret_value()] if settings.api_key else []
    with backends.begin_write() as tx:
        if not has_admin_key(tx):  # a client's CAPTIOND_API_KEY must not revoke the admin key
            ensure_admin_key(tx, settings)
        with suppress(OSError):
            keys.append((settings.home / KEY_FILE).read_text().strip())
        return next((key for key in keys if get_key_caller(tx, key)), None)
