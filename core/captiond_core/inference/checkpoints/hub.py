"""Resolution of a model's name to a directory or a pinned revision on the Hugging Face hub."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import (
    DisabledRepoError,
    GatedRepoError,
    HFValidationError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from captiond_core import model_registry
from captiond_core.disk_space import translate_disk_full_errors
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference.checkpoints import hub_cache
from captiond_core.inference.checkpoints.checkpoint import (
    AUXILIARY_FILE_PATTERNS,
    CONFIG_FILE,
    WEIGHTS_FILE,
    Checkpoint,
    DefectType,
    find_defect,
    validate_checkpoint,
)
from captiond_core.inference.checkpoints.export_files import EXPORT_REPORT, GPT2_GRAPH, VIT_GRAPH
from captiond_core.schemas.models import DIRECTORY_REVISION_PREFIX
from captiond_core.settings import Settings

_DOWNLOAD_PATTERNS = [*AUXILIARY_FILE_PATTERNS, WEIGHTS_FILE, "model*-of-*.safetensors"]
_CONVERSION_BOT = "SFconvertbot"  # the hub's bot, which adds safetensors in a pull request
_RETRY_AFTER_S = 30
_PERMANENT_ERRORS = (
    DisabledRepoError,
    HFValidationError,
    OfflineModeIsEnabled,
    PermissionError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    *(ArithmeticError, AttributeError, ImportError, TypeError),  # from an incompatible library
)


def find_checkpoint(model: str, settings: Settings) -> Checkpoint:
    """Return the checkpoint of `model`, downloading it only if no valid copy is cached."""
    source = model_registry.resolve_source(model, settings)
    if directory := model_registry.find_model_directory(source):
        return Checkpoint.from_directory(directory, name=model)
    repository, revision = _parse_hub_source(source, settings)
    revision = model_registry.open_pinned_revisions(settings).get(source) or revision
    with _translate_download_errors(source):
        config_path = hub.try_to_load_from_cache(repository, CONFIG_FILE, revision=revision)
        directory = Path(config_path).parent if isinstance(config_path, str) else None
        defect_type = _find_defect_type(directory) if directory else None
        if directory is None or defect_type is not None:
            is_corrupt = defect_type is DefectType.CORRUPT_FILE
            with hub_cache.record_downloads(repository, settings):
                directory = _download_model(repository, revision, force=is_corrupt)
    return _pin_checkpoint(source, directory, settings)


def pull_checkpoint(source: str, settings: Settings) -> Checkpoint:
    """Download and pin the commit that `source` currently resolves to on the hub."""
    if directory := model_registry.find_model_directory(source):
        return Checkpoint.from_directory(directory, name=source)
    repository, revision = _parse_hub_source(source, settings)
    with _translate_download_errors(source), hub_cache.record_downloads(repository, settings):
        directory = _download_model(repository, revision)
        if _find_defect_type(directory) is DefectType.CORRUPT_FILE:
            directory = _download_model(repository, directory.name, force=True)
    return _pin_checkpoint(source, directory, settings)


def format_provenance(model: str, checkpoint: Checkpoint) -> str:
    """Return NAME@REVISION for a model card, which must not contain a local path."""
    is_local = checkpoint.revision.startswith(DIRECTORY_REVISION_PREFIX)
    name = checkpoint.directory.name if is_local else model.partition("@")[0]
    return f"{name}@{checkpoint.revision}"


def _find_defect_type(directory: Path) -> DefectType | None:
    defect = find_defect(directory)
    return defect.defect_type if defect else None


def _parse_hub_source(source: str, settings: Settings) -> tuple[str, str | None]:
    """Split OWNER/NAME[@REVISION] into the repository and the revision."""
    repository, _, revision = source.partition("@")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository):
        registered_names = model_registry.open_registered_models(settings).read_entries()
        name_list = f" ({', '.join(registered_names)})" if registered_names else ""
        raise CaptiondError(
            ErrorCode.MODEL_UNAVAILABLE,
            f"The model {source} is not a directory, a Hugging Face id such as OWNER/NAME, "
            f"or a name from `captiond models add`{name_list}.",
        )
    return repository, revision or None


def _download_model(repository: str, revision: str | None, *, force: bool = False) -> Path:
    def download_snapshot(snapshot_revision: str | None) -> Path:
        return Path(
            hub.snapshot_download(
                repository,
                revision=snapshot_revision,
                allow_patterns=_DOWNLOAD_PATTERNS,
                ignore_patterns=["*/*"],
                force_download=force,
            )
        )

    if not sys.stderr.isatty():  # progress bars would corrupt the JSON log lines
        disable_progress_bars()
    directory = download_snapshot(revision)
    if revision is None and _find_defect_type(directory) is DefectType.MISSING_SAFETENSORS:
        conversion_commit = _find_conversion_commit(repository, main_commit=directory.name)
        if conversion_commit is not None:
            return download_snapshot(conversion_commit)
    if (directory / EXPORT_REPORT).is_file():
        graph_paths = [VIT_GRAPH, GPT2_GRAPH]  # the only required files in a subdirectory
        hub.snapshot_download(repository, revision=directory.name, allow_patterns=graph_paths)
    return directory


def _find_conversion_commit(repository: str, *, main_commit: str) -> str | None:
    """Return the safetensors conversion commit whose parent is `main_commit`, or None."""
    pull_requests = hub.get_repo_discussions(
        repository, author=_CONVERSION_BOT, discussion_type="pull_request"
    )
    for pull_request in pull_requests:
        if pull_request.author == _CONVERSION_BOT and pull_request.status == "open":
            commits = hub.list_repo_commits(repository, revision=f"refs/pr/{pull_request.num}")
            if len(commits) > 1 and commits[1].commit_id == main_commit:  # newest first
                return commits[0].commit_id
    return None


def _pin_checkpoint(source: str, snapshot_directory: Path, settings: Settings) -> Checkpoint:
    validate_checkpoint(snapshot_directory, name=source)
    commit = snapshot_directory.name
    pinned_revisions = model_registry.open_pinned_revisions(settings)
    if pinned_revisions.get(source) != commit:
        with translate_disk_full_errors(settings.cache_dir, "CAPTIOND_CACHE_DIR"):
            pinned_revisions.put(source, commit)
    return Checkpoint(snapshot_directory, commit)


@contextmanager
def _translate_download_errors(source: str) -> Iterator[None]:
    """Raise `CaptiondError` for any exception, with `retry_after_s` if the cause is transient."""
    try:
        with translate_disk_full_errors(Path(hub.constants.HF_HUB_CACHE), "HF_HOME"):
            yield
    except CaptiondError:
        raise
    except Exception as error:  # huggingface_hub does not wrap its transport's exceptions
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, GatedRepoError | RepositoryNotFoundError):
            reason = "the repository does not exist, or needs an HF_TOKEN that has access to it."
        is_permanent = any(
            isinstance(cause, _PERMANENT_ERRORS) for cause in (error, error.__cause__)
        )
        raise CaptiondError(
            ErrorCode.MODEL_UNAVAILABLE,
            f"The model {source} is not a directory, and could not be downloaded: {reason}",
            retry_after_s=None if is_permanent else _RETRY_AFTER_S,
        ) from error
