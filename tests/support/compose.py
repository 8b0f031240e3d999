"""Runs docker-compose.yml's services as local processes, with their commands and environments.

Only addresses and paths are rewritten. Each service gets its own loopback address, which replaces
its host name, 0.0.0.0 and 127.0.0.1. Each volume becomes a directory.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

from tests.support.processes import Process, find_program
from tests.support.servers import POSTGRES_USER, init_postgres
from tests.support.service import ROOT, wait_until


def create_project(directory):
    """Copy docker-compose.yml to `directory`, and write its `.env` as `make env` does."""
    shutil.copy(ROOT / "docker-compose.yml", directory)
    subprocess.run([sys.executable, ROOT / "deploy/write_env.py"], cwd=directory, check=True)


def resolve_services(directory, *flags):
    command = [find_program("docker-compose"), *flags, "config", "--format", "json"]
    return json.loads(
        subprocess.check_output(
            command, cwd=directory, env={"HOME": directory, "CAPTIOND_API_KEY": "client-key"}
        )
    )["services"]


def read_image_environment(dockerfile_path):
    lines = re.findall(r"^ENV (.*)", (ROOT / dockerfile_path).read_text(), re.M)
    return dict(pair.split("=") for line in lines for pair in line.split())


class ComposeStack:
    def __init__(self, directory, services):
        self.directory = directory
        self.services = services
        subnet = f"127.{os.getpid() % 200 + 20}.0"
        self.addresses = {name: f"{subnet}.{index + 2}" for index, name in enumerate(services)}
        self.processes = {}

    def start_services(self):
        dependencies = {
            service_name: service.get("depends_on", {})
            for service_name, service in self.services.items()
        }
        for service_name in TopologicalSorter(dependencies).static_order():
            for dependency_name, dependency in dependencies[service_name].items():
                if dependency["condition"] == "service_healthy":
                    self.wait_until_healthy(dependency_name)
                else:
                    process = self.processes[dependency_name]
                    assert process.popen.wait(120) == 0, process.read_log()
            self._start_service(service_name)

    def close(self):
        for process in reversed(self.processes.values()):
            process.close()

    def run_command(self, service_name, *command):
        return subprocess.run(
            self._build_command(service_name, command),
            env=self._build_environment(service_name),
            capture_output=True,
            text=True,
        )

    def is_healthy(self, service_name):
        test_type, *command = self.services[service_name]["healthcheck"]["test"]
        assert test_type == "CMD"
        return self.run_command(service_name, *command).returncode == 0

    def wait_until_healthy(self, name):
        def check_health():
            assert self.processes[name].popen.poll() is None, self.processes[name].read_log()
            return self.is_healthy(name)

        wait_until(check_health, timeout_s=120, description=f"{name} to become healthy")

    def _start_service(self, service_name):
        command = self.services[service_name]["command"]
        env = self._build_environment(service_name)
        process_options = {}
        # Reproduce the images' entry points.
        if service_name == "seaweedfs":
            command = ["weed", *command]
        elif service_name == "postgres":
            (password_file := self.directory / "password").write_text(env["POSTGRES_PASSWORD"])
            initdb_flags = [
                "--auth=scram-sha-256",
                f"--username={env['POSTGRES_USER']}",
                f"--pwfile={password_file}",
            ]
            init_postgres(Path(env["PGDATA"]), *initdb_flags)
            process_options = {"user": POSTGRES_USER}
            subprocess.run(
                [find_program("postgres"), "--single", "postgres"],
                input=f"CREATE DATABASE {env['POSTGRES_USER']}",
                env=env, cwd=self.directory, text=True, capture_output=True, check=True,
                **process_options,
            )  # fmt: skip
            process_options["kill_signal"] = signal.SIGQUIT
        log_file = self.directory / f"{service_name}.log"
        self.processes[service_name] = Process(
            self._build_command(service_name, command),
            log_file=log_file,
            env=env,
            cwd=self.directory,
            **process_options,
        ).start()

    def _build_command(self, service_name, command):
        program, *arguments = (
            self._rewrite_locations(service_name, argument) for argument in command
        )
        venv_program = Path(sys.executable).with_name(program)
        return [venv_program if venv_program.exists() else find_program(program), *arguments]

    def _build_environment(self, service_name):
        service = self.services[service_name]
        image_env = (
            read_image_environment(service["build"]["dockerfile"]) if "build" in service else {}
        )
        variables = image_env | service.get("environment", {})
        return {"PATH": os.defpath} | {
            key: self._rewrite_locations(service_name, value) for key, value in variables.items()
        }

    def _rewrite_locations(self, name, text):
        text = re.sub(r"\b(0\.0\.0\.0|127\.0\.0\.1)\b", self.addresses[name], text)
        for service_name, address in self.addresses.items():
            text = re.sub(rf"(?<=[@/]){service_name}(?=:\d)", address, text)
        for volume in self.services[name]["volumes"]:
            directory = self.directory / volume["source"]
            directory.mkdir(exist_ok=True)
            text = re.sub(rf"(^|=){volume['target']}(?=/|$)", rf"\g<1>{directory}", text)
        return text
