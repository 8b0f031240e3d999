"""The model worker: a single process, which its supervisor restarts if it exits."""

import faulthandler
import os
import threading
from typing import NoReturn

from captiond_core import broker
from captiond_core.backends import Backends
from captiond_core.threads import suppress_transient_errors
from captiond_worker.celery_worker import run_worker
from captiond_worker.tasks.caption import ModelProcess

_BATCH_TIMEOUT_S = 600


def run_model_worker(backends: Backends, name: str) -> NoReturn:
    model_process = ModelProcess(backends, name)
    stop_event = threading.Event()

    def run_caption_task() -> None:
        if stop_event.is_set():  # Celery can consume one more message during shutdown
            return
        # The watchdog is a C thread, so it fires even if a decoder hangs while holding the GIL.
        faulthandler.dump_traceback_later(_BATCH_TIMEOUT_S, exit=True)
        try:
            with suppress_transient_errors():
                model_process.caption_batch()
        finally:
            faulthandler.cancel_dump_traceback_later()

    backends.celery.task(name=broker.CAPTION)(run_caption_task)
    queues = [broker.get_caption_queue(backends.settings.model)]
    # With the solo pool, a busy worker prefetches no message that an idle worker could process.
    exit_code = run_worker(backends.celery, name, stop_event, queues=queues, pool="solo")
    model_process.heartbeat.mark_worker_offline()
    # Skip interpreter finalization, which can crash the runtime if the model is still loading.
    os._exit(exit_code)
