"""Publish/subscribe between the processes of one machine.

Each subscriber has a FIFO in the channel's directory. A message can be lost, so subscribers must
still poll at a low rate.
"""

import errno
import os
import secrets
from contextlib import suppress
from pathlib import Path
from selectors import EVENT_READ, PollSelector

_READ_BYTES = 2**20


class FifoSubscriber:
    def __init__(self, path: Path) -> None:
        self._path = path
        # Use a dot-prefixed name until the FIFO is open: publish() unlinks FIFOs with no reader.
        hidden_path = path.with_name(f".{path.name}")
        os.mkfifo(hidden_path, 0o600)
        try:
            self.descriptor = os.open(hidden_path, os.O_RDWR | os.O_NONBLOCK)
            hidden_path.rename(path)
        finally:
            hidden_path.unlink(missing_ok=True)

    def receive(self, *, timeout_s: float = 0) -> list[str]:
        with PollSelector() as selector:
            selector.register(self.descriptor, EVENT_READ)
            ready_events = selector.select(timeout_s)
        return os.read(self.descriptor, _READ_BYTES).decode().split() if ready_events else []

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self.descriptor)


class FifoChannel:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def publish(self, message: str) -> None:
        with suppress(OSError):  # the directory does not exist before the first subscription
            for path in self._directory.iterdir():
                if not path.name.startswith("."):
                    _write_message(path, message)

    def subscribe(self) -> FifoSubscriber | None:
        """Return None if the file system does not support FIFOs."""
        with suppress(OSError):
            self._directory.mkdir(parents=True, exist_ok=True)
            return FifoSubscriber(self._directory / secrets.token_hex(8))
        return None


def _write_message(fifo_path: Path, message: str) -> None:
    with suppress(OSError):  # the FIFO is full, or was just removed
        try:
            descriptor = os.open(fifo_path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno == errno.ENXIO:  # no reader: the subscriber's process was killed
                fifo_path.unlink()
            raise
        with os.fdopen(descriptor, "wb", buffering=0) as file:
            file.write(f"{message}\n".encode())
