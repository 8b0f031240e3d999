"""Creating a bulk job, or joining its source's unfinished job."""

import os
from typing import Any

import sqlalchemy as sa
import structlog

from captiond_core import paths
from captiond_core.accounts.keys import Caller
from captiond_core.backends import Backends
from captiond_core.bulk.keys import build_source_key
from captiond_core.db.connection import Transaction
from captiond_core.db.records import JobRecord
from captiond_core.db.tables import sources
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.allowlist import S3_SCHEME, PathAllowlist
from captiond_core.filesystem.local import build_missing_source_error
from captiond_core.ids import generate_id, hash_text
from captiond_core.jobs import lifecycle, submit
from captiond_core.jobs import state as job_state
from captiond_core.outputs.validation import validate_source_fields
from captiond_core.schemas.bulk import (
    BulkJobSpec,
    SourceProbe,
    SourceRequest,
    SourceType,
    StoredBulkJobSpec,
)
from captiond_core.schemas.jobs import JobStatus, Phase
from captiond_core.settings import Settings
from captiond_core.workers.registry import WorkerRegistry

log = structlog.get_logger()

# A request cannot join a job that differs in one of these fields. It may change the others.
_IMMUTABLE_FIELDS = ("include", "exclude", "url_column", "encoding", "limit")
_OUTPUT_FIELDS = ("sidecars", "output", "output_format")
# A scheduled job must keep these fields as its schedule set them.
_SCHEDULE_FIELDS = (*_OUTPUT_FIELDS, "webhook_url", "prune", "delete_corrections", "window")


def accept_bulk_job(
    backends: Backends,
    caller: Caller,
    request: SourceRequest,
    *,
    base_url: str,
    idempotency_key: str | None,
) -> str:
    """Return the id of the new, joined or replayed job."""
    settings = backends.settings
    if request.sender is None:
        locations, source_type = authorize_locations(
            request, caller, settings, probe=request.witness
        )
    elif request.sidecars or request.manifest:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST,
            "A client that uploads the source must write the outputs itself.",
            field="sender",
        )
    else:
        locations = {}
        source_type = request.sender.kind
    validate_source_fields(request, source_type)
    fields = request.model_dump(exclude_unset=True) | locations
    spec = build_stored_spec(fields, source_type, settings)
    job_row = submit.build_job_row(spec, settings, owner_id=caller.owner_id, base_url=base_url)
    job_row |= {
        "quota_exempt": caller.admin,
        "idempotency_key": idempotency_key,
        "request_sha256": _hash_request(request),
    }
    with backends.begin_write() as tx:
        WorkerRegistry(tx).validate_options(spec.options, default_model=settings.model)
        source_id = get_or_create_source(tx, caller.owner_id, spec)
        unfinished_job = lifecycle.lock_source(tx, source_id)
        if idempotency_key and submit.has_idempotency_key(tx, caller.owner_id, idempotency_key):
            return submit.get_replayed_job_id(tx, job_row)
        if unfinished_job is not None and not spec.dry_run:
            if not spec.restart:
                _join_job(tx, unfinished_job, spec, job_row)
                return unfinished_job.id
            lifecycle.abort_job(tx, unfinished_job, JobStatus.CANCELLED)
        return create_bulk_job(tx, job_row, spec, source_id)


def _hash_request(request: SourceRequest) -> str:
    """Hash `request`, omitting newer fields if unset, so that earlier versions' digests match."""
    unset_fields = {"encoding", "delete_corrections"} - request.model_fields_set
    return hash_text(request.model_dump_json(exclude=unset_fields)).hex()


def authorize_locations(
    spec: BulkJobSpec, caller: Caller, settings: Settings, *, probe: SourceProbe | None = None
) -> tuple[dict[str, str], SourceType]:
    """Check access to `source` and `output`. Return them resolved, and the source type."""
    if not caller.admin:
        raise CaptiondError(
            ErrorCode.FORBIDDEN,
            "Only an admin key may use the server's directories and buckets.",
            field="source",
        )
    allowlist = PathAllowlist(settings.folder_roots, settings)
    locations = {}
    for field, location in (("source", spec.source), ("output", spec.output)):
        try:
            if location:
                locations[field] = allowlist.resolve_allowed_location(location)
        except CaptiondError as error:
            raise CaptiondError(error.code, error.message, field=field) from None
    if probe is not None and not _has_probe_file(probe, allowlist):
        raise CaptiondError(
            ErrorCode.FORBIDDEN,
            "The server has a different directory at that path.",
            field="source",
        )
    source = locations["source"]
    if source.startswith(S3_SCHEME):
        return locations, "list" if paths.get_suffix(source) in paths.LIST_SUFFIXES else "folder"
    path = paths.unescape_path(source)
    if not os.path.exists(path):  # noqa: PTH110
        raise build_missing_source_error(spec.source, field="source")
    return locations, "folder" if os.path.isdir(path) else "list"  # noqa: PTH112


def _has_probe_file(probe: SourceProbe, allowlist: PathAllowlist) -> bool:
    try:
        path = paths.unescape_path(allowlist.resolve_allowed_location(probe.source))
        return os.path.getsize(path) == probe.size  # noqa: PTH202
    except (OSError, CaptiondError):
        return False


def build_stored_spec(
    fields: dict[str, Any], source_type: SourceType, settings: Settings
) -> StoredBulkJobSpec:
    requested_model = fields.get("options", {}).get("model")
    is_model_explicit = bool(requested_model) or "model" in settings.model_fields_set
    roots = [] if fields.get("sender") else PathAllowlist(settings.folder_roots, settings).locations
    return StoredBulkJobSpec(
        **fields, source_type=source_type, roots=roots, is_model_explicit=is_model_explicit
    )


def get_or_create_source(tx: Transaction, owner_id: int, spec: StoredBulkJobSpec) -> str:
    key = build_source_key(spec, spec.source)
    insert = tx.build_insert(sources).values(
        id=generate_id("src"),
        owner_id=owner_id,
        key=key,
        location=spec.source,
        hostname=spec.sender.machine if spec.sender else None,
        mounts=[],
    )
    tx.execute(insert.on_conflict_do_nothing())
    return str(tx.fetch_scalar(sa.select(sources.c.id).filter_by(owner_id=owner_id, key=key)))


def create_bulk_job(
    tx: Transaction, job_row: dict[str, Any], spec: StoredBulkJobSpec, source_id: str
) -> str:
    """Insert a job for a locked source, and return its id."""
    bulk_values = {
        "source_id": source_id,
        "spec": spec.model_dump(mode="json"),
        "uploaded": spec.is_uploaded,
        "report": {},
    }
    job = submit.insert_job(tx, job_row | bulk_values)
    if job is None:
        return submit.get_replayed_job_id(tx, job_row)
    job_state.enter_phase(tx, job.id, _get_initial_phase(spec))
    lifecycle.apply_time_window(tx, job.id)
    log.info("Job accepted", job_id=job.id, source_id=source_id)
    return job.id


def _get_initial_phase(spec: StoredBulkJobSpec) -> Phase:
    return Phase.LISTING if spec.sender else Phase.SCANNING


def _join_job(
    tx: Transaction, job: JobRecord, spec: StoredBulkJobSpec, job_row: dict[str, Any]
) -> None:
    """Merge `spec` into the unfinished `job` and rescan, because files may have been added."""
    bulk = job.require_bulk()
    old_spec = bulk.spec.model_dump(mode="json")
    requested_spec = spec.model_dump(mode="json")
    conflicts = [name for name in _IMMUTABLE_FIELDS if requested_spec[name] != old_spec[name]]
    if job_row["options"] != job.options:
        conflicts.append("options")
    if spec.force and not bulk.spec.force:
        conflicts.append("force")

    webhook_values = {}
    if bulk.schedule_id:
        new_spec = old_spec
        conflicts += [
            name
            for name in _SCHEDULE_FIELDS
            if requested_spec[name] and requested_spec[name] != old_spec[name]
        ]
    else:
        new_spec = _merge_specs(old_spec, spec)
        if spec.webhook_url:
            webhook_values = {name: job_row[name] for name in ("webhook_url", "webhook_events")}
    if conflicts:
        raise CaptiondError(
            ErrorCode.SOURCE_BUSY,
            f"This source's job {job.id} is unfinished, with other {' and '.join(conflicts)}. "
            "Repeat its request to join it, or cancel it with --restart.",
            field="source",
        )

    is_unchanged = new_spec == old_spec and not (spec.sender or webhook_values)
    if bulk.phase == Phase.SCANNING and is_unchanged:
        return  # restarting the scan on every request could starve it
    job_state.enter_phase(tx, job.id, _get_initial_phase(spec), spec=new_spec, **webhook_values)
    if any(new_spec[name] != old_spec[name] for name in ("window", "timezone")):
        lifecycle.apply_time_window(tx, job.id)


def _merge_specs(old_spec: dict[str, Any], spec: StoredBulkJobSpec) -> dict[str, Any]:
    """Override `old_spec` with `spec`, but keep the outputs that `spec` does not set."""
    overridden_fields = {"prune", "delete_corrections", "window", "timezone"}
    if spec.sidecars:
        overridden_fields.add("sidecars")
    if spec.manifest:
        overridden_fields |= {"output", "output_format"}
    inherits_output = any(
        old_spec[name] for name in _OUTPUT_FIELDS if name not in overridden_fields
    )
    return {
        **old_spec,
        **spec.model_dump(mode="json", include=overridden_fields),
        "overwrite": spec.overwrite and (old_spec["overwrite"] or not inherits_output),
        "roots": sorted({*old_spec["roots"], *spec.roots}),
    }
