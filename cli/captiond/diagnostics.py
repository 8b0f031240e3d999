"""The checks of `captiond doctor`. They change no state, so they run no migration."""

import os
import shutil
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import httpx

from captiond.client.connection import resolve_server_url
from captiond_core import threads
from captiond_core.accounts.keys import get_key_caller, has_admin_key
from captiond_core.backends import Backends, format_error
from captiond_core.broker.celery_app import check_broker
from captiond_core.db import event_times
from captiond_core.db.event_times import MAX_SWEEP_AGE, EventName
from captiond_core.errors import CaptiondError
from captiond_core.inference.devices import selection
from captiond_core.monitoring.probes import get_database_version
from captiond_core.storage import open_storage
from captiond_core.workers.registry import Role, WorkerRegistry
from captiond_migrations import SCHEMA_ERROR_MESSAGES, get_schema_state

_CHECK_TIMEOUT_S = 10
_GPU_TIMEOUT_S = 120  # the check imports torch and initializes CUDA
_MIN_FREE_BYTES = 2**30
_COMMANDS_BY_ROLE: dict[Role, str] = {
    "model": "worker --role model",
    "io": "worker --role io",
    "beat": "beat",
}
_DATABASE_HINT = "Check the server, and the host, name and password in CAPTIOND_DATABASE_URL."
_STORAGE_HINT = (
    "Check CAPTIOND_STORAGE_URL, free space and write permission. For S3, check the AWS_* "
    "variables; `captiond migrate --create-bucket` creates a missing bucket."
)
_BROKER_HINT = "Check the server, and the host and password in CAPTIOND_BROKER_URL."
_API_HINT = "Start `captiond serve` or `captiond api`, or set CAPTIOND_URL to its address."


@dataclass(frozen=True)
class CheckResult:
    subject: str
    message: str
    passed: bool


class CheckFailedError(Exception):
    """The message describes the failure and how to fix it."""


class Diagnostics:
    """Each `_check_*` method returns a success message or raises."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._settings = backends.settings

    def run_all_checks(self) -> Iterator[CheckResult]:
        database_result = _run_check("database", self._check_database, _DATABASE_HINT)
        yield database_result
        check_storage = partial(self._check_storage, has_schema=database_result.passed)
        yield _run_check("storage", check_storage, _STORAGE_HINT)
        yield _run_check("broker", self._check_broker, _BROKER_HINT)
        yield _run_check("directories", self._check_directories)
        device = self._settings.device
        if device.startswith("cuda") or (device == "auto" and selection.has_driver()):
            yield _run_check("gpu", self._check_gpu, timeout_s=_GPU_TIMEOUT_S)
        yield _run_check("api", self._check_api, _API_HINT)
        if database_result.passed:
            yield _run_check("model", self._check_model)
            yield _run_check("io worker", partial(self._check_workers, "io"))
            yield _run_check("beat", self._check_beat)
            yield _run_check("admin key", self._check_admin_key)

    def check_local_process(self, role: Role) -> CheckResult:
        """Check that this host has a live process in `role`, for a container's health check."""
        return _run_check(role, partial(self._check_workers, role, hostname=socket.gethostname()))

    def _check_database(self) -> str:
        with self._backends.begin_read() as tx:
            if (schema_state := get_schema_state(tx)) != "current":
                raise CheckFailedError(SCHEMA_ERROR_MESSAGES[schema_state])
            return f"{get_database_version(tx)}, schema up to date"

    def _check_storage(self, *, has_schema: bool) -> str:
        location = self._settings.storage_url or self._settings.home / "objects"
        if not has_schema:  # the installation's storage namespace is stored in the database
            open_storage(self._settings, namespace="", create_missing=True).check_availability()
            return f"{location} is reachable"
        self._backends.storage.check_availability()
        self._backends.probe_storage()
        registry = self._load_registry()
        expected_url = _normalize_s3_url(self._settings.storage_url)
        for worker in (*registry.get_live_workers("io"), *registry.get_live_workers("model")):
            if _normalize_s3_url(worker.storage_url) != expected_url:
                raise CheckFailedError(
                    f"{worker.name} uses {worker.storage_url or 'its home directory'}, not "
                    f"{location}. Set the same CAPTIOND_STORAGE_URL for every process."
                )
        return f"{location}: wrote, read and deleted an object"

    def _check_broker(self) -> str:
        check_broker(self._backends.celery)
        return "Redis is reachable" if self._settings.broker_url else "SQLite, in CAPTIOND_HOME"

    def _check_directories(self) -> str:
        directories = {
            "CAPTIOND_HOME": self._settings.home,
            "CAPTIOND_CACHE_DIR": self._settings.cache_dir,
        }
        for env_var, directory in directories.items():
            existing_path = next(filter(Path.exists, (directory, *directory.parents)))
            if not (existing_path.is_dir() and os.access(existing_path, os.W_OK)):
                raise CheckFailedError(
                    f"{directory} is not writable. Change its owner, or set {env_var}."
                )
            if (free_bytes := shutil.disk_usage(existing_path).free) < _MIN_FREE_BYTES:
                raise CheckFailedError(
                    f"{directory} has {free_bytes >> 20} MB free. Free space, or set {env_var}."
                )
        return f"{' and '.join(map(str, directories.values()))} have enough free space"

    def _check_gpu(self) -> str:
        if warning := selection.get_gpu_warning(self._settings.device):
            raise CheckFailedError(warning)
        devices = selection.list_devices(self._settings.device)
        if devices != ["cpu"]:
            return f"{', '.join(devices)} can be used"
        if selection.has_extra("transformers"):
            return "torch finds no GPU, so the CPU is used"
        return "the CPU is used, because a GPU requires the transformers extra"

    def _check_api(self) -> str:
        url, is_local = resolve_server_url(self._settings)
        response = httpx.get(f"{url}/healthz", trust_env=not is_local).raise_for_status()
        return f"{url} runs version {response.json()['api_version']}"

    def _check_model(self) -> str:
        self._check_workers("model")
        registry = self._load_registry()
        errors = [worker.error for worker in registry.get_live_workers("model") if worker.error]
        if errors:  # includes the errors of non-default models
            raise CheckFailedError(" ".join(dict.fromkeys(errors)))
        model_name = self._settings.model
        if reason := registry.get_unavailable_reason(model_name):
            raise CheckFailedError(
                f"{reason} Check the worker's log, and CAPTIOND_MODEL in every process."
            )
        worker_count = len(registry.get_ready_workers(model_name))
        throughput = registry.get_images_per_second(model_name)
        return f"{model_name} is ready: {worker_count} running, {throughput:.1f} images per second"

    def _check_workers(self, role: Role, *, hostname: str = "") -> str:
        workers = self._load_registry().get_live_workers(role)
        if hostname:
            workers = [worker for worker in workers if worker.host == hostname]
        if not workers:
            raise CheckFailedError(
                f"Not running. Start `captiond serve`, or `captiond {_COMMANDS_BY_ROLE[role]}`."
            )
        errors = [worker.error for worker in workers if worker.error]
        if hostname and errors:
            raise CheckFailedError(errors[0])
        return f"{len(workers)} running"

    def _check_beat(self) -> str:
        message = self._check_workers("beat")
        with self._backends.begin_read() as tx:
            sweep_age = event_times.get_event_ages(tx).get(EventName.SWEEP_FINISHED, timedelta.max)
        if sweep_age > MAX_SWEEP_AGE:
            raise CheckFailedError(
                "Beat is running, but no sweep has finished recently. The sweep needs an I/O "
                "worker with the same CAPTIOND_BROKER_URL as beat."
            )
        return f"{message}, and the sweep runs"

    def _check_admin_key(self) -> str:
        with self._backends.begin_read() as tx:
            if (key := self._settings.api_key) and not get_key_caller(tx, key.get_secret_value()):
                raise CheckFailedError(
                    "CAPTIOND_API_KEY is not accepted. It was revoked, or the API was last started "
                    "with another value, or has not been started yet."
                )
            if not has_admin_key(tx):
                raise CheckFailedError("Missing. Run `captiond keys create admin --admin`.")
        return "present"

    def _load_registry(self) -> WorkerRegistry:
        with self._backends.begin_read() as tx:
            return WorkerRegistry(tx)


def _normalize_s3_url(storage_url: str | None) -> str | None:
    """Return None unless `storage_url` is an S3 URL: mount paths can differ between hosts."""
    return storage_url.rstrip("/") if storage_url and storage_url.startswith("s3:") else None


def _run_check(
    subject: str, check: Callable[[], str], hint: str = "", *, timeout_s: int = _CHECK_TIMEOUT_S
) -> CheckResult:
    future = threads.run_in_thread(check)  # an unresponsive server can block the call forever
    if not wait([future], timeout_s).done:
        return CheckResult(subject, f"Timed out after {timeout_s} seconds. {hint}", passed=False)
    try:
        return CheckResult(subject, future.result(), passed=True)
    except (CheckFailedError, CaptiondError) as error:
        return CheckResult(subject, str(error), passed=False)
    except Exception as error:  # each client library has its own exception types
        return CheckResult(subject, f"{format_error(error).rstrip('.')}. {hint}", passed=False)
