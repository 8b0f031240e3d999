"""Starting a Celery worker, for the model role or the I/O role."""

import threading
import warnings
from typing import Any

from celery import Celery, signals
from celery.exceptions import CPendingDeprecationWarning, SecurityWarning

# These warnings concern Celery's command-line flags. The filters are installed at import time,
# because imports on the model-loading thread restore `warnings.filters` from a snapshot.
for category in (SecurityWarning, CPendingDeprecationWarning):
    warnings.filterwarnings("ignore", category=category)


def run_worker(app: Celery, name: str, stop_event: threading.Event, **options: Any) -> int:
    """Run until a shutdown signal, which sets `stop_event`. Return the exit code."""
    signals.worker_shutting_down.connect(lambda **_: stop_event.set(), weak=False)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # disables Celery's log setup
    app.set_current()
    app.conf.worker_redirect_stdouts = False
    worker = app.Worker(
        hostname=name,
        quiet=True,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
        **options,
    )
    worker.start()
    return int(worker.exitcode or 0)
