"""The long-running processes. Each function imports only the packages that its process needs."""

import os
import shlex
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from captiond.console import print_stderr
from captiond.context import open_backends
from captiond_core.accounts.bootstrap import ensure_admin_key
from captiond_core.backends import Backends
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.settings import KEY_FILE, URL_FILE, Settings

WORKER_ROLES = ("model", "io")
_DATABASE_TIMEOUT_S = 60  # for a worker that starts while the database is restarting


def run_service(settings: Settings) -> None:
    from captiond_api import app
    from captiond_worker import beat
    from captiond_worker.supervisor.supervisor import WORKERS_LOCK_FILE, Supervisor, get_stable_name

    with (
        _exit_cleanly_on_signal(),
        _lock_home_directory(settings, WORKERS_LOCK_FILE),
        app.create_listener(settings) as listener,
        open_backends(settings, upgrade=True) as backends,
    ):
        name = get_stable_name(settings)
        supervisor = Supervisor(backends, name=name, roles=WORKER_ROLES, extra_models="registered")
        _initialize_and_print_banner(backends, listener)
        with beat.run_beat(backends, name), supervisor:
            app.serve_forever(backends, listener)


def run_api(settings: Settings) -> None:
    from captiond_api import app

    with (
        _exit_cleanly_on_signal(),
        app.create_listener(settings) as listener,
        open_backends(settings) as backends,
    ):
        _initialize_and_print_banner(backends, listener)
        app.serve_forever(backends, listener)


def run_supervisor(
    settings: Settings, name: str | None, *, roles: Sequence[str], load_extra_models: bool
) -> None:
    from captiond_worker.supervisor.supervisor import Supervisor

    with (
        open_backends(settings, timeout_s=_DATABASE_TIMEOUT_S) as backends,
        _exit_cleanly_on_signal(),
        Supervisor(
            backends,
            name=name or _get_ephemeral_name(),
            roles=roles,
            extra_models="registered" if load_extra_models else None,
        ),
    ):
        _sleep_forever()


def run_supervised_worker(settings: Settings, worker_name: str | None, *, role: str) -> int:
    """Run a Celery worker in this process. Return its exit status."""
    worker_name = worker_name or _get_ephemeral_name()
    with open_backends(settings, timeout_s=_DATABASE_TIMEOUT_S) as backends:
        if role != "io":
            from captiond_worker.model_worker import run_model_worker

            run_model_worker(backends, worker_name)  # never returns
        from captiond_worker.io_worker import run_io_worker

        return run_io_worker(backends, worker_name)


def run_beat(settings: Settings, name: str | None) -> None:
    from captiond_worker import beat

    with (
        _exit_cleanly_on_signal(),
        open_backends(settings, timeout_s=_DATABASE_TIMEOUT_S) as backends,
        beat.run_beat(backends, name or _get_ephemeral_name()),
    ):
        _sleep_forever()


@contextmanager
def _exit_cleanly_on_signal() -> Iterator[None]:
    """Exit the context without an exception on SIGINT or SIGTERM."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield


@contextmanager
def _lock_home_directory(settings: Settings, file_name: str) -> Iterator[None]:
    try:
        acquired_lock = FileLock(settings.get_home_path(file_name)).acquire(blocking=False)
    except Timeout:
        raise CaptiondError(
            ErrorCode.BAD_CONFIGURATION,
            f"Another `captiond serve`, or a `captiond bulk`, is using {settings.home}. "
            "Stop it, or set CAPTIOND_HOME.",
        ) from None
    with acquired_lock:
        yield


def _sleep_forever() -> None:
    while True:  # `signal.pause` would miss a signal that is delivered to another thread
        time.sleep(1)


def _get_ephemeral_name() -> str:
    return f"{socket.gethostname()}-{os.getpid()}"


def _initialize_and_print_banner(backends: Backends, listener: socket.socket) -> None:
    """Create the admin key if needed, write the URL file, and print an example request."""
    settings = backends.settings
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    if ":" in host:
        host = f"[{host}]"
    url = f"http://{host}:{listener.getsockname()[1]}"
    with backends.begin_write() as tx:
        new_key = ensure_admin_key(tx, settings)
    with suppress(OSError):  # the file is optional, and a container's home may be read-only
        settings.get_home_path(URL_FILE).write_text(url)

    key_file = settings.home / KEY_FILE
    key_expression = "$CAPTIOND_API_KEY"
    if new_key and "JOURNAL_STREAM" not in os.environ:  # other users can read the systemd journal
        key_expression = new_key
    elif new_key or (settings.api_key is None and key_file.exists()):
        key_expression = f"$(cat {shlex.quote(str(key_file))})"
    print_stderr(f"captiond and its dashboard are at {url}, and its API reference at {url}/docs")
    if new_key:
        print_stderr(f"The admin key is stored in {key_file}")
    print_stderr(
        f"Try it:\n\n  export KEY={key_expression}\n"
        f'  curl -H "Authorization: Bearer $KEY" -F image=@photo.jpg {url}/v1/captions\n'
    )
