"""A typed client for the HTTP API."""

import math
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Self, Unpack

from captiond.client.connection import Connection, build_path, drop_none_values
from captiond.client.multipart import File, MultipartBody, Url, is_file
from captiond.client.params import SubmitSourceParams
from captiond.client.schedules import Schedules
from captiond.client.webhooks import Webhooks
from captiond_core.schemas.bulk import Source, SourceList
from captiond_core.schemas.health import Health
from captiond_core.schemas.items import CaptionResponse, ExportFormat, Item, ItemPage, ItemStatus
from captiond_core.schemas.jobs import Job, JobPage
from captiond_core.schemas.models import Model, ModelList

_MAX_LONG_POLL_S = 30


class Client:
    """A client for one captiond server.

    `url` and `api_key` default to `CAPTIOND_URL` and `CAPTIOND_API_KEY`, and then to the local
    server and its admin key. During an outage, idempotent requests are retried for `retry_for_s`.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, retry_for_s: float = 90
    ) -> None:
        self._connection = Connection(url, api_key, retry_for_s)
        self.schedules = Schedules(self._connection)
        self.url = self._connection.url
        self.webhooks = Webhooks(self._connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(
        self,
        images: Iterable[Url | File],
        *,
        options: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        webhook_url: str | None = None,
        webhook_events: Sequence[str] | None = None,
        idempotency_key: str | None = None,
    ) -> Job:
        """Submit a job. Each image is a URL (a string, or a dict with `url`), a path or bytes."""
        fields = drop_none_values(
            options=options,
            metadata=metadata,
            webhook_url=webhook_url,
            webhook_events=webhook_events,
        )
        if isinstance(images, str | bytes | Mapping):
            raise TypeError("`images` must be a list of images, even for a single image.")
        images = list(images)
        headers = _build_idempotency_header(idempotency_key)
        request_options: dict[str, Any] = {"json": {"images": images, **fields}, "headers": headers}
        if any(map(is_file, images)):
            request_options = MultipartBody("files", images, fields).to_request_options(**headers)
        return self._connection.request_model(
            Job, "POST", "/v1/jobs", idempotent=True, **request_options
        )

    def submit_source(
        self,
        source: str | os.PathLike[str],
        *,
        idempotency_key: str | None = None,
        **params: Unpack[SubmitSourceParams],
    ) -> Job:
        """Start a bulk job for a directory, S3 prefix or URL list that the server can read."""
        body = {"source": os.fspath(source), **params}
        headers = _build_idempotency_header(idempotency_key)
        return self._connection.request_model(
            Job, "POST", "/v1/jobs", idempotent=True, json=body, headers=headers
        )

    def caption(
        self, image: File | str, *, options: Mapping[str, Any] | None = None
    ) -> CaptionResponse:
        """Caption one file synchronously, with priority over queued jobs."""
        file = Path(image) if isinstance(image, str) else image
        body = MultipartBody("image", [file], drop_none_values(options=options))
        return self._connection.request_model(
            CaptionResponse, "POST", "/v1/captions", **body.to_request_options()
        )

    def job(self, job_id: str, *, wait_s: int = 0) -> Job:
        return self._connection.request_model(
            Job, "GET", build_path("jobs", job_id), headers={"Prefer": f"wait={wait_s}"}
        )

    def wait(self, job_id: str, *, timeout_s: float = math.inf) -> Job:
        """Return the job once it has finished. Raise `TimeoutError` after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while True:
            remaining_s = max(0, deadline - time.monotonic())
            job = self.job(job_id, wait_s=math.ceil(min(remaining_s, _MAX_LONG_POLL_S)))
            if job.is_finished:
                return job
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{job_id} still has {job.counts.pending} items pending.")

    def jobs(self, *, status: str | None = None) -> Iterator[Job]:
        """Yield jobs, newest first."""
        for page in self._connection.iter_pages(JobPage, "/v1/jobs", status=status):
            yield from page.jobs

    def items(self, job_id: str, *, status: str | None = None) -> Iterator[Item]:
        """Yield the job's items in submission order."""
        for page in self._connection.iter_pages(
            ItemPage, build_path("jobs", job_id, "items"), status=status
        ):
            yield from page.items

    def results(self, job_id: str) -> Iterator[Item]:
        """Yield each item in order as soon as it has finished, until the job has finished."""
        next_index = 0
        job = self.job(job_id)
        while True:
            for items in iter_finished_pages(self._connection, job_id, start_index=next_index):
                next_index = items[-1].index + 1
                yield from items
            if job.is_finished:
                return
            job = self.job(job_id, wait_s=1)

    def contents(self, job_id: str) -> Iterator[Item]:
        """Yield the export as items. For a bulk job, this covers every image in its source."""
        partial_line = b""
        for chunk in self.export(job_id):
            *lines, partial_line = (partial_line + chunk).split(b"\n")
            yield from map(Item.model_validate_json, lines)

    def export(self, job_id: str, form: ExportFormat = "jsonl") -> Iterator[bytes]:
        path = build_path("jobs", job_id, "export")
        with self._connection.stream_response("GET", path, params={"format": form}) as response:
            yield from response.iter_bytes()

    def cancel(self, job_id: str) -> Job:
        path = build_path("jobs", job_id, "cancel")
        return self._connection.request_model(Job, "POST", path, idempotent=True)

    def pause(self, job_id: str) -> Job:
        path = build_path("jobs", job_id, "pause")
        return self._connection.request_model(Job, "POST", path, idempotent=True)

    def resume(self, job_id: str) -> Job:
        return self._connection.request_model(Job, "POST", build_path("jobs", job_id, "resume"))

    def retry(self, job_id: str) -> Job:
        return self._connection.request_model(Job, "POST", build_path("jobs", job_id, "retry"))

    def delete(self, job_id: str, *, delete_corrections: bool = False) -> None:
        self._connection.delete_resource(
            build_path("jobs", job_id), delete_corrections=delete_corrections
        )

    def search(self, q: str | None = None, **filters: Any) -> Iterator[Item]:
        """Yield results from all jobs, newest first. `filters` are those of `GET /v1/items`."""
        for page in self._connection.iter_pages(ItemPage, build_path("items"), q=q, **filters):
            yield from page.items

    def correct(
        self, item_id: str, caption: str | None, *, expected_caption: str | None = None
    ) -> Item:
        """`caption=None` restores the model's caption. A stale `expected_caption` raises a 409."""
        body = {"caption": caption, **drop_none_values(expected_caption=expected_caption)}
        return self._connection.request_model(
            Item, "PATCH", build_path("items", item_id), json=body, idempotent=True
        )

    def training_set(self) -> Iterator[bytes]:
        """Yield the chunks of a ZIP archive of the reviewed captions and their images."""
        with self._connection.stream_response(
            "GET", build_path("items", "training-set")
        ) as response:
            yield from response.iter_bytes()

    def sources(self) -> list[Source]:
        return self._connection.request_model(SourceList, "GET", build_path("sources")).sources

    def forget_source(self, source_id: str, *, delete_corrections: bool = False) -> None:
        self._connection.delete_resource(
            build_path("sources", source_id), delete_corrections=delete_corrections
        )

    def health(self) -> Health:
        return self._connection.request_model(Health, "GET", "/healthz")

    def models(self) -> list[Model]:
        return self._connection.request_model(ModelList, "GET", "/v1/models").models


def get_connection(client: Client) -> Connection:
    """Return the connection of `client`, for the undocumented routes of `captiond bulk`."""
    return client._connection


def iter_finished_pages(
    connection: Connection, job_id: str, *, start_index: int
) -> Iterator[list[Item]]:
    """Yield pages of items from `start_index` up to the first pending item."""
    path = build_path("jobs", job_id, "items")
    for page in connection.iter_pages(ItemPage, path, cursor=str(start_index)):
        items = list(takewhile(lambda item: item.status is not ItemStatus.PENDING, page.items))
        if items:
            yield items
        if len(items) < len(page.items):
            return


def _build_idempotency_header(idempotency_key: str | None) -> dict[str, str]:
    """Generate a key if `idempotency_key` is None, so that the request is safe to retry."""
    return {"Idempotency-Key": idempotency_key or secrets.token_hex(16)}
