"""A real directory and the real bulk steps, with the fetcher and the model faked."""

import hashlib
import os
import shutil
from itertools import count
from pathlib import Path

from captiond_core.accounts.keys import Caller
from captiond_core.bulk import queries as bulk_queries
from captiond_core.bulk.runner import run_next_step
from captiond_core.bulk.submit import accept_bulk_job
from captiond_core.errors import CaptiondError
from captiond_core.filesystem.allowlist import PathAllowlist
from captiond_core.filesystem.local import LocalFileSystem
from captiond_core.jobs import fetch_stage, steps
from captiond_core.jobs import queries as job_queries
from captiond_core.jobs.fetch_stage import FetchResult
from captiond_core.results import cache
from captiond_core.schemas.bulk import SourceRequest
from captiond_core.schemas.options import Options
from tests.support.job_harness import JobHarness, build_result, compute_sha256


def get_expected_caption(content):
    return compute_sha256(content)


class BulkHarness(JobHarness):
    """Image files are text: fake pixels, then optional `#` metadata. Captions are their SHA-256."""

    def __init__(self, base_directory, **settings):
        self.directory = base_directory / "photos"
        self.directory.mkdir()
        super().__init__(base_directory / "home", folder_roots=[str(self.directory)], **settings)
        self.caller = Caller(self.caller.owner_id, admin=True)
        self.inferred_names = []
        self.read_errors = {}  # by file name
        self.url_contents = {}  # by URL; by default, a URL's content is the URL itself
        self._pixel_digests = {}  # by the SHA-256 of the content
        self._mtimes = count(1_700_000_000)

    def restore_snapshot(self):
        super().restore_snapshot()
        shutil.rmtree(self.directory)
        self.directory.mkdir()

    def write_file(self, name, content=None):
        """Write a file whose modification time is later than that of every earlier file."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name if content is None else content)
        mtime = next(self._mtimes)
        os.utime(path, (mtime, mtime))
        return path

    def update_settings(self, **settings):
        self.settings = self.backends.settings = self.settings.model_copy(update=settings)

    def start_job(self, source=None, idempotency_key=None, **fields):
        request = SourceRequest(source=str(source or self.directory), **fields)
        return accept_bulk_job(
            self.backends,
            self.caller,
            request,
            base_url="http://x",
            idempotency_key=idempotency_key,
        )

    def run_step(self, is_stopping=lambda: False):
        """Run one bulk step. Return whether a step was due."""
        with self.backends.begin_read() as tx:
            is_due = steps.has_due_step(tx)
        run_next_step(self.backends, is_stopping)
        return is_due

    def fetch_batch(self):
        if lease := self.claim_fetch():
            results = [self._fetch_item(lease, item) for item in lease.items]
            with self.backends.begin_write() as tx:
                fetch_stage.finish_batch(tx, lease, results)
        return lease

    def caption_batch(self):
        if lease := self.claim_caption():
            caption_keys = self._build_caption_keys(lease)
            with self.backends.begin_read() as tx:
                cacheable_keys = {key for item, key in caption_keys.items() if not item.forced}
                cached_ids = cache.find_caption_ids(tx, cacheable_keys)
            uncached_items = {
                key: item for item, key in caption_keys.items() if key not in cached_ids
            }
            self.inferred_names += [Path(item.source).name for item in uncached_items.values()]
            results = {
                key: build_result(
                    key,
                    prompt_digest=Options.model_validate_json(item.options).get_prompt_digest(),
                    pixel_digest=self._pixel_digests.get(key.sha256, key.sha256),
                )
                for key, item in uncached_items.items()
            }
            self._record_results(lease, results=results)
        return lease

    def run_until_idle(self, job_id):
        while self.run_step() or self.fetch_batch() or self.caption_batch():
            pass
        return self.get_job(job_id)

    def run_job(self, source=None, **fields):
        self.inferred_names = []
        return self.run_until_idle(self.start_job(source, **fields))

    def list_source_items(self, job):
        with self.backends.begin_read() as tx:
            job_record = job_queries.get_job_record(tx, self.caller, job.id)
        pages = bulk_queries.iter_item_pages(self.backends.begin_read, job_record)
        return [item for page in pages for item in page]

    def get_captions(self, job):
        """Return the caption of each file in the job's source, by relative path."""
        return {
            str(Path(item.source).relative_to(self.directory)): item.caption
            for item in self.list_source_items(job)
        }

    def _fetch_item(self, lease, item):
        try:
            if error := self.read_errors.get(item.source.rpartition("/")[2]):
                raise error
            content = self.url_contents.get(item.source, item.source).encode()
            if item.source.startswith("/"):
                filesystem = LocalFileSystem(PathAllowlist(lease.roots, self.settings))
                with filesystem.open(item.source) as file:
                    content = file.read()
        except CaptiondError as error:
            return FetchResult(item, fetch_ms=1, error=error)
        sha256 = hashlib.sha256(content).hexdigest()
        self._pixel_digests[sha256] = hashlib.sha256(content.partition(b"#")[0]).hexdigest()
        object_key = self.store_staged_object(lease)
        return FetchResult(item, fetch_ms=1, sha256=sha256, object_key=object_key)
