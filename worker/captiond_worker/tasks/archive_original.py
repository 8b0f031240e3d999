"""The task that copies a reviewed image's original into storage, for the training set."""

from contextlib import closing
from functools import partial

from captiond_core.backends import Backends
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.allowlist import PathAllowlist
from captiond_core.http.client import OutboundClient
from captiond_core.images import formats
from captiond_core.review import originals
from captiond_core.review.originals import ImageLocation
from captiond_core.storage.spool import Spool
from captiond_worker.retry import run_transaction_with_retry
from captiond_worker.tasks.fetch import fetch_source

_SUFFIXES = {"JPEG": ".jpg", "HEIF": ".heic", "JPEG2000": ".jp2"}


def archive_original(backends: Backends, client: OutboundClient) -> None:
    with backends.begin_write() as tx:
        original = originals.claim_pending_original(tx)
    if original is None:
        return
    last_error = CaptiondError(
        ErrorCode.UNREADABLE_FILE, "The image has no location that the service can read."
    )
    for location in original.locations:
        with closing(Spool(limit_bytes=backends.settings.max_image_bytes)) as spool:
            try:
                _read_location(backends, client, location, spool)
                if spool.sha256 != original.sha256:
                    raise CaptiondError(
                        ErrorCode.UNREADABLE_FILE, "The image has changed since it was captioned."
                    )
            except CaptiondError as error:
                last_error = error
                continue
            image_format = formats.detect_format(spool.rewind_file().read(formats.HEADER_BYTES))
            key = original.generate_object_key()
            backends.storage.put(key, spool.rewind_file(), durable=True)
        suffix = _SUFFIXES.get(image_format, f".{image_format.lower()}")
        run_transaction_with_retry(
            backends,
            partial(
                originals.record_archived_original, original=original, object_key=key, suffix=suffix
            ),
        )
        return
    run_transaction_with_retry(
        backends, lambda tx: originals.record_archive_failure(tx, original, last_error)
    )


def _read_location(
    backends: Backends, client: OutboundClient, location: ImageLocation, spool: Spool
) -> None:
    if location.upload_key is not None:
        spool.write(backends.storage.get(location.upload_key) or b"")
        return
    settings = backends.settings
    allowlist = None
    if location.roots is not None:
        allowlist = PathAllowlist([*location.roots, *settings.folder_roots], settings)
    coroutine = fetch_source(client, location.source, spool, settings, roots=allowlist)
    client.submit_coroutine(coroutine).result()
