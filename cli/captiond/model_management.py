"""Listing, downloading, registering and removing models, for `captiond models`."""

import time
from contextlib import suppress

from captiond.client import ApiError
from captiond.console import escape_unprintable, print_stderr, print_table
from captiond.context import find_server_client
from captiond_core import model_registry
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.schemas.models import Model
from captiond_core.settings import Settings

_DISCOVERY_TIMEOUT_S = 10
_LOAD_TIMEOUT_S = 120
_POLL_INTERVAL_S = 0.3


def print_models(settings: Settings) -> None:
    registered_sources = model_registry.open_registered_models(settings).read_entries()
    pinned_revisions = model_registry.open_pinned_revisions(settings).read_entries()
    served_models = _get_served_models(settings)
    default_name = _get_default_model_name(served_models, settings)
    pulled_sources = [
        source for source in pinned_revisions if source not in registered_sources.values()
    ]
    rows = []
    for name in dict.fromkeys([default_name, *registered_sources, *served_models, *pulled_sources]):
        model = served_models.get(name)
        source = registered_sources.get(name, "")
        revision = pinned_revisions.get(source or name, "")
        if model and model.version:
            revision = model.version.rpartition("@")[2]
        label = f"{name} (default)" if name == default_name else name
        status = _describe_status(name, source, model, settings)
        if not model_registry.find_model_directory(source):
            source = source.partition("@")[0]
        rows.append([escape_unprintable(label), status, revision[:12], escape_unprintable(source)])
    print_table(["NAME", "STATUS", "REVISION", "SOURCE"], rows)
    for model in served_models.values():
        if model.error:
            print_stderr(model.error)


def pull_model(name: str, settings: Settings) -> str:
    """Return the downloaded revision. `name` may be a CLIP model, for `captiond evaluate`."""
    source = model_registry.resolve_source(name, settings)
    return _download_and_verify_model(source, settings, allow_clip=True)


def add_model(source: str, requested_name: str | None, settings: Settings) -> None:
    """Register the model, print its name, and wait for a running server to load it."""
    registered_models = model_registry.open_registered_models(settings)
    directory = model_registry.find_model_directory(source)
    repository = source.partition("@")[0]
    name = requested_name or (directory.resolve().name if directory else repository)
    if requested_name or directory:
        model_registry.validate_model_name(name)
    existing_source = registered_models.get(name)
    if directory and not requested_name and existing_source not in {None, str(directory.resolve())}:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST,
            f"{name} is already registered for {existing_source}. "
            "Pass --name to replace it or to use another name.",
        )
    revision = _download_and_verify_model(source, settings)
    pinned_source = str(directory.resolve()) if directory else f"{repository}@{revision}"
    if not directory:
        model_registry.open_pinned_revisions(settings).put(pinned_source, revision)
    registered_models.put(name, pinned_source)
    print(name)
    model = _wait_for_model(name, revision, settings)
    if model is None:
        print_stderr(f"`captiond serve` on this machine will load it; `--model {name}` selects it.")
    elif model.status != "ready":
        print_stderr(model.error or f"The server's worker for {name} is {model.status}.")
    else:
        print_stderr(f'The server now accepts jobs with "options": {{"model": "{name}"}}.')


def remove_model(name: str, settings: Settings) -> None:
    from captiond.model_references import find_model_references

    registered_models = model_registry.open_registered_models(settings)
    pinned_revisions = model_registry.open_pinned_revisions(settings)
    source = registered_models.get(name)
    if not (source or pinned_revisions.get(name)):
        raise CaptiondError(ErrorCode.NOT_FOUND, f"No model named {name} was added or pulled here.")
    default_name = _get_default_model_name(_get_served_models(settings), settings)
    if name == default_name and not (source and source.partition("@")[0] == name):
        message = f"{name} is the default model. Set CAPTIOND_MODEL to another model first."
        raise CaptiondError(ErrorCode.INVALID_REQUEST, message)
    references = find_model_references(settings)
    if reference_id := references.get(name):
        hint = "Wait for the job, or cancel it."
        if reference_id.startswith("sch_"):
            hint = f"`captiond schedule remove {reference_id}` removes the schedule."
        raise CaptiondError(ErrorCode.INVALID_REQUEST, f"{reference_id} uses {name}. {hint}")
    registered_models.delete(name)
    commit = pinned_revisions.get(source or name)
    required_sources = (
        default_name,
        settings.model,
        *registered_models.read_entries().values(),
        *references,
    )
    if commit and commit not in map(pinned_revisions.get, required_sources):
        _delete_revision(name, (source or name).partition("@")[0], commit, settings)
        return
    if source is None:
        pinned_revisions.delete(name)
    reason = "another model uses them" if commit else "captiond did not download them"
    print_stderr(f"Removed {name}. Its files are kept, because {reason}.")


def _delete_revision(name: str, repository: str, commit: str, settings: Settings) -> None:
    """Delete the pins, cached graphs and downloaded files of `commit`."""
    from captiond_core.inference.checkpoints import hub_cache
    from captiond_core.inference.onnx import graph_cache

    pinned_revisions = model_registry.open_pinned_revisions(settings)
    for source, pinned_commit in pinned_revisions.read_entries().items():
        if pinned_commit == commit:
            pinned_revisions.delete(source)
    graph_cache.delete_graphs(settings.cache_dir, commit)
    hub_cache.delete_downloads(
        repository, settings, keep_commits=pinned_revisions.read_entries().values()
    )
    if (snapshot_directory := hub_cache.get_snapshot_directory(repository, commit)).exists():
        print_stderr(
            f"Removed {name}. The files in {snapshot_directory} are kept, because another program "
            f"may have downloaded them or may use them. `hf cache rm {commit}` deletes them."
        )
    else:
        print_stderr(f"Removed {name}, with its files.")


def _describe_status(name: str, source: str, model: Model | None, settings: Settings) -> str:
    """`source` is empty for an unregistered model, and `model` is None if no server lists it."""
    if model is not None and model.status != "offline":
        return f"ready on {', '.join(model.devices)}" if model.devices else model.status
    if source.startswith("/") and not model_registry.find_model_directory(source):
        return "directory missing"
    if source:
        return "added"
    return "pulled" if model_registry.is_available_locally(name, settings) else "not pulled"


def _download_and_verify_model(source: str, settings: Settings, *, allow_clip: bool = False) -> str:
    """Download and load `source`, which also builds its cached graphs. Return its revision."""
    from captiond_core.inference.checkpoints import hub
    from captiond_core.inference.factory import create_runner

    checkpoint = hub.pull_checkpoint(source, settings)
    if not (allow_clip and checkpoint.read_config().get("model_type") == "clip"):
        create_runner(checkpoint, settings.model_copy(update={"model": source}))
    return checkpoint.revision


def _wait_for_model(name: str, revision: str, settings: Settings) -> Model | None:
    """Poll until `revision` is ready or the timeout expires. Return None if `name` is unlisted."""
    started_at = time.monotonic()
    while served_models := _get_served_models(settings):
        model = served_models.get(name)
        if model and model.status == "ready" and str(model.version).endswith(revision[:12]):
            return model
        is_loading = model and model.status in {"loading", "offline"}
        timeout_s = _LOAD_TIMEOUT_S if is_loading else _DISCOVERY_TIMEOUT_S
        if time.monotonic() - started_at > timeout_s:
            return model
        time.sleep(_POLL_INTERVAL_S)
    return None


def _get_served_models(settings: Settings) -> dict[str, Model]:
    with suppress(ApiError):
        if client := find_server_client(settings, retry_for_s=0):
            with client:
                return {model.name: model for model in client.models()}
    return {}


def _get_default_model_name(served_models: dict[str, Model], settings: Settings) -> str:
    return next((name for name, model in served_models.items() if model.default), settings.model)
