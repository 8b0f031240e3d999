"""The caption task, and the loaded model of the process that runs it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import lru_cache, partial

import structlog
from more_itertools import consume

from captiond_core import broker
from captiond_core.backends import Backends
from captiond_core.db.records import CaptionKey, ItemRecord
from captiond_core.errors import CaptiondError
from captiond_core.inference.backend import CaptionResult, InferenceRequest, Priority
from captiond_core.inference.captioner import Captioner
from captiond_core.inference.runner import Steps
from captiond_core.jobs import caption_stage
from captiond_core.jobs.leases import Lease
from captiond_core.results import cache
from captiond_core.results.cache import NewResult
from captiond_core.schemas.options import Options
from captiond_core.threads import suppress_transient_errors
from captiond_core.workers import registry
from captiond_worker import staging
from captiond_worker.heartbeat import Heartbeat
from captiond_worker.lease_renewal import keep_lease_alive
from captiond_worker.model_loading import load_model_with_retry
from captiond_worker.retry import run_transaction_with_retry

log = structlog.get_logger()

_INTERACTIVE_POLL_INTERVAL_S = 0.1
# The minimum inference time per lease, which amortizes its claim and commit transactions.
_MIN_LEASE_DURATION_S = 0.5
_MAX_FAST_MODEL_LEASE_ITEMS = 256


class ModelProcess:
    def __init__(self, backends: Backends, name: str) -> None:
        self._backends = backends
        self._captioner: Captioner | None = None
        self._worker = registry.Worker(
            name=name, role="model", status="loading", model=backends.settings.model
        )
        with suppress_transient_errors(), backends.begin_read() as tx:
            previous_record = registry.WorkerRegistry(tx).find_worker(name)
            # A worker that crashed while loading will probably crash again.
            if previous_record and previous_record.status == "failed":
                self._worker.status = "failed"
                self._worker.error = previous_record.error
        self.heartbeat = Heartbeat(backends, self._worker)
        # Load in the background, so that this thread can stop the worker during a long download.
        threading.Thread(target=self._load_model, daemon=True).start()

    def caption_batch(self) -> None:
        """Claim and process one lease, and serve interactive requests between its steps."""
        captioner = self._captioner
        seconds_per_image = self._worker.seconds_per_image
        if captioner is None or seconds_per_image is None:
            return  # `_load_model` notifies the queue when it finishes
        claim_lease = partial(self._claim_lease, captioner, seconds_per_image)
        lease = claim_lease(only_interactive=False)
        if lease is None:
            return
        with keep_lease_alive(self._backends, lease):
            started_at = polled_at = time.perf_counter()
            # Never preempt a one-item lease: an unrelated crash would be attributed to its item.
            is_preemptible = len(lease.items) > 1
            was_preempted = False
            processor = _LeaseProcessor(self._backends, captioner, lease, Priority.NORMAL)
            with closing(processor.run_steps()) as steps:
                for _ in steps:
                    is_poll_due = time.perf_counter() - polled_at >= _INTERACTIVE_POLL_INTERVAL_S
                    if is_preemptible and is_poll_due:
                        was_preempted |= self._serve_interactive_lease(captioner, claim_lease)
                        polled_at = time.perf_counter()
            duration_s = time.perf_counter() - started_at
            inference_count = len(processor.results)
            log.debug(
                "Lease finalized",
                item_count=len(lease.items),
                inference_count=inference_count,
                duration_s=duration_s,
            )
            if inference_count and not was_preempted:
                image_duration_s = duration_s / inference_count
                self._worker.seconds_per_image = (seconds_per_image + image_duration_s) / 2

    def _serve_interactive_lease(
        self, captioner: Captioner, claim_lease: Callable[..., Lease | None]
    ) -> bool:
        """Process a lease of queued interactive items, and return whether there was one."""
        # If the running batch cannot be preempted, another worker claims the items.
        if not captioner.backend.has_capacity(Priority.INTERACTIVE):
            return False
        lease = None
        with suppress_transient_errors():
            with self._backends.begin_read() as tx:
                has_queued_job = caption_stage.has_queued_interactive_job(tx)
            if has_queued_job and (lease := claim_lease(only_interactive=True)):
                with keep_lease_alive(self._backends, lease):
                    processor = _LeaseProcessor(
                        self._backends, captioner, lease, Priority.INTERACTIVE
                    )
                    consume(processor.run_steps())
        return lease is not None

    def _claim_lease(
        self, captioner: Captioner, seconds_per_image: float, *, only_interactive: bool
    ) -> Lease | None:
        item_count = min(
            int(_MIN_LEASE_DURATION_S / seconds_per_image), _MAX_FAST_MODEL_LEASE_ITEMS
        )
        with self._backends.begin_write() as tx:
            return caption_stage.claim_batch(
                tx,
                self._backends.settings,
                seconds_per_image=seconds_per_image,
                max_batch_size=max(captioner.backend.info.claim_size, item_count),
                only_interactive=only_interactive,
            )

    def _load_model(self) -> None:
        worker = self._worker
        captioner, worker.seconds_per_image = load_model_with_retry(
            self._backends.settings, on_failure=self._publish_load_error
        )
        backend_info = captioner.backend.info
        worker.revision = backend_info.revision
        worker.engine_build = backend_info.engine_build
        worker.device = backend_info.device
        worker.capabilities = captioner.backend.capabilities.to_entries()
        worker.status = "ready"
        worker.error = None
        self.heartbeat.send_heartbeat()
        # Set after the heartbeat, so that a crash in a batch is not reported as a load failure.
        self._captioner = captioner
        log.info(
            "The model is warm",
            model=worker.model,
            device=backend_info.device,
            engine_build=backend_info.engine_build,
        )
        self._backends.notify_queue(broker.get_caption_queue(self._backends.settings.model))

    def _publish_load_error(self, message: str) -> None:
        self._worker.error = message
        self._worker.status = "failed"
        self.heartbeat.send_heartbeat()


class _LeaseProcessor:
    """Captions the uncached items of one lease, and commits all of its items together."""

    def __init__(
        self, backends: Backends, captioner: Captioner, lease: Lease, priority: Priority
    ) -> None:
        self._backends = backends
        self._captioner = captioner
        self._lease = lease
        self._priority = priority
        backend_info = captioner.backend.info
        self._keys = {
            item: item.build_caption_key(
                revision=backend_info.revision, engine_build=backend_info.engine_build
            )
            for item in lease.items
        }
        self.results: dict[CaptionKey, NewResult] = {}
        self._errors: dict[CaptionKey, CaptiondError] = {}
        self._read_failures: dict[ItemRecord, caption_stage.ReadFailure] = {}

    def run_steps(self) -> Steps[None]:
        """Yield after each step of the backend, and commit after the last one."""
        with closing(self._captioner.run_requests(self._iter_requests())) as steps:
            for outcomes in steps:
                for key, outcome in outcomes:
                    if isinstance(outcome, CaptiondError):
                        self._errors[key] = outcome
                    else:
                        self.results[key] = _to_new_result(outcome)
                yield
        run_transaction_with_retry(
            self._backends,
            partial(
                caption_stage.record_results,
                lease=self._lease,
                keys=self._keys,
                results=self.results,
                errors=self._errors,
                read_failures=self._read_failures,
            ),
        )

    def _iter_requests(self) -> Iterator[tuple[CaptionKey, InferenceRequest]]:
        """Yield one request per distinct uncached key, reading images from storage on demand."""
        keys = self._keys
        with self._backends.begin_read() as tx:
            cached_keys = cache.find_caption_ids(
                tx, {key for item, key in keys.items() if not item.forced}
            )
        uncached_items = [
            item for item, key in keys.items() if item.forced or key not in cached_keys
        ]
        parse_options = lru_cache(Options.model_validate_json)
        requested_keys = set()
        for item, content in staging.load_images(self._backends, uncached_items):
            key = keys[item]
            if key in requested_keys:
                continue
            if isinstance(content, caption_stage.ReadFailure):
                self._read_failures[item] = content
                log.warning(f"An image is {content.name.lower()} in storage", key=item.object_key)
                continue
            requested_keys.add(key)
            options = parse_options(item.options)
            yield key, InferenceRequest(image=content, options=options, priority=self._priority)


def _to_new_result(result: CaptionResult) -> NewResult:
    image = result.image
    assert image is not None
    return NewResult(
        caption=result.caption,
        width=image.width,
        height=image.height,
        thumbnail=image.encode_thumbnail(),
        pixel_digest=image.pixel_digest,
        decode_ms=result.decode_ms,
        inference_ms=result.inference_ms,
        prompt_digest=result.options.get_prompt_digest(),
    )
