"""One supervised worker process: how it is started, and why it exited."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

from captiond_worker.supervisor import parent_watchdog

_RESTART_INTERVAL_S = 3
_FAILING_RESTART_INTERVAL_S = 30
_MAX_STARTUP_FAILURES = 3  # a single failure may be a manual `kill` or a resource shortage


@dataclass(frozen=True)
class ExitReason:
    summary: str
    exit_code: int | None = None  # None if the process could not be created
    traceback: str = ""


class ChildProcess:
    def __init__(self, name: str, arguments: list[str], *, model: str | None) -> None:
        self.name = name
        self.arguments = arguments
        self.model = model  # None for an I/O worker
        self.is_running = False  # True from `start` until `collect_exit_reason` or `kill`
        self.startup_failure_count = 0  # consecutive exits before the worker was ready
        self.startup_error: str | None = None  # set while `is_failing`
        self._process: subprocess.Popen[bytes] | None = None
        self._spawn_error: OSError | None = None
        self._channel: socket.socket | None = None
        self._started_at = 0.0

    @property
    def is_failing(self) -> bool:
        return self.startup_failure_count >= _MAX_STARTUP_FAILURES

    @property
    def is_restart_due(self) -> bool:
        interval_s = _FAILING_RESTART_INTERVAL_S if self.is_failing else _RESTART_INTERVAL_S
        return not self.is_running and time.monotonic() - self._started_at > interval_s

    def start(self) -> None:
        """Spawn the process. An `OSError`, such as EAGAIN, is reported as an `ExitReason`."""
        self._started_at = time.monotonic()
        self._spawn_error = None
        self.is_running = True
        try:
            self._channel, child_socket = socket.socketpair()
            with child_socket:
                self._process = subprocess.Popen(
                    # -P keeps a `captiond` in the working directory from shadowing the package.
                    [sys.executable, "-P", "-m", "captiond", *self.arguments, "--supervised"],
                    stdin=child_socket.fileno(),  # see parent_watchdog.py
                    stdout=subprocess.DEVNULL,  # discards Celery's banner; logs use stderr
                    start_new_session=True,  # Ctrl-C reaches only the supervisor
                )
        except OSError as error:
            self._spawn_error = error

    def collect_exit_reason(self) -> ExitReason | None:
        """Return the `ExitReason` once per exit, and release the process's resources."""
        if not self.is_running:
            return None
        if self._process is None or self._channel is None:
            reason = ExitReason(f"The process could not be created: {self._spawn_error}")
        elif (exit_code := self._process.poll()) is None:
            return None
        else:
            summary, traceback = parent_watchdog.receive_crash_report(self._channel)
            reason = ExitReason(summary or _describe_exit_code(exit_code), exit_code, traceback)
        self.kill()
        return reason

    def reset_startup_failures(self) -> None:
        self.startup_failure_count = 0
        self.startup_error = None

    def terminate(self) -> None:
        if self._process is not None:
            self._process.terminate()

    def wait(self, timeout_s: float) -> None:
        if self._process is not None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout_s)

    def kill(self) -> None:
        """Send SIGKILL to the process group, which includes the process's children."""
        if self._process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        if self._channel is not None:
            self._channel.close()
        self._process = None
        self._channel = None
        self.is_running = False


def _describe_exit_code(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return "The process was killed by SIGKILL, which usually means it ran out of memory"
    if exit_code < 0:
        return f"The process was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"The process exited with status {exit_code}"
