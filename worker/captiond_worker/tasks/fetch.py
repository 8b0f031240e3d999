"""The fetch task, which copies the URLs or files of one lease into storage."""

import asyncio
import threading
import time
from collections import deque
from concurrent.futures import wait
from functools import cached_property, partial
from itertools import count

from captiond_core import threads
from captiond_core.backends import TRANSIENT_ERRORS, Backends
from captiond_core.db.records import ItemRecord
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.allowlist import PathAllowlist
from captiond_core.filesystem.base import get_filesystem
from captiond_core.http.client import OutboundClient
from captiond_core.http.download import download_image, enforce_fetch_timeout
from captiond_core.jobs import fetch_stage, host_backoff, leases
from captiond_core.jobs.fetch_stage import FetchResult
from captiond_core.jobs.leases import Lease
from captiond_core.settings import Settings
from captiond_core.storage.spool import Spool
from captiond_worker import staging
from captiond_worker.lease_renewal import keep_lease_alive
from captiond_worker.retry import run_transaction_with_retry

_CHUNK_BYTES = 2**20
# Results are committed at intervals, so that one slow URL does not delay the completed ones.
_RECORD_INTERVAL_S = 0.5
_SLOW_START_RECORD_INTERVAL_S = 0.25  # shorter: a model worker is idle at the start of a job
_TIME_SLICE_S = 2  # a large lease then releases its unstarted items, for fairness across jobs


class Fetcher:
    def __init__(
        self, backends: Backends, client: OutboundClient, stop_event: threading.Event
    ) -> None:
        self._backends = backends
        self._client = client
        self._stop_event = stop_event
        self._waiter_lock = threading.Lock()
        self._claim_lock = threading.Lock()

    def fetch_batch(self) -> None:
        if lease := self._claim_batch():
            with keep_lease_alive(self._backends, lease):
                _FetchBatch(self._backends, self._client, lease).fetch_and_record_items(
                    self._stop_event
                )

    def _claim_batch(self) -> Lease | None:
        """Claim a lease. Return None if another thread is already waiting for `_claim_lock`."""
        if not self._waiter_lock.acquire(blocking=False):
            return None
        with self._claim_lock:
            self._waiter_lock.release()
            with self._backends.begin_write() as tx:
                return fetch_stage.claim_batch(tx, self._backends.settings)


class _FetchBatch:
    """Fetches on the client's event loop, while the task's thread stores and records results."""

    def __init__(self, backends: Backends, client: OutboundClient, lease: Lease) -> None:
        self.backends = backends
        self.client = client
        self.lease = lease
        self.staging_keys = map(partial(leases.build_staging_key, lease.token), count())
        self.pending_items = deque(lease.items)
        self.spools: list[Spool] = []
        self.unrecorded_results: deque[tuple[FetchResult, Spool]] = deque()
        self.can_leave_slow_start = False

    def fetch_and_record_items(self, stop_event: threading.Event) -> None:
        future = self.client.submit_coroutine(self.fetch_items())
        interval_s = (
            _SLOW_START_RECORD_INTERVAL_S if self.lease.in_slow_start else _RECORD_INTERVAL_S
        )
        try:
            while not wait([future], interval_s).done:
                if stop_event.is_set() or not self.record_results():
                    break
                if self.lease.in_slow_start:
                    with self.backends.begin_read() as tx:
                        self.can_leave_slow_start = fetch_stage.can_leave_slow_start(tx, self.lease)
            if not future.cancel():
                future.result()  # re-raises a transient error
            finish_batch = partial(
                fetch_stage.finish_batch, lease=self.lease, results=self.store_results()
            )
            run_transaction_with_retry(self.backends, finish_batch)
        finally:
            future.cancel()
            for spool in self.spools:
                spool.close()

    def record_results(self) -> bool:
        """Commit the completed items. Return False if the job was cancelled or deleted."""
        if results := self.store_results():
            return run_transaction_with_retry(
                self.backends,
                partial(fetch_stage.record_results, lease=self.lease, results=results),
            )
        with self.backends.begin_read() as tx:
            return bool(leases.get_held_item_ids(tx, self.lease))

    def store_results(self) -> list[FetchResult]:
        fetched_results = [
            self.unrecorded_results.popleft() for _ in range(len(self.unrecorded_results))
        ]
        downloads = [(result, spool) for result, spool in fetched_results if not result.error]
        failures = [result for result, _ in fetched_results if result.error]
        return failures + staging.store_images(self.backends, downloads, self.staging_keys)

    async def fetch_items(self) -> None:
        deadline = time.monotonic() + _TIME_SLICE_S
        tasks = [
            asyncio.create_task(self.fetch_pending_items(deadline))
            for _ in range(self.lease.max_connections)
        ]
        try:
            await asyncio.gather(*tasks)
        finally:  # not a TaskGroup, which would wrap a transient error in an ExceptionGroup
            for task in tasks:
                task.cancel()

    async def fetch_pending_items(self, deadline: float) -> None:
        while self.pending_items:
            item = self.pending_items.popleft()
            spool = Spool(limit_bytes=self.backends.settings.max_image_bytes)
            self.spools.append(spool)
            result = await self.fetch_item(item, spool)
            self.unrecorded_results.append((result, spool))
            is_past_deadline = (
                len(self.spools) >= fetch_stage.BATCH_SIZE and time.monotonic() > deadline
            )
            if is_past_deadline or self.can_leave_slow_start or result.is_host_busy:
                self.pending_items.clear()

    @cached_property
    def allowlist(self) -> PathAllowlist:
        return PathAllowlist(self.lease.roots, self.backends.settings)

    async def fetch_item(self, item: ItemRecord, spool: Spool) -> FetchResult:
        start_time = time.perf_counter()
        sha256 = error = None
        try:
            roots = None if host_backoff.is_web_host(item.host) else self.allowlist
            await fetch_source(self.client, item.source, spool, self.backends.settings, roots=roots)
            sha256 = spool.sha256
        except CaptiondError as fetch_error:
            error = fetch_error
        except TRANSIENT_ERRORS:
            raise
        except Exception as unexpected_error:  # a crashed batch would retry the URL indefinitely
            error_type = type(unexpected_error).__name__  # its message may contain the URL
            error = CaptiondError(
                ErrorCode.CONNECTION_FAILED, f"Fetching from {item.host} failed ({error_type})."
            )
        if error:
            spool.close()
        fetch_ms = (time.perf_counter() - start_time) * 1000
        return FetchResult(item, fetch_ms, sha256, error, final_url=spool.final_url)


async def fetch_source(
    client: OutboundClient,
    source: str,
    spool: Spool,
    settings: Settings,
    *,
    roots: PathAllowlist | None,
) -> None:
    """Write `source` to `spool`: a file or object under `roots`, or a URL if `roots` is None."""
    async with enforce_fetch_timeout(settings):
        if roots is None:
            await download_image(client, source, spool, settings)
        else:  # on a daemon thread, because a read from a stale mount can block indefinitely
            await asyncio.wrap_future(
                threads.run_in_thread(partial(_read_file, source, roots, spool))
            )


def _read_file(source: str, allowlist: PathAllowlist, spool: Spool) -> None:
    with get_filesystem(source, allowlist).open(source) as file:
        while chunk := file.read(_CHUNK_BYTES):
            spool.write(chunk)
    spool.validate_format()
