"""Worker heartbeats, which are the service's only source of information about models."""

import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Literal

import sqlalchemy as sa

from captiond_core.db.connection import Transaction
from captiond_core.db.tables import workers
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.schemas.capabilities import SMOLVLM_CAPABILITIES, ModelCapabilities
from captiond_core.schemas.models import Model, ModelVersion
from captiond_core.schemas.options import Options
from captiond_core.settings import DEFAULT_MODEL

HEARTBEAT_INTERVAL_S = 5
_HEARTBEAT_TIMEOUT = timedelta(seconds=3 * HEARTBEAT_INTERVAL_S)
_SUPERSEDED_WORKER_RETENTION = timedelta(minutes=5)
_LATEST_WORKER_RETENTION = timedelta(days=7)
_SELECT_NEWEST_FIRST = sa.select(workers).order_by(workers.c.seen_at.desc())

Role = Literal["model", "io", "beat"]
Status = Literal["ready", "loading", "failed", "offline"]
_STATUS_PRIORITY: Sequence[Status] = ("ready", "loading", "failed", "offline")


@dataclass(kw_only=True)
class Worker:
    name: str
    role: Role
    status: Status
    host: str = field(default_factory=socket.gethostname)
    storage_url: str | None = None
    model: str | None = None
    device: str = "cpu"
    revision: str | None = None
    engine_build: str | None = None
    capabilities: list[str] = field(default_factory=list)  # from `ModelCapabilities.to_entries`
    seconds_per_image: float | None = None
    error: str | None = None


def update_heartbeat(tx: Transaction, worker: Worker) -> None:
    values = {**asdict(worker), "seen_at": tx.now}
    insert_statement = tx.build_insert(workers).values(values)
    if worker.model and not worker.capabilities:  # keep `capabilities` during a model reload
        is_same_model = workers.c.model == worker.model
        values["capabilities"] = sa.case(
            (is_same_model, workers.c.capabilities), else_=insert_statement.excluded.capabilities
        )
    tx.execute(insert_statement.on_conflict_do_update(index_elements=["name"], set_=values))


def delete_worker(tx: Transaction, name: str) -> None:
    tx.execute(sa.delete(workers).where(workers.c.name == name))


def prune_stale_workers(tx: Transaction) -> None:
    """Delete stale rows. The latest per role and model is retained longer, for job validation."""
    newer_workers = workers.alias()
    is_superseded = sa.exists().where(
        newer_workers.c.role == workers.c.role,
        newer_workers.c.model.is_not_distinct_from(workers.c.model),
        newer_workers.c.seen_at > workers.c.seen_at,
    )
    is_stale = workers.c.seen_at < tx.now - _SUPERSEDED_WORKER_RETENTION
    is_expired = workers.c.seen_at < tx.now - _LATEST_WORKER_RETENTION
    tx.execute(sa.delete(workers).where((is_stale & is_superseded) | is_expired))


def get_ready_versions(tx: Transaction) -> list[ModelVersion]:
    """Return the distinct model versions that ready workers have loaded."""
    query = sa.select(workers.c.model, workers.c.revision, workers.c.engine_build).where(
        workers.c.status == "ready", workers.c.seen_at >= tx.now - _HEARTBEAT_TIMEOUT
    )
    return [ModelVersion(*row) for row in tx.fetch_all(query.distinct())]


def mark_worker_offline(tx: Transaction, name: str) -> None:
    tx.execute(sa.update(workers).where(workers.c.name == name).values(status="offline"))


def format_model_version(model: str, revision: str) -> str:
    return f"{model}@{revision[:12]}"


class WorkerRegistry:
    """A snapshot of the `workers` table, newest heartbeat first."""

    def __init__(self, tx: Transaction) -> None:
        self._workers: list[Worker] = []
        self.beat_age: timedelta | None = None
        for row in tx.fetch_all(_SELECT_NEWEST_FIRST):
            values = row._asdict()
            if row.role == "beat" and self.beat_age is None:
                self.beat_age = tx.now - row.seen_at
            if values.pop("seen_at") < tx.now - _HEARTBEAT_TIMEOUT:
                values["status"] = "offline"
            self._workers.append(Worker(**values))

    def find_worker(self, name: str) -> Worker | None:
        return next((worker for worker in self._workers if worker.name == name), None)

    def get_live_workers(self, role: Role) -> list[Worker]:
        return [
            worker for worker in self._workers if worker.role == role and worker.status != "offline"
        ]

    def get_ready_workers(self, model: str) -> list[Worker]:
        return [
            worker for worker in self._workers if worker.model == model and worker.status == "ready"
        ]

    def get_model_names(self, default_model: str) -> list[str]:
        return sorted({default_model, *(worker.model for worker in self._workers if worker.model)})

    def get_capabilities(self, model: str) -> ModelCapabilities:
        return ModelCapabilities.from_entries(self._get_capability_entries(model))

    def validate_options(self, options: Options, *, default_model: str) -> None:
        """Raise if no recent worker has the requested model, or it does not support `options`."""
        model = options.model or default_model
        model_names = self.get_model_names(default_model)
        if model not in model_names:
            raise CaptiondError(
                ErrorCode.INVALID_REQUEST,
                f"No worker has the model {model!r}. Available models: {', '.join(model_names)}. "
                "Run `captiond models add` on the server to add another.",
                field="options.model",
            )
        if entries := self._get_capability_entries(model):
            ModelCapabilities.from_entries(entries).validate_options(options, model=model)

    def describe_model(self, model: str, *, default_model: str) -> Model:
        worker = self._get_most_available_worker(model)
        ready_workers = self.get_ready_workers(model)
        return Model(
            name=model,
            default=model == default_model,
            status=worker.status,
            version=worker.revision and format_model_version(model, worker.revision),
            recipe=worker.engine_build,
            options=self._get_capability_entries(model),
            devices=sorted(ready_worker.device for ready_worker in ready_workers),
            workers=len(ready_workers),
            error=worker.error,
        )

    def get_unavailable_reason(self, model: str) -> str | None:
        worker = self._get_most_available_worker(model)
        if worker.status == "loading":
            return f"The model {model} is loading; a first start also downloads it."
        if worker.status == "offline":
            return f"No worker is running the model {model}."
        return worker.error if worker.status == "failed" else None

    def get_images_per_second(self, model: str) -> float:
        return sum(
            1 / worker.seconds_per_image
            for worker in self.get_ready_workers(model)
            if worker.seconds_per_image
        )

    def get_last_seconds_per_image(self, model: str) -> float | None:
        """Return the inverse throughput of `model`, or else its latest `seconds_per_image`."""
        if images_per_second := self.get_images_per_second(model):
            return 1 / images_per_second
        latencies_s = (
            worker.seconds_per_image for worker in self._workers if worker.model == model
        )
        return next(filter(None, latencies_s), None)

    def _get_capability_entries(self, model: str) -> list[str]:
        """Return an empty list for a non-default model that no worker has loaded yet."""
        for worker in self._workers:
            if worker.model == model and worker.capabilities:
                return worker.capabilities
        return SMOLVLM_CAPABILITIES.to_entries() if model == DEFAULT_MODEL else []

    def _get_most_available_worker(self, model: str) -> Worker:
        return min(
            (worker for worker in self._workers if worker.model == model),
            key=lambda worker: _STATUS_PRIORITY.index(worker.status),
            default=Worker(name="", role="model", status="offline"),
        )
