"""A supervised process's socket to its supervisor, which is its stdin.

The process exits when the socket closes, even after `kill -9` of the supervisor, and writes the
exception that ends it to the socket.
"""

import os
import signal
import socket
import threading
import traceback
from contextlib import suppress

_MAX_REPORT_BYTES = 4096  # fits the socket's buffer, which is read only after the process exits
_MAX_SUMMARY_CHARS = 500

_is_supervised = False


def start_watchdog() -> None:
    """Kill this process group when the supervisor exits, which causes EOF on stdin."""
    global _is_supervised
    _is_supervised = True

    def kill_process_group_on_eof() -> None:
        with suppress(ConnectionResetError):
            os.read(0, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=kill_process_group_on_eof, daemon=True).start()


def send_crash_report(summary: str, error: Exception | None = None) -> bool:
    """Send `summary` and the traceback of `error`. Return False if there is no supervisor."""
    if not _is_supervised:
        return False
    header = f"{' '.join(summary.split())[:_MAX_SUMMARY_CHARS]}\n".encode(errors="replace")
    traceback_text = "".join(traceback.format_exception(error)) if error else ""
    with suppress(OSError):
        os.write(
            0, header + traceback_text.encode(errors="replace")[len(header) - _MAX_REPORT_BYTES :]
        )
    return True


def receive_crash_report(channel: socket.socket) -> tuple[str, str]:
    """Return the summary and traceback from a process that has exited. Either may be empty."""
    report = b""
    with suppress(OSError):
        report = channel.recv(_MAX_REPORT_BYTES, socket.MSG_DONTWAIT)
    summary, _, traceback_text = report.decode(errors="replace").partition("\n")
    return summary, traceback_text
