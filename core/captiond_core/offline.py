"""Captions files in the calling process, without a server."""

import hashlib
import json
import pickle
import sqlite3
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import closing

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.entries import Entry
from captiond_core.filesystem.walk import read_image
from captiond_core.inference.backend import CaptionResult
from captiond_core.inference.captioner import Captioner
from captiond_core.schemas.base import ErrorInfo
from captiond_core.schemas.items import Caption, Item, ItemStatus
from captiond_core.schemas.options import Options

# Bounds the duplicates and unreadable files that are buffered behind an incomplete batch.
_MAX_WAITING_ITEMS = 2048


class FileList:
    """The image entries of a directory walk, spooled to disk to keep memory use constant."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._spool = tempfile.TemporaryFile("w+", encoding="ascii")  # noqa: SIM115 - see close()
        self.count = 0
        self.skip_counts: Counter[str] = Counter()
        for entry in entries:
            if entry.entry_type in {"image", "unlisted"}:
                self._spool.write(json.dumps([entry.source, entry.entry_type, entry.note]) + "\n")
                self.count += 1
            elif entry.skip_reason:
                self.skip_counts[entry.skip_reason] += 1

    def __iter__(self) -> Iterator[Entry]:
        self._spool.seek(0)
        for source, entry_type, note in map(json.loads, self._spool):
            yield Entry(source, entry_type, note=note)

    def close(self) -> None:
        self._spool.close()


def caption_files(captioner: Captioner, files: Iterable[Entry], options: Options) -> Iterator[Item]:
    """Yield an item for each file, in order. Identical files are captioned once."""
    captioner.validate_options(options)
    with closing(_OutcomeStore()) as outcomes:
        queue = _ItemQueue(captioner, files, outcomes)
        while not queue.is_exhausted:
            for (item, digest), result in captioner.caption_images(
                (key, content, options) for key, content in queue.read_new_files()
            ):
                queue.record_result(item, digest, result)
                yield from queue.pop_finished_items()
            yield from queue.pop_finished_items()


class _OutcomeStore:
    """Outcomes by file digest, in a temporary database that SQLite pages out to disk."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE outcomes (digest BLOB PRIMARY KEY, outcome BLOB)")

    def reserve_digest(self, digest: bytes) -> bool:
        """Insert a row for `digest`, and return False if it already had one."""
        insert_statement = "INSERT OR IGNORE INTO outcomes VALUES (?, NULL)"
        return self._database.execute(insert_statement, [digest]).rowcount == 1

    def save_outcome(self, digest: bytes, outcome: Caption | ErrorInfo) -> None:
        update_statement = "UPDATE outcomes SET outcome = ? WHERE digest = ?"
        self._database.execute(update_statement, [pickle.dumps(outcome), digest])

    def get_outcome(self, digest: bytes) -> Caption | ErrorInfo | None:
        """Return the outcome for `digest`, or None while its inference is in progress."""
        query = "SELECT outcome FROM outcomes WHERE digest = ?"
        [pickled_outcome] = self._database.execute(query, [digest]).fetchone()
        return None if pickled_outcome is None else pickle.loads(pickled_outcome)

    def close(self) -> None:
        self._database.close()


class _ItemQueue:
    """Items in input order, each with its file digest or its read error."""

    def __init__(
        self, captioner: Captioner, files: Iterable[Entry], outcomes: _OutcomeStore
    ) -> None:
        self._settings = captioner.settings
        self._files = enumerate(files)
        self._outcomes = outcomes
        self._waiting_items: deque[tuple[Item, bytes | ErrorInfo]] = deque()
        self.is_exhausted = False

    def read_new_files(self) -> Iterator[tuple[tuple[Item, bytes], bytes]]:
        """Yield the bytes of files with a new digest, until `_MAX_WAITING_ITEMS` are waiting."""
        while len(self._waiting_items) < _MAX_WAITING_ITEMS:
            index, entry = next(self._files, (0, None))
            if entry is None:
                self.is_exhausted = True
                return
            item = Item(
                id=str(index),
                index=index,
                source=entry.source,
                status=ItemStatus.SUCCEEDED,
                model=self._settings.model,
            )
            started_at = time.perf_counter()
            try:
                if entry.entry_type == "unlisted":
                    raise CaptiondError(ErrorCode.UNREADABLE_FILE, entry.note or "")
                content = read_image(entry.source, limit_bytes=self._settings.max_image_bytes)
            except CaptiondError as error:
                self._waiting_items.append(
                    (item, ErrorInfo(code=error.code, message=error.message))
                )
                continue
            digest = hashlib.sha256(content).digest()
            self._waiting_items.append((item, digest))
            item.timings_ms.fetch = round((time.perf_counter() - started_at) * 1000, 1)
            if self._outcomes.reserve_digest(digest):
                yield (item, digest), content

    def record_result(
        self, item: Item, digest: bytes, result: CaptionResult | CaptiondError
    ) -> None:
        if isinstance(result, CaptiondError):
            self._outcomes.save_outcome(digest, ErrorInfo(code=result.code, message=result.message))
        else:
            self._outcomes.save_outcome(digest, result.caption)
            item.timings_ms.decode = round(result.decode_ms, 1)
            item.timings_ms.inference = round(result.inference_ms, 1)

    def pop_finished_items(self) -> Iterator[Item]:
        while self._waiting_items:
            item, digest_or_error = self._waiting_items[0]
            outcome = (
                self._outcomes.get_outcome(digest_or_error)
                if isinstance(digest_or_error, bytes)
                else digest_or_error
            )
            if outcome is None:
                return
            self._waiting_items.popleft()
            timings = item.timings_ms
            timings.total = round(sum(filter(None, vars(timings).values())), 1)
            if isinstance(outcome, ErrorInfo):
                item.status = ItemStatus.FAILED
                item.error = outcome
            else:
                item.caption = outcome.text
                item.confidence = outcome.confidence
                item.truncated = outcome.truncated
                item.cached = timings.inference is None
                if details := outcome.details:
                    item.candidates = details.candidates
                    item.trace = details.trace
            yield item
