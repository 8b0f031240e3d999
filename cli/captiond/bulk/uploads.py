"""Uploads the files of a bulk job whose source the server cannot read."""

from captiond.client.uploads import UploadApi
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.allowlist import PathAllowlist
from captiond_core.filesystem.walk import read_image
from captiond_core.schemas.jobs import Job

_FILES_PER_REQUEST = 64
_BYTES_PER_REQUEST = 2**24


class Uploader:
    def __init__(self, api: UploadApi, allowlist: PathAllowlist, *, limit_bytes: int) -> None:
        self._api = api
        self._allowlist = allowlist
        self._limit_bytes = limit_bytes
        self._next_index = 0

    def upload_batch(self, job: Job) -> bool:
        """Upload the next files that `job` is waiting for. Return whether there were any."""
        if not job.counts.pending:
            return False
        items = self._api.list_waiting_items(
            job.id, start_index=self._next_index, limit=_FILES_PER_REQUEST
        )
        # An empty page resets the cursor: an item whose staged object was lost is uploaded again.
        self._next_index = 0
        contents_by_index = {}
        for item in items:
            self._next_index = item.index + 1
            try:
                contents_by_index[item.index] = self._read_file(item.source)
            except CaptiondError as error:
                self._api.report_unreadable_file(job.id, item.index, error)
            if sum(map(len, contents_by_index.values())) > _BYTES_PER_REQUEST:
                break
        if contents_by_index:
            self._api.upload_files(job.id, contents_by_index)
        return bool(items)

    def _read_file(self, source: str) -> bytes:
        try:
            self._allowlist.resolve_allowed_location(source)  # `source` is untrusted server input
        except CaptiondError as error:
            raise CaptiondError(ErrorCode.UNREADABLE_FILE, error.message) from None
        return read_image(source, limit_bytes=self._limit_bytes)
