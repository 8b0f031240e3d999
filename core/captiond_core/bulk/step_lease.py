"""A running step of a bulk job, whose transactions check its lease. Steps are idempotent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from captiond_core.backends import Backends
from captiond_core.db.connection import Transaction
from captiond_core.db.records import JobRecord
from captiond_core.filesystem.allowlist import PathAllowlist
from captiond_core.jobs import state as job_state
from captiond_core.jobs import steps
from captiond_core.results.cache import lock_owners
from captiond_core.schemas.bulk import StoredBulkJobSpec


class InterruptedStepError(Exception):
    """The job was cancelled, deleted or reset to scanning, or the worker is stopping."""


class Step:
    def __init__(
        self, backends: Backends, lease: steps.StepLease, is_stopping: Callable[[], bool]
    ) -> None:
        self.backends = backends
        self.lease = lease
        self.job = lease.job
        self.bulk = lease.job.require_bulk()
        self._is_stopping = is_stopping

    @classmethod
    def claim_next_step(cls, backends: Backends, is_stopping: Callable[[], bool]) -> "Step | None":
        with backends.begin_write() as tx:
            lease = steps.claim_step(tx, lease_s=backends.settings.lease_seconds)
        return None if lease is None else cls(backends, lease, is_stopping)

    @property
    def spec(self) -> StoredBulkJobSpec:
        return self.bulk.spec

    @cached_property
    def allowlist(self) -> PathAllowlist:
        return PathAllowlist(self.spec.roots, self.backends.settings)

    @contextmanager
    def begin_write(self) -> Iterator[tuple[Transaction, JobRecord]]:
        """Begin a write transaction, lock the job and check the lease."""
        with self.backends.begin_write() as tx:
            job = self.check_lease(job_state.lock_job(tx, self.job.id))
            lock_owners(tx, {job.owner_id}, shared=True)  # lock order: owner, then files
            yield tx, job

    @contextmanager
    def begin_read(self) -> Iterator[Transaction]:
        """Begin a read transaction and check the lease."""
        with self.backends.begin_read() as tx:
            self._check_token(steps.get_step_token(tx, self.job.id))
            yield tx

    def check_lease(self, job: JobRecord | None) -> JobRecord:
        """Return `job`, or raise `InterruptedStepError` if this step may not continue."""
        if job is None:
            raise InterruptedStepError
        self._check_token(job.require_bulk().step_token)
        return job

    def renew_lease(self) -> None:
        with self.backends.begin_write() as tx:
            steps.renew_step(tx, self.lease, lease_s=self.backends.settings.lease_seconds)

    def release_lease(self, *, due_in_s: float | None) -> None:
        with self.backends.begin_write() as tx:
            steps.release_step(tx, self.lease, due_in_s=due_in_s)

    def _check_token(self, current_token: str | None) -> None:
        if current_token != self.lease.token or self._is_stopping():
            raise InterruptedStepError
