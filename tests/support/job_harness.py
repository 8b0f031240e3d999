"""The job tables without workers, so that a test controls the order of all operations."""

import hashlib
import io
import sqlite3
from contextlib import closing
from datetime import timedelta

import sqlalchemy as sa

from captiond_core.accounts import keys
from captiond_core.backends import Backends
from captiond_core.db import tables
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.jobs import caption_stage, fetch_stage, leases, lifecycle
from captiond_core.jobs import queries as job_queries
from captiond_core.jobs.fetch_stage import FetchResult
from captiond_core.jobs.submit import NewItem, Submission, accept_job, generate_job_id
from captiond_core.maintenance import cleanup, sweep
from captiond_core.results.cache import NewResult
from captiond_core.review import corrections
from captiond_core.schemas.items import Caption
from captiond_core.schemas.jobs import ImageRequest, JobFields
from captiond_core.schemas.search import ItemFilter
from captiond_core.search import queries as search_queries
from captiond_core.settings import Settings
from captiond_core.workers import registry
from captiond_migrations import migrate_database


def compute_sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def build_result(key, **fields):
    """Return a fake inference result whose caption is the image's hash."""
    caption = Caption(text=key.sha256, confidence=1, truncated=False)
    return NewResult(
        caption=caption, width=1, height=1, thumbnail=b"", decode_ms=1, inference_ms=1, **fields
    )


class JobHarness:
    """An image's content is its source string, and its caption is the hash of that content."""

    def __init__(self, home, **settings):
        self.settings = Settings(home=home, model="m", fetch_ahead_items=64, **settings)
        self.backends = Backends(self.settings)
        self.backends.notify_queue = lambda _: None  # there are no consumers
        migrate_database(self.backends.database, upgrade=True)
        self.set_caller("owner")
        self.backends.storage.check_availability()
        self.worker = registry.Worker(
            name="w", role="model", status="ready", model="m", revision="r", engine_build="c"
        )
        self._snapshot = None
        self.update_worker()

    def close(self):
        self.backends.database.close_connections()
        if self._snapshot is not None:
            self._snapshot.close()

    def save_snapshot(self):
        """Save the SQLite database for `restore_snapshot`, and disable fsync.

        The examples of a state machine can then share one harness, which avoids a migration and
        the compilation of every statement in each example.
        """
        engine = self.backends.database.engine
        engine.dispose()
        sa.event.listen(
            engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF")
        )
        self._snapshot = sqlite3.connect(":memory:")
        with closing(engine.raw_connection()) as connection:
            connection.driver_connection.backup(self._snapshot)

    def restore_snapshot(self):
        with closing(self.backends.database.engine.raw_connection()) as connection:
            self._snapshot.backup(connection.driver_connection)
        self.backends.storage.delete(self.list_object_keys())
        self.update_worker()

    def set_caller(self, owner):
        with self.backends.begin_write() as tx:
            keys.add_key(tx, owner, owner=owner, admin=False)
            self.caller = keys.get_key_caller(tx, owner)

    def update_worker(self, **changes):
        """Apply `changes` to the fake model worker and send its heartbeat."""
        vars(self.worker).update(changes)
        with self.backends.begin_write() as tx:
            registry.update_heartbeat(tx, self.worker)

    def submit_job(self, sources, *, interactive=False, **fields):
        """A source that contains a colon is a URL. Any other source is an upload's file name."""
        items = [
            NewItem.from_url(ImageRequest(url=source))
            if ":" in source
            else NewItem(source, object_key=f"uploads/{source}", sha256=compute_sha256(source))
            for source in sources
        ]
        submission = Submission(
            job_id=generate_job_id(),
            fields=JobFields(**fields),
            items=items,
            base_url="http://captiond",
            interactive=interactive,
        )
        return accept_job(self.backends, self.caller, submission)

    def claim_fetch(self):
        with self.backends.begin_write() as tx:
            return fetch_stage.claim_batch(tx, self.settings)

    def store_staged_object(self, lease, index=0):
        object_key = leases.build_staging_key(lease.token, index)
        self.backends.storage.put(object_key, io.BytesIO(b"staged"), durable=False)
        return object_key

    def list_staged_keys(self):
        """Return the keys of the staged objects that items refer to."""
        with self.backends.begin_read() as tx:
            object_keys = tx.execute(sa.select(tables.items.c.object_key)).scalars()
            return [key for key in object_keys if key and key.startswith("work/")]

    def has_lease(self, lease):
        with self.backends.begin_read() as tx:
            return tx.fetch_one(sa.select(tables.leases).filter_by(token=lease.token)) is not None

    def finish_fetch(self, lease, error=None):
        if error:
            results = [FetchResult(item, fetch_ms=1, error=error) for item in lease.items]
        else:
            object_key = self.store_staged_object(lease)
            results = [
                FetchResult(
                    item, fetch_ms=1, sha256=compute_sha256(item.source), object_key=object_key
                )
                for item in lease.items
            ]
        with self.backends.begin_write() as tx:
            fetch_stage.finish_batch(tx, lease, results)

    def claim_caption(self, seconds_per_image=0.25):
        with self.backends.begin_write() as tx:
            return caption_stage.claim_batch(
                tx, self.settings, seconds_per_image=seconds_per_image, max_batch_size=16
            )

    def finish_caption(self, lease, *, fail=False):
        caption_keys = self._build_caption_keys(lease).values()
        if fail:
            error = CaptiondError(ErrorCode.UNDECODABLE_IMAGE, "Corrupt.")
            self._record_results(lease, errors=dict.fromkeys(caption_keys, error))
        else:
            self._record_results(lease, results={key: build_result(key) for key in caption_keys})

    def record_read_failures(self, lease, failure=caption_stage.ReadFailure.MISSING):
        self._record_results(lease, read_failures=dict.fromkeys(lease.items, failure))

    def advance_time(self):
        """Expire every lease and backoff, make every retry due, and run the sweep."""
        with self.backends.begin_write() as tx:
            past_time = tx.now - timedelta(seconds=1)
            tx.execute(sa.update(tables.leases).values(expires_at=past_time))
            retry_update = sa.update(tables.items).where(tables.items.c.retry_at > past_time)
            tx.execute(retry_update.values(retry_at=past_time))
            tx.execute(sa.update(tables.host_backoffs).values(backoff_until=past_time))
            registry.update_heartbeat(tx, self.worker)
        sweep.run_sweep(self.backends)

    def backdate_host_failures(self, age):
        with self.backends.begin_write() as tx:
            tx.execute(sa.update(tables.host_backoffs).values(failing_since=tx.now - age))

    def apply_action(self, action, job_id, **options):
        """Call `lifecycle.ACTION_job`, such as `cancel_job` for the action "cancel"."""
        if action == "retry":
            options["settings"] = self.settings
        with self.backends.begin_write() as tx:
            getattr(lifecycle, f"{action}_job")(tx, self.caller, job_id, **options)

    def get_job(self, job_id):
        with self.backends.begin_read() as tx:
            return job_queries.get_job(tx, self.caller, job_id)

    def list_items(self, job_id):
        with self.backends.begin_read() as tx:
            return job_queries.list_items(tx, self.caller, job_id, limit=10**6).items

    def search_items(self, query=None, **filters):
        item_filter = ItemFilter(**{"q": query} | filters)
        pages = search_queries.iter_result_pages(self.backends, self.caller, item_filter)
        return [item for page in pages for item in page]

    def correct_caption(self, item_id, caption, **options):
        with self.backends.begin_write() as tx:
            return corrections.apply_correction(tx, self.caller, item_id, caption, **options)

    def run_cleanup(self):
        cleanup.run_cleanup(self.backends, lambda: False)

    def list_object_keys(self):
        list_objects = self.backends.storage.list_objects
        return sorted(key for prefix in ("uploads", "work") for key, _ in list_objects(prefix))

    def count_rows(self, table):
        with self.backends.begin_read() as tx:
            return tx.fetch_scalar(sa.select(sa.func.count()).select_from(table))

    def _build_caption_keys(self, lease):
        model_version_fields = {
            "revision": self.worker.revision,
            "engine_build": self.worker.engine_build,
        }
        return {item: item.build_caption_key(**model_version_fields) for item in lease.items}

    def _record_results(self, lease, **outcomes):
        outcomes = {"results": {}, "errors": {}, "read_failures": {}} | outcomes
        with self.backends.begin_write() as tx:
            caption_stage.record_results(tx, lease, self._build_caption_keys(lease), **outcomes)
