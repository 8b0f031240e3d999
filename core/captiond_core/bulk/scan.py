"""Comparison of a source's entries with its rows in `files`. Unchanged rows are not written."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import sqlalchemy as sa
from more_itertools import chunked

from captiond_core.bulk.keys import build_file_key
from captiond_core.bulk.step_lease import Step
from captiond_core.db import batch as db_batch
from captiond_core.db.connection import Row, Transaction
from captiond_core.db.pagination import iter_pages
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import captions, files, sources
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.entries import Entry
from captiond_core.ids import hash_text
from captiond_core.jobs import references
from captiond_core.jobs import state as job_state
from captiond_core.results import index
from captiond_core.results.source_files import CacheReusePolicy
from captiond_core.schemas.jobs import ScanReport
from captiond_core.schemas.options import Options
from captiond_core.workers import registry

_BATCH_SIZE = 2000
_ID_PAGE_SIZE = 20_000
_REPORT_INTERVAL_S = 1
_MAX_SKIP_REASONS = 30  # bounds the report, because a client's listing is untrusted
# By source type, the errors that an unchanged entry would cause again. Others may not recur: a URL
# can return different bytes, and a size limit can be raised.
_PERMANENT_ERRORS = {
    "folder": {ErrorCode.EMPTY_FILE, ErrorCode.UNSUPPORTED_FORMAT, ErrorCode.UNDECODABLE_IMAGE},
    "list": {ErrorCode.INVALID_URL},
}
_FILES_BY_KEY = (
    sa.select(
        *files.c["key", "id", "fingerprint", "rank", "context", "row_options", "is_missing"],
        *files.c["job_id", "needs_item", "is_result_current", "is_caption_stale"],
        *files.c["model", "is_model_explicit", "options", "error_code"],
        captions.c.revision,
    )
    .outerjoin_from(files, captions)
    .where(
        files.c.source_id == sa.bindparam("source_id"),
        files.c.key.in_(sa.bindparam("keys", expanding=True)),
    )
)


def build_options_key(job: JobRecord, context: str | None, row_options: str | None) -> str:
    """Return the cache key of `job.options`, overridden by `context` and `row_options`."""
    overrides = json.loads(row_options) if row_options else {}
    if context:
        overrides["context"] = context
    return Options(**job.options | overrides).get_cache_key()


def _dump_row_options(entry: Entry) -> str | None:
    return None if entry.options is None else entry.options.model_dump_json(exclude_unset=True)


class SourceScanner:
    """Sets `needs_item` on the files that the step's job must caption, and `is_missing`."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._job = step.job
        self._spec = step.spec
        self._source_id = step.bulk.source_id
        self._job_options_key = build_options_key(step.job, None, None)
        self._report = ScanReport()
        self._skipped_count = 0
        self._last_report_time = time.monotonic()
        self._row_occurrences: Counter[bytes] = Counter()
        self._outdated_file_ids: list[int] = []  # changed after this job created their item
        self._restored_file_ids: list[int] = []  # previously missing
        self._recovered_file_ids: list[int] = []  # failed, but with a reusable stored caption
        self._unlisted_directories: list[str] = []
        self._mounts: set[str] = set()
        with step.begin_read() as tx:
            versions = registry.get_ready_versions(tx)
            self._reuse_policy = CacheReusePolicy.from_job(step.job, versions)
            id_query = sa.select(files.c.id).filter_by(source_id=self._source_id).limit(1)
            self._min_id = tx.fetch_scalar(id_query.order_by(files.c.id)) or 0
            self._max_id = tx.fetch_scalar(id_query.order_by(files.c.id.desc())) or 0
            self._previous_mounts, self._former_locations = tx.execute(
                sa.select(*sources.c["mounts", "former_locations"]).filter_by(id=self._source_id)
            ).one()
        self._visited_flags = bytearray(self._max_id - self._min_id + 1)  # index: id - `_min_id`

    def compare_entries(self, entries: Iterable[Entry]) -> None:
        """Update `files` from `entries`. Raise if they contain no image."""
        for batch in chunked(entries, _BATCH_SIZE):
            image_entries = {}
            for entry in batch:
                if entry.entry_type == "image":
                    if entry.options is not None:
                        self._check_row_model(entry, entry.options.model)
                    image_entries[self._build_key(entry)] = entry
                else:
                    self._record_non_image(entry)
            self._compare_batch(image_entries)
        if not self._report.found:
            self._save_report()
            raise self._build_empty_source_error()

    def mark_missing_files(self) -> None:
        """Set `is_missing` on files that `compare_entries` did not visit, and save the report."""
        absent_mounts = self._report_absent_mounts()
        for file_ids in self._iter_missing_ids([*self._unlisted_directories, *absent_mounts]):
            self._report.gone += len(file_ids)
            if not self._spec.dry_run:
                with self._step.begin_write() as (tx, _):
                    update = sa.update(files).where(files.c.id.in_(file_ids))
                    tx.execute(update.values(is_missing=True))
                    index.set_results_hidden(tx, file_ids, hidden=True)
        self._save_report(final_mounts=sorted({*self._mounts, *absent_mounts}))

    def _record_non_image(self, entry: Entry) -> None:
        if entry.note:
            self._report.add_warning(entry.source, entry.note)
        if entry.entry_type == "mount":
            self._mounts.add(entry.source)
        elif entry.entry_type == "unlisted":
            self._report.unlisted_folders += 1
            self._unlisted_directories.append(entry.source)
        elif entry.entry_type == "skipped":
            self._skipped_count += 1
            skip_counts = self._report.skipped_by_reason
            reason = entry.skip_reason or "other"
            if reason in skip_counts or len(skip_counts) < _MAX_SKIP_REASONS:
                skip_counts[reason] = skip_counts.get(reason, 0) + 1

    def _check_row_model(self, entry: Entry, model: str | None) -> None:
        if model is not None and model not in self._job.models:
            raise CaptiondError(
                ErrorCode.INVALID_LIST,
                f"{self._spec.source}: Image {entry.rank + 1} sets options.model to {model!r}, but "
                f"a bulk job runs one model, here {self._job.models[0]!r}. Split the list by "
                "model and pass --model, or submit it to POST /v1/jobs.",
            )

    def _build_key(self, entry: Entry) -> bytes:
        if self._spec.source_type == "folder":
            return build_file_key(entry.source)
        row_digest = hash_text(f"{entry.custom_id!r} {entry.source}")
        self._row_occurrences[row_digest] += 1  # duplicate rows become separate items
        return hash_text(f"{row_digest.hex()} {self._row_occurrences[row_digest]}")

    def _compare_batch(self, entries_by_key: dict[bytes, Entry]) -> None:
        with self._step.begin_read() as tx:
            rows = tx.fetch_all(_FILES_BY_KEY, source_id=self._source_id, keys=list(entries_by_key))
        rows_by_key = {row[0]: row for row in rows}
        self._report.found += len(entries_by_key)
        new_rows = []
        changes = {}
        for key, entry in entries_by_key.items():
            if (row := rows_by_key.get(key)) is None:
                self._report.new += 1
                key_values = {"key": key, "source": entry.source, "custom_id": entry.custom_id}
                new_rows.append(
                    key_values | self._build_values(entry, needs_item=True, is_result_current=False)
                )
            elif values := self._compare_file(entry, row):
                changes[row.id] = values
        if (new_rows or changes or self._recovered_file_ids) and not self._spec.dry_run:
            with self._step.begin_write() as (tx, _):
                self._store_batch(tx, new_rows, changes)
        if time.monotonic() - self._last_report_time > _REPORT_INTERVAL_S:
            self._save_report()

    def _compare_file(self, entry: Entry, row: Row) -> dict[str, Any] | None:
        """Count a stored file in the report. Return its new column values, or None if unchanged."""
        # Unpacked by position: attribute access on a Row is slow, and this runs for every file.
        _, file_id, fingerprint, rank, context, row_options, was_missing, *state_values = row
        job_id, did_need_item, was_current, is_caption_stale, *result_values = state_values
        model, is_model_explicit, options_key, error_code, revision = result_values
        report = self._report
        overrides = (entry.context, _dump_row_options(entry))
        is_same_request = overrides == (context, row_options)
        if file_id <= self._max_id:
            self._visited_flags[file_id - self._min_id] = True
        if was_missing:
            self._restored_file_ids.append(file_id)
        if job_id == self._job.id and not did_need_item:  # an earlier scan created the item
            if fingerprint == entry.fingerprint and is_same_request:
                report.redone += 1
                values = self._build_values(entry, needs_item=False, is_result_current=was_current)
                return values | {"job_id": job_id} if was_missing or rank != entry.rank else None
            self._outdated_file_ids.append(file_id)

        is_current = was_current and fingerprint == entry.fingerprint
        expected_options_key = self._job_options_key
        if any(overrides):
            expected_options_key = build_options_key(self._job, *overrides)
        needs_item = False
        if not is_current and model is None and error_code is None:
            report.new += 1
            needs_item = True
        elif not is_current:
            report.changed += 1
            needs_item = True
        elif (
            options_key == expected_options_key
            and not (is_caption_stale or self._spec.force)
            and self._reuse_policy.can_reuse(model, is_model_explicit, revision)
        ):
            report.unchanged += 1
            if error_code:
                self._recovered_file_ids.append(file_id)
        elif error_code in _PERMANENT_ERRORS[self._spec.source_type] and not self._spec.force:
            report.failed_before += 1
        else:
            report.redone += 1
            needs_item = True
        if needs_item or was_missing or did_need_item or rank != entry.rank or not is_same_request:
            return self._build_values(entry, needs_item=needs_item, is_result_current=is_current)
        return None

    def _build_values(
        self, entry: Entry, *, needs_item: bool, is_result_current: bool
    ) -> dict[str, Any]:
        return {
            "fingerprint": entry.fingerprint,
            "rank": entry.rank,
            "context": entry.context,
            "row_options": _dump_row_options(entry),
            "is_missing": False,
            "job_id": self._job.id if needs_item else None,
            "needs_item": needs_item,
            "is_result_current": is_result_current,
        }

    def _store_batch(
        self, tx: Transaction, new_rows: list[dict[str, Any]], changes: dict[int, dict[str, Any]]
    ) -> None:
        if self._outdated_file_ids:
            references.detach_files(tx, self._job.id, self._outdated_file_ids)
            self._outdated_file_ids = []
        if self._restored_file_ids:
            index.set_results_hidden(tx, self._restored_file_ids, hidden=False)
            self._restored_file_ids = []
        if self._recovered_file_ids:
            update = sa.update(files).where(files.c.id.in_(self._recovered_file_ids))
            tx.execute(update.values(error_code=None, error_message=None))
            self._recovered_file_ids = []
        db_batch.insert_rows(tx, files, new_rows, common_values={"source_id": self._source_id})
        db_batch.update_rows(tx, files, changes)

    def _report_absent_mounts(self) -> list[str]:
        """Return the mount points that are now unmounted, whose files must not count as missing."""
        if self._spec.force:
            return []
        absent_mounts = sorted(set(self._previous_mounts) - self._mounts)
        for mount_point in absent_mounts:
            if not self._spec.glob_filter.is_excluded(mount_point):
                self._report.add_warning(
                    mount_point, "The volume is no longer mounted, so its files are kept."
                )
        return absent_mounts

    def _iter_missing_ids(self, unscanned_directories: list[str]) -> Iterator[list[int]]:
        """Yield batches of ids of the stored files that the scan covered but did not find."""
        glob_filter = self._spec.glob_filter
        unscanned_prefixes = tuple(f"{directory}/" for directory in unscanned_directories)
        id_query = sa.select(files.c.id).where(
            files.c.source_id == self._source_id, ~files.c.is_missing, files.c.id <= self._max_id
        )
        pages = iter_pages(
            self._step.begin_read, id_query, order_by=[files.c.id], page_size=_ID_PAGE_SIZE
        )
        for page in pages:
            unvisited_ids = [
                file_id for (file_id,) in page if not self._visited_flags[file_id - self._min_id]
            ]
            query = sa.select(files.c.id, files.c.source).where(files.c.id.in_(unvisited_ids))
            with self._step.begin_read() as tx:
                rows = tx.fetch_all(query)
            missing_ids = [
                file_id
                for file_id, location in rows
                if glob_filter.matches(location) and not location.startswith(unscanned_prefixes)
            ]
            if missing_ids:
                yield missing_ids

    def _save_report(self, final_mounts: list[str] | None = None) -> None:
        """Store the report. With `final_mounts`, also mark the source as scanned."""
        with self._step.begin_write() as (tx, job):
            report = job.require_bulk().report | {
                "scan": self._report.model_dump(),
                "former_sources": self._former_locations,
            }
            job_state.update_job(tx, job.id, report=report, skipped=self._skipped_count)
            if final_mounts is not None and not self._spec.dry_run:
                update = sa.update(sources).filter_by(id=self._source_id)
                tx.execute(update.values(mounts=final_mounts, scanned_at=tx.now))
        self._last_report_time = time.monotonic()

    def _build_empty_source_error(self) -> CaptiondError:
        source = self._spec.source
        if source in self._unlisted_directories:
            return CaptiondError(ErrorCode.SOURCE_UNAVAILABLE, self._report.notes[0])
        reason = "is empty. Is its volume mounted?"
        if self._skipped_count:
            reason = f"has no images to caption ({self._skipped_count:,} entries skipped)."
        return CaptiondError(ErrorCode.SOURCE_EMPTY, f"{source} {reason} Nothing was removed.")
