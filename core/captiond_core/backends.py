"""The database, storage and broker of one process."""

import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import sqlalchemy as sa
import structlog

from captiond_core.broker.celery_app import create_celery_app
from captiond_core.broker.publisher import TaskPublisher
from captiond_core.db.connection import Database, Transaction
from captiond_core.db.object_references import has_object_references
from captiond_core.db.tables import installation
from captiond_core.job_notifier import create_job_notifier
from captiond_core.settings import Settings
from captiond_core.storage import Storage, StorageError, open_storage
from captiond_core.telemetry import metrics

log = structlog.get_logger()

# The database or storage is unavailable or full. These errors are retried and fail no item.
TRANSIENT_ERRORS = (
    sa.exc.OperationalError,
    sa.exc.InterfaceError,
    sa.exc.InternalError,  # an idle-in-transaction timeout, or a standby after a failover
    sa.exc.TimeoutError,
    StorageError,
)
BACKEND_ERRORS = (*TRANSIENT_ERRORS, sa.exc.DatabaseError)  # includes a corrupt database

UPLOADS_PREFIX = "uploads"
STAGING_PREFIX = "work"
LISTINGS_PREFIX = "listings"
ORIGINALS_PREFIX = "originals"
PROBES_PREFIX = "probes"
ALL_PREFIXES = (UPLOADS_PREFIX, STAGING_PREFIX, LISTINGS_PREFIX, ORIGINALS_PREFIX, PROBES_PREFIX)


def format_error(error: BaseException) -> str:
    """Return the first message line of `error`, or of the driver error that it wraps."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]


def log_transient_error(error: BaseException) -> None:
    log.warning("The database or storage is unavailable", error=format_error(error))


class Backends:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = Database(settings)
        self.celery = create_celery_app(settings)
        self.begin_read = self.database.begin_read
        self.notify_queue = TaskPublisher(self.celery).notify_queue
        self.job_notifier = create_job_notifier(settings, self.database)

    @cached_property
    def storage(self) -> Storage:
        """Storage namespaced by installation id, isolating it from other databases' cleanup."""
        with self.begin_read() as tx:
            namespace = tx.fetch_scalar(sa.select(installation.c.id))
            create_missing = not _requires_existing_store(tx, self.settings)
        return open_storage(self.settings, namespace=namespace, create_missing=create_missing)

    @contextmanager
    def begin_write(self) -> Iterator[Transaction]:
        """Run a write transaction that saves its metric deltas and publishes its notifications."""
        with self.database.begin_write() as tx:
            yield tx
            metrics.save_deltas(tx)
            self.job_notifier.publish_before_commit(tx)
        for queue in tx.pending_notifications:
            self.notify_queue(queue)
        self.job_notifier.publish_after_commit(tx)

    def probe_storage(self) -> None:
        """Write, read and delete a probe object. Raise `StorageError` if any step fails."""
        key = f"{PROBES_PREFIX}/{secrets.token_hex(8)}"
        self.storage.put(key, io.BytesIO(b"probe"), durable=False)
        content = self.storage.get(key)
        self.storage.delete([key])
        if content != b"probe":
            raise StorageError("An object that was just written cannot be read back")


def _requires_existing_store(tx: Transaction, settings: Settings) -> bool:
    """Return whether rows reference objects. A missing store then means an unmounted volume."""
    # A backup omits staged objects and listings, so a restored home may have no objects/ at all.
    # A mount point or a symbolic link would still exist.
    has_store_path = bool(settings.storage_url) or os.path.lexists(settings.home / "objects")
    return has_object_references(tx, include_temporary=has_store_path)
