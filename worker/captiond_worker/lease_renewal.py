"""Holding a lease for the duration of a batch."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from captiond_core.backends import TRANSIENT_ERRORS, Backends
from captiond_core.jobs import leases, recovery
from captiond_core.jobs.leases import Lease
from captiond_core.threads import renew_lease_in_background
from captiond_worker.retry import run_transaction_with_retry

log = structlog.get_logger()

_REQUEUE_DELAY_S = 2


@contextmanager
def keep_lease_alive(backends: Backends, lease: Lease) -> Iterator[None]:
    """Renew `lease` while the block runs, and release it if the block raises."""

    def renew_lease() -> None:
        with backends.begin_write() as tx:
            leases.renew_lease(tx, lease, backends.settings)

    with renew_lease_in_background(renew_lease, lease_s=backends.settings.lease_seconds):
        try:
            with structlog.contextvars.bound_contextvars(job_ids=lease.job_ids):
                yield
        except TRANSIENT_ERRORS:
            time.sleep(_REQUEUE_DELAY_S)  # otherwise the items are claimed again immediately
            run_transaction_with_retry(
                backends, lambda tx: leases.requeue_lease(tx, lease), timeout_s=math.inf
            )
            raise
        except Exception:
            log.exception("A batch crashed", job_ids=lease.job_ids)
            with backends.begin_write() as tx:
                recovery.reclaim_lease(tx, lease.token)
