"""Runs a server on loopback, as a local process or a container."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import psutil


def find_program(name):
    postgres_directories = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    path = shutil.which(
        name, path=os.pathsep.join([os.environ["PATH"], *postgres_directories, "/usr/sbin"])
    )
    assert path, f"These tests need `{name}` on PATH; see .ci/run"
    return path


def find_free_ports(port_count):
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(port_count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def get_process_tree(pid):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def signal_processes(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


@cache
def is_docker_available():
    """Check in a subprocess, because Docker's client leaks a socket if no daemon is running."""
    ping_command = [sys.executable, "-c", "import docker; docker.from_env(timeout=5).ping()"]
    return subprocess.run(ping_command, capture_output=True).returncode == 0


class Process:
    def __init__(self, command, *, log_file, kill_signal=signal.SIGKILL, **options):
        self.command = list(map(str, command))
        self.log_file = log_file
        self.kill_signal = kill_signal
        self.options = options
        self.popen = None

    def start(self):
        with self.log_file.open("a") as log_stream:
            self.popen = subprocess.Popen(
                self.command, stdout=log_stream, stderr=log_stream, **self.options
            )
        return self

    def kill(self):
        if self.popen is not None and self.popen.poll() is None:
            self.resume()
            self.popen.send_signal(self.kill_signal)
            self.popen.wait()

    close = kill

    def stop(self):
        self.popen.terminate()
        return self.popen.wait(60)

    def suspend(self):
        signal_processes(get_process_tree(self.popen.pid), signal.SIGSTOP)

    def resume(self):
        signal_processes(get_process_tree(self.popen.pid), signal.SIGCONT)

    def read_log(self):
        return self.log_file.read_text()


class Container:
    """A container with a fixed host port, so that it restarts at the same address."""

    def __init__(self, image, command, *, ports, env):
        from testcontainers.core.container import DockerContainer

        self._container = DockerContainer(image).with_command(command).with_envs(**env)
        for container_port, host_port in ports.items():
            # Set `ports` directly: `with_bind_ports` would bind to 0.0.0.0 instead of loopback.
            self._container.ports[f"{container_port}/tcp"] = ("127.0.0.1", host_port)
        self._docker_container = None

    def start(self):
        if self._docker_container is None:
            self._docker_container = self._container.start().get_wrapped_container()
        else:
            self._docker_container.start()

    def kill(self):
        self._docker_container.kill()
        self._docker_container.wait()

    def close(self):
        if self._docker_container is not None:
            self._container.stop()

    def suspend(self):
        self._docker_container.pause()

    def resume(self):
        self._docker_container.unpause()
