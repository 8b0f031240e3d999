"""The workers of the embedded service. Each starts only when its queue has work.

A run with no new files loads no model: this process scans, writes the outputs and exits.
"""

import threading
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from captiond.console import print_stderr
from captiond_core import storage_gc, threads
from captiond_core.backends import Backends
from captiond_core.bulk.runner import run_next_step
from captiond_core.db import event_times
from captiond_core.disk_space import check_disk_space
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.devices import selection
from captiond_core.jobs import caption_stage, steps
from captiond_core.maintenance import sweep
from captiond_core.monitoring import pending_work
from captiond_core.schemas.capabilities import ModelCapabilities
from captiond_core.schemas.jobs import Job, JobStatus
from captiond_core.schemas.options import Options
from captiond_core.webhooks.attempts import TIMEOUT_S
from captiond_core.workers.registry import WorkerRegistry
from captiond_worker.supervisor.supervisor import WORKERS_LOCK_FILE, Supervisor, get_stable_name

_POLL_INTERVAL_S = 0.05
_DISK_CHECK_INTERVAL_S = 1
_STORAGE_FAILURE_WINDOW = timedelta(seconds=5)


class EmbeddedWorkers:
    """Starts no workers while another process runs workers for the same CAPTIOND_HOME."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._model_name = backends.settings.model
        self._lock = FileLock(backends.settings.get_home_path(WORKERS_LOCK_FILE))
        self._worker_stack = ExitStack()
        self._roles: set[str] = set()
        self._stop_event = threading.Event()
        self._exit_stack = ExitStack()
        self._next_disk_check_at = 0.0

    def __enter__(self) -> Self:
        self._exit_stack.callback(self._stop_workers)
        self._exit_stack.callback(self._stop_event.set)
        self._exit_stack.callback(
            threads.start_periodic_task(self._run_due_step, interval_s=_POLL_INTERVAL_S)
        )
        self._exit_stack.callback(
            threads.start_periodic_task(
                lambda: sweep.run_sweep(self._backends), interval_s=sweep.INTERVAL_S
            )
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def reconcile_workers(self, job: Job) -> str | None:
        """Start or stop workers as `job` requires. Return a status message during startup."""
        if not job.is_finished:
            self._check_disk_and_workers()
        if job.status is JobStatus.PAUSED:
            self._stop_workers()
        elif job.counts.pending:
            self._start_worker("io")
            with self._backends.begin_read() as tx:
                is_first_run = not pending_work.has_captions(tx)
                needs_model = is_first_run or caption_stage.has_ready_items(tx, self._model_name)
            if needs_model:
                self._start_worker("model")
            if self._roles and not self._is_model_ready(job.options):
                if "model" in self._roles:
                    return "Loading the model; the first run also downloads it."
                return "Reading files."
        return None

    def warm_up_model(self) -> None:
        """Block until the model is loaded, unless another process runs the workers."""
        self._start_worker("model")
        while "model" in self._roles and not self._is_model_ready():
            self._check_disk_and_workers()
            time.sleep(_POLL_INTERVAL_S)

    def deliver_webhooks(self) -> None:
        """Attempt each due webhook delivery once. Later runs retry the failed deliveries."""
        deadline = time.monotonic() + 2 * TIMEOUT_S
        while time.monotonic() < deadline:
            with self._backends.begin_read() as tx:
                if not pending_work.has_active_deliveries(tx):
                    return
            self._start_worker("io")
            time.sleep(_POLL_INTERVAL_S)

    def _check_disk_and_workers(self) -> None:
        """Raise if a disk is full or a worker fails to start; only a server retries these."""
        if time.monotonic() >= self._next_disk_check_at:
            self._next_disk_check_at = time.monotonic() + _DISK_CHECK_INTERVAL_S
            try:
                self._check_disk_space()
            except CaptiondError:
                if self._roles:  # a graceful shutdown would retry writes until its timeout
                    self._supervisor.kill_workers()
                raise
        if self._roles and (startup_error := self._supervisor.get_startup_error()):
            raise CaptiondError(ErrorCode.SERVICE_UNAVAILABLE, startup_error)

    def _check_disk_space(self) -> None:
        settings = self._backends.settings
        check_disk_space(settings.home, "CAPTIOND_HOME")
        with self._backends.begin_read() as tx:
            # Captioning a ready item deletes its staged object, which may free enough space.
            is_stalled = event_times.is_event_recent(
                tx, event_times.EventName.STORAGE_FAILED, _STORAGE_FAILURE_WINDOW
            ) and not caption_stage.has_ready_items(tx, self._model_name)
        if is_stalled and (storage_location := settings.storage_location or "").startswith("/"):
            setting_name = "CAPTIOND_STORAGE_URL" if settings.storage_url else "CAPTIOND_HOME"
            check_disk_space(
                Path(storage_location), setting_name, required_bytes=settings.max_image_bytes
            )

    def _is_model_ready(self, options: Options | None = None) -> bool:
        """Raise if the model failed to load or does not support `options`."""
        with self._backends.begin_read() as tx:
            model = WorkerRegistry(tx).describe_model(
                self._model_name, default_model=self._model_name
            )
        if model.options and options and options.model == model.name:
            capabilities = ModelCapabilities.from_entries(model.options)
            capabilities.validate_options(options, model=model.name)
        if model.status == "failed" and "model" in self._roles:
            raise CaptiondError(
                ErrorCode.MODEL_UNAVAILABLE, model.error or "The model did not load."
            )
        return model.status == "ready"

    def _run_due_step(self) -> None:
        if "io" in self._roles:  # the I/O worker runs the steps
            return
        with self._backends.begin_read() as tx:
            has_due_step = steps.has_due_step(tx)
        if has_due_step:
            run_next_step(self._backends, self._stop_event.is_set)

    def _start_worker(self, role: str) -> None:
        """Start a worker for `role`, unless one is running or another process holds the lock."""
        if role in self._roles:
            return
        try:
            self._worker_stack.enter_context(self._lock.acquire(blocking=False))
        except Timeout:
            return
        settings = self._backends.settings
        if not self._roles:
            self._supervisor = Supervisor(
                self._backends, name=get_stable_name(settings), roles=[], extra_models="unserved"
            )
            self._worker_stack.enter_context(self._supervisor)
        if role == "model" and (warning := selection.get_gpu_warning(settings.device)):
            print_stderr(warning)  # this command suppresses log output
        self._supervisor.add_worker(role)
        self._roles.add(role)

    def _stop_workers(self) -> None:
        with self._worker_stack:
            if self._roles and self._is_service_idle():
                self._supervisor.kill_workers()
                while storage_gc.delete_pending_batch(self._backends):  # remaining staged objects
                    pass
            self._roles = set()

    def _is_service_idle(self) -> bool:
        with self._backends.begin_read() as tx:
            return pending_work.is_idle(tx)
