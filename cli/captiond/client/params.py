"""Keyword arguments of bulk jobs and schedules, for type checkers. The server validates them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from captiond_core.schemas.bulk import OutputFormat


class BulkJobParams(TypedDict, total=False):
    include: Sequence[str]
    exclude: Sequence[str]
    url_column: str | Sequence[str]
    encoding: str
    options: Mapping[str, Any]
    sidecars: bool | Mapping[str, str]
    output: str
    output_format: OutputFormat
    overwrite: bool
    prune: bool
    delete_corrections: bool
    window: str
    timezone: str
    metadata: Mapping[str, Any]
    webhook_url: str
    webhook_events: Sequence[str]


class SubmitSourceParams(BulkJobParams, total=False):
    dry_run: bool
    limit: int
    force: bool
    restart: bool
    sender: Mapping[str, Any]
    witness: Mapping[str, Any]
