"""One run of `captiond bulk`: submits or joins the job, uploads files and writes local outputs."""

import os
import socket
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from more_itertools import chunked

from captiond.bulk.uploads import Uploader
from captiond.client import ApiError, Client
from captiond.client.client import get_connection, iter_finished_pages
from captiond.client.uploads import ApiDigestStore, UploadApi, spool_listing
from captiond.console import escape_unprintable, print_stderr
from captiond.progress import open_progress_bar
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.allowlist import S3_SCHEME, PathAllowlist
from captiond_core.filesystem.local import build_missing_source_error
from captiond_core.filesystem.presence import is_source_missing
from captiond_core.outputs.factory import OutputWriters
from captiond_core.outputs.sidecars import SidecarWriter
from captiond_core.outputs.validation import validate_source_fields
from captiond_core.paths import unescape_path
from captiond_core.schemas.bulk import MAX_MISSING_SOURCES, BulkJobSpec, SourceRequest, SourceType
from captiond_core.schemas.items import Item
from captiond_core.schemas.jobs import Job, JobStatus, Phase, SidecarReport
from captiond_core.settings import Settings
from captiond_core.sources.base import open_source

if TYPE_CHECKING:
    from captiond.bulk.embedded_workers import EmbeddedWorkers

_ITEMS_PER_PAGE = 1000
_SCAN_POLL_INTERVAL_S = 0.1
_SIDECAR_WRITER_TTL_S = 30  # `SidecarWriter` caches directory listings
_MANIFEST_FIELDS = ("output", "output_format")


class BulkRun:
    def __init__(
        self,
        client: Client,
        workers: "EmbeddedWorkers | None",
        settings: Settings,
        request: SourceRequest,
        *,
        upload: bool,
        detach: bool,
    ) -> None:
        self._client = client
        self._connection = get_connection(client)
        self._workers = workers
        self._settings = settings
        self._request = request
        self._upload = upload
        self._detach = detach
        self._allowlist = PathAllowlist(get_allowed_roots(request, settings), settings)
        self._local_spec = BulkJobSpec(source=request.source)  # the outputs this process writes
        self._uploader: Uploader | None = None
        self._sidecar_writer: SidecarWriter | None = None
        self._sidecar_writer_expires_at = 0.0
        self._former_sources: list[str] = []
        self.cached_count = 0
        self.sidecar_report: SidecarReport | None = None

    def submit_job(self) -> Job:
        """Submit the source by path if the server can read it, and otherwise as an upload."""
        source = self._request.source
        path = unescape_path(source)
        if source.startswith(S3_SCHEME) or not os.path.exists(path):  # noqa: PTH110
            return self._submit_server_source(exists_locally=False)
        source_type: SourceType = "folder" if os.path.isdir(path) else "list"  # noqa: PTH112
        prefers_server_read = source_type == "folder" or (self._detach and self._request.manifest)
        upload_reason = None
        if prefers_server_read and not self._upload:
            try:
                return self._submit_server_source(exists_locally=True)
            except ApiError as error:
                if error.field != "source" or error.code == ErrorCode.SOURCE_BUSY:
                    raise
                upload_reason = error.reason
        job = self._submit_upload(source_type)
        if upload_reason and not self._request.dry_run:
            print_stderr(f"Uploading new and changed files. {upload_reason}")
        return job

    def follow_job(self, job: Job, *, print_captions: bool) -> Job:
        """Return the job once it has finished or, if detaching, once all files are uploaded."""
        next_index = 0
        previous_counts = None
        with open_progress_bar() as update_progress:
            while True:
                worker_status = self._workers.reconcile_workers(job) if self._workers else None
                has_uploaded = self._uploader is not None and self._uploader.upload_batch(job)
                is_uploading = has_uploaded or (self._uploader is not None and _is_scanning(job))
                if self._detach and not is_uploading:
                    return job
                self._former_sources = job.bulk.former_sources if job.bulk else []
                if not self._detach and (job.counts != previous_counts or job.is_finished):
                    pages = iter_finished_pages(self._connection, job.id, start_index=next_index)
                    for items in pages:
                        next_index = items[-1].index + 1
                        self._report_items(items, print_captions=print_captions)
                        self._write_sidecars(items)
                if job.is_finished:
                    return job
                previous_counts = job.counts
                finished_count = job.counts.total - job.counts.pending
                status_message = worker_status or _describe_phase(job)
                update_progress(finished_count, job.counts.total, status_message)
                job = self._poll_job(job, has_uploaded=has_uploaded)

    def write_outputs(self, job: Job) -> None:
        """Write the local outputs for every image in the source, including unchanged files."""
        writers = self._create_output_writers()
        if self._uploader and job.counts.total:
            writers.check_source_available("folder")
        if sidecar_writer := writers.create_sidecar_writer():
            report = (self.sidecar_report or SidecarReport()).copy_write_counts()
            self.sidecar_report = sidecar_writer.write_items(self._client.contents(job.id), report)
        if (manifest_writer := writers.manifest_writer) is not None:
            self._connection.call_with_retry(
                lambda: manifest_writer.write(
                    chunked(self._client.contents(job.id), _ITEMS_PER_PAGE)
                )
            )
            for message in manifest_writer.warnings:
                print_stderr(escape_unprintable(message))

    def _poll_job(self, job: Job, *, has_uploaded: bool) -> Job:
        if _is_scanning(job):  # no long poll: workers or uploads start as soon as the scan ends
            time.sleep(_SCAN_POLL_INTERVAL_S)
        return self._client.job(job.id, wait_s=0 if has_uploaded or _is_scanning(job) else 1)

    def _submit_server_source(self, *, exists_locally: bool) -> Job:
        request = self._request
        fields = request.model_dump(mode="json", exclude_unset=True)
        if exists_locally and (probe := self._build_source_probe()):
            fields["witness"] = probe
        if request.manifest is not None:
            location, output_format = request.manifest
            is_remote_imagefolder = output_format == "imagefolder" and not exists_locally
            if not (self._detach or is_remote_imagefolder or location.startswith(S3_SCHEME)):
                self._move_fields_to_local_spec(fields, *_MANIFEST_FIELDS)
                if (manifest_writer := self._create_output_writers().manifest_writer) is not None:
                    manifest_writer.check_write_access()
        try:
            return self._client.submit_source(**fields)
        except ApiError as error:
            is_missing = not exists_locally and not request.source.startswith(S3_SCHEME)
            if is_missing and error.field == "source" and error.code == ErrorCode.FORBIDDEN:
                raise build_missing_source_error(request.source) from None
            raise

    def _submit_upload(self, source_type: SourceType) -> Job:
        request = self._request
        validate_source_fields(request, source_type)
        if self._detach and (request.sidecars or request.manifest):
            raise CaptiondError(
                ErrorCode.INVALID_REQUEST,
                "The server cannot read this source, so only this command can write its outputs.",
                field="--detach",
            )
        fields = request.model_dump(mode="json", exclude_unset=True)
        self._move_fields_to_local_spec(fields, "sidecars", *_MANIFEST_FIELDS)
        upload_api = UploadApi(self._connection)
        if source_type == "folder":
            limit_bytes = self._settings.max_image_bytes
            self._uploader = Uploader(upload_api, self._allowlist, limit_bytes=limit_bytes)
        hostname = socket.gethostname().encode("ascii", "replace").decode()
        missing_source_ids = self._find_missing_source_ids(hostname)
        sender = {
            "machine": hostname,
            "kind": source_type,
            "missing_source_ids": missing_source_ids,
        }
        # Scan before submitting, so that a scan error creates no job.
        entries = open_source(request, source_type, self._allowlist).scan()
        with spool_listing(self._create_output_writers().check_entries(entries)) as listing_file:
            job = self._client.submit_source(**fields, sender=sender)
            upload_api.upload_listing(job.id, listing_file)
        return self._client.job(job.id)

    def _find_missing_source_ids(self, hostname: str) -> list[str]:
        """Return the ids of this host's missing sources, for the server's rename detection."""
        return [
            source.id
            for source in self._client.sources()
            if source.machine == hostname and is_source_missing(source.source)
        ][-MAX_MISSING_SOURCES:]

    def _move_fields_to_local_spec(self, fields: dict[str, Any], *field_names: str) -> None:
        """Move `field_names` from `fields` to `_local_spec`: this process writes those outputs."""
        local_fields = {name: fields.pop(name) for name in field_names if name in fields}
        self._local_spec = BulkJobSpec(
            source=self._request.source, overwrite=self._request.overwrite, **local_fields
        )

    def _create_output_writers(self) -> OutputWriters:
        digest_store = ApiDigestStore(self._connection)
        return OutputWriters(self._local_spec, self._allowlist, digest_store, self._former_sources)

    def _build_source_probe(self) -> dict[str, Any] | None:
        """Return one file's path and size, which the server compares with its own filesystem."""
        source = self._request.source
        if (path := Path(unescape_path(source))).is_file():
            return {"source": source, "size": path.stat().st_size}
        for entry in open_source(self._request, "folder", self._allowlist).scan():
            if entry.fingerprint:
                return {"source": entry.source, "size": int(entry.fingerprint.split()[0])}
        return None

    def _write_sidecars(self, items: list[Item]) -> None:
        if time.monotonic() > self._sidecar_writer_expires_at:
            self._sidecar_writer = self._create_output_writers().create_sidecar_writer()
            self._sidecar_writer_expires_at = time.monotonic() + _SIDECAR_WRITER_TTL_S
        if self._sidecar_writer is not None:
            self.sidecar_report = self._sidecar_writer.write_items(items, self.sidecar_report)

    def _report_items(self, items: list[Item], *, print_captions: bool) -> None:
        for item in items:
            self.cached_count += item.cached
            if item.error is not None:
                print_stderr(f"{escape_unprintable(item.source)}: {item.error.message}")
            elif print_captions and item.caption is not None:
                print(f"{escape_unprintable(item.source)}\t{item.caption}")
        sys.stdout.flush()


def get_allowed_roots(request: BulkJobSpec, settings: Settings) -> tuple[str, ...]:
    """Return `settings.folder_roots`, and the source and output named on the command line."""
    roots = (*settings.folder_roots, request.source)
    return (*roots, request.manifest[0]) if request.manifest else roots


def _is_scanning(job: Job) -> bool:
    return job.bulk is not None and job.bulk.phase in {Phase.LISTING, Phase.SCANNING}


def _describe_phase(job: Job) -> str:
    if job.bulk is not None and _is_scanning(job) and job.status is not JobStatus.PAUSED:
        return job.waiting_reason or f"Scanning: {job.bulk.scan.found:,} images so far."
    is_writing = job.bulk is not None and job.bulk.phase is Phase.WRITING
    return job.waiting_reason or ("Writing outputs." if is_writing else "")
