"""Runs `captiond serve` as a subprocess."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import boto3
import httpx
import psutil
import sqlalchemy as sa
from prometheus_client.parser import text_string_to_metric_families

from captiond import Client
from captiond_core.db.connection import Database
from captiond_core.settings import Settings

ROOT = Path(__file__).parents[2]
CAPTIOND_PATH = Path(sys.executable).with_name("captiond")


def wait_until(condition, *, timeout_s=60, description="the condition"):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"Timed out after {timeout_s} s waiting for {description}"
        )
        time.sleep(0.05)
    return result


def build_environment(*, faults=None, **settings):
    """Return a subprocess environment. `faults` lists keys of `FAULTS` in sitecustomize.py."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("CAPTIOND_")
    }
    if thread_count := os.environ.get("CAPTIOND_THREADS"):
        settings = {"threads": thread_count} | settings
    if faults:
        environment |= {
            "FAULT_INJECTION": faults,
            "PYTHONPATH": str(Path(__file__).with_name("fault_injection")),
        }
    return environment | {
        f"CAPTIOND_{name.upper()}": str(value) for name, value in settings.items()
    }


def run_command(*arguments, command=CAPTIOND_PATH, **settings):
    return subprocess.run(
        [command, *map(str, arguments)],
        env=build_environment(**settings),
        capture_output=True,
        text=True,
        timeout=900,
    )


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@cache
def _get_database(home, url):
    return Database(Settings(home=home, database_url=url))


class Service:
    def __init__(self, directory, *, command=CAPTIOND_PATH, subcommand="serve", **settings):
        self.command = command
        self.subcommand = subcommand
        self.home = directory / "home"
        self.log_file = directory / "serve.log"
        self.settings = {"home": self.home, "allow_networks": "127.0.0.1/32", **settings}
        self.process = self.client = self.http = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def start(self, *, warm=True):
        self.close()
        self.home.parent.mkdir(parents=True, exist_ok=True)
        url_file = self.home / "server-url"
        url_file.unlink(missing_ok=True)
        with self.log_file.open("a") as log_stream:
            self.process = subprocess.Popen(
                [self.command, self.subcommand, "--port", str(self.settings.get("port", 0))],
                env=build_environment(**self.settings),
                cwd=self.home.parent,
                stderr=log_stream,
            )
        self.url = self._wait_for_startup(lambda: url_file.exists() and url_file.read_text())
        self.key = self.settings.get("api_key") or (self.home / "admin-key").read_text().strip()
        self.client = Client(self.url, self.key, retry_for_s=0)
        headers = {"Authorization": f"Bearer {self.key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self._wait_for_startup(lambda: self.client.health().model_loaded or not warm)
        return self

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.wait(60)

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
        for connection in (self.client, self.http):
            if connection is not None:
                connection.close()

    def run_cli(self, *arguments, **settings):
        return run_command(*arguments, command=self.command, **self.settings | settings)

    def create_client(self, owner):
        return Client(self.url, self.create_key(owner), retry_for_s=0)

    def create_key(self, owner):
        return self.http.post("/v1/keys", json={"owner": owner}).raise_for_status().json()["key"]

    def run_job(self, images, **fields):
        """Submit a job, wait for it, and return the job and its items."""
        job = self.client.wait(self.client.submit(images, **fields).id, timeout_s=120)
        return job, list(self.client.items(job.id))

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def get_worker_process(self, role):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if role in child.cmdline())

    def list_objects(self):
        if "storage_url" in self.settings:
            _, _, bucket, prefix = self.settings["storage_url"].split("/")
            with closing(boto3.Session().client("s3")) as s3_client:
                pages = s3_client.get_paginator("list_objects_v2").paginate(
                    Bucket=bucket, Prefix=f"{prefix}/"
                )
                return [key.split("/", 2)[2] for key in pages.search("Contents[].Key") if key]
        storage_directory = self.get_storage_directory()
        return sorted(
            str(path.relative_to(storage_directory))
            for path in storage_directory.rglob("*")
            if path.is_file()
        )

    def get_storage_directory(self):
        return self.home / "objects" / self.execute_sql("SELECT id FROM installation")[0].id

    def execute_sql(self, sql):
        """Return the statement's rows, or None if it returns no rows."""
        database = _get_database(self.home, self.settings.get("database_url"))
        begin_transaction = (
            database.begin_read if sql.startswith("SELECT") else database.begin_write
        )
        try:
            with begin_transaction() as tx:
                result = tx.execute(sa.text(sql))
                return result.all() if result.returns_rows else None
        finally:
            database.engine.dispose()

    def get_metrics(self):
        """Return sample values keyed by the metric name and its label values, sorted by label."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        return {
            " ".join(
                [
                    sample.name.removeprefix("captiond_"),
                    *map(sample.labels.get, sorted(sample.labels)),
                ]
            ): sample.value
            for family in families
            for sample in family.samples
        }

    def read_log(self):
        return self.log_file.read_text()

    def _wait_for_startup(self, condition):
        def check_condition():
            assert self.process.poll() is None, self.read_log()
            return condition()

        # The timeout allows for downloading the model.
        return wait_until(check_condition, timeout_s=900, description="the service to start")
