"""Runs workers as child processes: restarts them when they exit, and stops them at shutdown."""

import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import Literal

import structlog

from captiond_core import threads
from captiond_core.backends import TRANSIENT_ERRORS, Backends
from captiond_core.ids import hash_text
from captiond_core.inference.devices import selection
from captiond_core.settings import Settings
from captiond_core.workers import registry
from captiond_worker.supervisor.child_process import ChildProcess, ExitReason
from captiond_worker.supervisor.model_assignment import find_unserved_models, get_registered_models

log = structlog.get_logger()

WORKERS_LOCK_FILE = "serve.lock"  # in CAPTIOND_HOME; locked by the process that runs the workers
_CHECK_INTERVAL_S = 0.5
_RECONCILE_INTERVAL_S = 1
_GRACE_PERIOD_S = 20  # for a model worker to finish its batch
_MARK_OFFLINE_TIMEOUT_S = 3


def get_stable_name(settings: Settings) -> str:
    """Return a name that is constant across restarts, so that workers reuse their rows."""
    return f"{socket.gethostname()}-{settings.home.stat().st_ino}"


class Supervisor:
    """`extra_models` selects the models that get a worker in addition to the default model.

    "unserved" selects those of `find_unserved_models`; "registered" adds the registered models.
    """

    def __init__(
        self,
        backends: Backends,
        *,
        name: str,
        roles: Sequence[str],
        extra_models: Literal["registered", "unserved"] | None,
    ) -> None:
        self._backends = backends
        self._name = name
        self._extra_models = extra_models
        self._default_mtime_ns = None
        if extra_models is not None:
            self._default_mtime_ns = get_registered_models(backends).get(backends.settings.model)
        self._children = [child for role in roles for child in self._create_children(role)]
        # Keyed by model name, with the `mtime_ns` of the model's registration.
        self._extra_workers: dict[str, tuple[ChildProcess, int | None]] = {}
        self._stop_event = threading.Event()
        self._monitor_thread = threading.Thread(target=self._monitor_children, daemon=True)

    def __enter__(self) -> None:
        for child in self._children:
            self._start_child(child)
        self._reconcile_workers()
        self._monitor_thread.start()

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        deadline = time.monotonic() + _GRACE_PERIOD_S
        try:
            self._monitor_thread.join()
            log.info("Stopping after the current batch; press Ctrl-C again to stop immediately")
            for child in self._children:
                child.terminate()
            for child in self._children:
                child.wait(max(0, deadline - time.monotonic()))
        finally:
            self._kill_children()

    def add_worker(self, role: str) -> None:
        for child in self._create_children(role):
            self._start_child(child)
            self._children.append(child)

    def get_startup_error(self) -> str | None:
        """Return why the I/O worker or the default model's worker cannot start, if one cannot."""
        models = {None, self._backends.settings.model}
        errors = (child.startup_error for child in self._children if child.model in models)
        return next(filter(None, errors), None)

    def kill_workers(self) -> None:
        """Kill idle workers, skipping Celery's graceful shutdown, which takes seconds."""
        self._stop_event.set()
        self._monitor_thread.join()
        self._kill_children()

    def _kill_children(self) -> None:
        """Kill the children and mark them offline: a second signal can interrupt their shutdown."""
        children, self._children = self._children, []
        for child in children:
            child.kill()
        # Use a thread, so that an unresponsive database cannot block the exit.
        future = threads.run_in_thread(lambda: list(map(self._mark_child_offline, children)))
        wait([future], _MARK_OFFLINE_TIMEOUT_S)

    def _create_children(self, role: str) -> list[ChildProcess]:
        """Return the processes for `role`. The default model gets one worker per GPU."""
        if role != "model":
            return [self._create_child(role)]
        model = self._backends.settings.model
        devices = selection.list_devices(self._backends.settings.device)
        if devices == ["cpu"]:  # keep `auto`: TensorFlow may find a GPU where torch found none
            return [self._create_child(role, model=model)]
        return [
            self._create_child(role, f"--device={device}", model=model, suffix=f"+{device}")
            for device in devices
        ]

    def _create_child(
        self, role: str, *flags: str, model: str | None = None, suffix: str = ""
    ) -> ChildProcess:
        name = f"{role}@{self._name}{suffix}"
        return ChildProcess(name, ["worker", "--role", role, "--name", name, *flags], model=model)

    def _reconcile_workers(self) -> None:
        """Start and stop workers to match the models that `extra_models` selects."""
        if self._extra_models is None:
            return
        with suppress(*TRANSIENT_ERRORS):
            required_mtimes: dict[str, int | None] = dict.fromkeys(
                find_unserved_models(self._backends, loaded_models=self._extra_workers)
            )
            if self._extra_models == "registered":
                required_mtimes |= get_registered_models(self._backends)
            default_mtime_ns = required_mtimes.pop(self._backends.settings.model, None)
            if default_mtime_ns not in {None, self._default_mtime_ns}:
                self._default_mtime_ns = default_mtime_ns
                self._restart_default_model_workers()
            for model, (_, mtime_ns) in list(self._extra_workers.items()):
                if model not in required_mtimes or required_mtimes[model] != mtime_ns:
                    self._stop_extra_worker(model)
            for model in required_mtimes.keys() - self._extra_workers.keys():
                self._start_extra_worker(model, required_mtimes[model])

    def _restart_default_model_workers(self) -> None:
        for child in self._children:
            if child.model == self._backends.settings.model:
                child.reset_startup_failures()
                child.terminate()  # `_check_child` restarts it

    def _start_extra_worker(self, model: str, mtime_ns: int | None) -> None:
        suffix = f"+{hash_text(model).hex()[:8]}"
        child = self._create_child("model", f"--model={model}", model=model, suffix=suffix)
        worker = registry.Worker(name=child.name, role="model", status="loading", model=model)
        with self._backends.begin_write() as tx:  # the API accepts jobs for `model` while it loads
            registry.update_heartbeat(tx, worker)
        child.start()
        self._children.append(child)
        self._extra_workers[model] = child, mtime_ns

    def _stop_extra_worker(self, model: str) -> None:
        child, _ = self._extra_workers.pop(model)
        self._children.remove(child)
        child.terminate()
        child.wait(_GRACE_PERIOD_S)
        child.kill()
        with self._backends.begin_write() as tx:
            registry.delete_worker(tx, child.name)

    def _start_child(self, child: ChildProcess) -> None:
        if not child.is_failing:  # a failing child keeps its `failed` status until it is ready
            self._mark_child_offline(child)
        self._backends.database.close_connections()  # free idle connections for the child
        child.start()

    def _mark_child_offline(self, child: ChildProcess) -> None:
        """Set the status of `child` to `offline` without waiting for its heartbeat to expire."""
        with suppress(*TRANSIENT_ERRORS), self._backends.begin_write() as tx:
            registry.mark_worker_offline(tx, child.name)

    def _monitor_children(self) -> None:
        reconciled_at = time.monotonic()
        while not self._stop_event.wait(_CHECK_INTERVAL_S):
            try:
                for child in self._children:
                    self._check_child(child)
                if time.monotonic() - reconciled_at > _RECONCILE_INTERVAL_S:
                    reconciled_at = time.monotonic()
                    self._reconcile_workers()
            except Exception:  # the monitor thread must keep running to restart workers
                log.exception("The supervisor's check of its workers crashed")

    def _check_child(self, child: ChildProcess) -> None:
        if reason := child.collect_exit_reason():
            self._record_exit(child, reason)
        elif child.is_running and child.is_failing and self._is_child_ready(child):
            child.reset_startup_failures()
        if child.is_failing and not child.is_running and child.model:
            self._publish_failure(child)
        if child.is_restart_due:
            self._start_child(child)

    def _record_exit(self, child: ChildProcess, reason: ExitReason) -> None:
        """Count an exit before the worker was ready, and log each distinct failure once."""
        if reason.exit_code == 0 or self._is_child_ready(child):
            child.startup_failure_count = 0
        else:
            child.startup_failure_count += 1
        previous_error = child.startup_error
        child.startup_error = None
        if child.is_failing:
            label = f"worker for the model {child.model}" if child.model else "I/O worker"
            child.startup_error = f"The {label} fails at each start. {reason.summary.rstrip('.')}."
            if child.startup_error != previous_error:
                log.error(child.startup_error, name=child.name)
            return
        self._mark_child_offline(child)
        log_fields = {"name": child.name, "status": reason.exit_code, "reason": reason.summary}
        if reason.traceback and child.startup_failure_count <= 1:
            log_fields["exception"] = reason.traceback
        log.warning("A process ended; restarting it", **log_fields)

    def _is_child_ready(self, child: ChildProcess) -> bool:
        """Return whether the worker's last heartbeat was `ready`; False during an outage."""
        with suppress(*TRANSIENT_ERRORS), self._backends.begin_read() as tx:
            worker = registry.WorkerRegistry(tx).find_worker(child.name)
            return worker is not None and worker.status == "ready"
        return False

    def _publish_failure(self, child: ChildProcess) -> None:
        """Write the heartbeat for a worker that is not running, so that jobs show its error."""
        worker = registry.Worker(
            name=child.name,
            role="model",
            status="failed",
            storage_url=self._backends.settings.storage_url,
            model=child.model,
            error=child.startup_error,
        )
        with suppress(*TRANSIENT_ERRORS), self._backends.begin_write() as tx:
            registry.update_heartbeat(tx, worker)
