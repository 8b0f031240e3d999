"""Tracking of the files that captiond added to Hugging Face's cache, which other programs share."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import CacheNotFound
from huggingface_hub.file_download import repo_folder_name

from captiond_core import model_registry
from captiond_core.disk_space import translate_disk_full_errors
from captiond_core.settings import Settings

# The mtime_ns of each link in a snapshot, by path. A link that is created again has a new mtime.
Links = dict[str, int]


@contextmanager
def record_downloads(repository: str, settings: Settings) -> Iterator[None]:
    """Record the files of `repository` that the block adds to the cache, even on error."""
    existing_links = _list_links(repository)
    owned_links = _get_owned_links(repository, settings)
    try:
        yield
    finally:
        links = _list_links(repository)
        owned_links = {
            path: links[path] for path in links if path in owned_links or path not in existing_links
        }
        with translate_disk_full_errors(settings.cache_dir, "CAPTIOND_CACHE_DIR"):
            _save_owned_links(repository, owned_links, settings)


def delete_downloads(repository: str, settings: Settings, *, keep_commits: Collection[str]) -> None:
    """Delete the recorded files of `repository`, except those of `keep_commits`."""
    owned_links = _get_owned_links(repository, settings)
    links = _list_links(repository)
    for commit in {_get_commit(repository, path) for path in owned_links}.difference(keep_commits):
        snapshot_links = {
            path: links[path] for path in links if _get_commit(repository, path) == commit
        }
        owned_paths = snapshot_links.keys() & owned_links.keys()
        # A link newer than `downloaded_at` means that another program uses this snapshot.
        downloaded_at = max(owned_links[path] for path in owned_paths)
        if max(snapshot_links.values()) <= downloaded_at:
            _delete_files(repository, commit, owned_paths)
    _save_owned_links(repository, _get_owned_links(repository, settings), settings)


def get_snapshot_directory(repository: str, commit: str) -> Path:
    return _get_snapshots_directory(repository) / commit


def _delete_files(repository: str, commit: str, paths: Collection[str]) -> None:
    """Delete `paths`. huggingface_hub keeps every blob that a remaining file links to."""
    with suppress(CacheNotFound):
        cache = huggingface_hub.scan_cache_dir()
        # Filter `repos`: forks share commit hashes, and `delete_revisions` takes the first match.
        directory = _get_snapshots_directory(repository).parent
        repos = frozenset(repo for repo in cache.repos if repo.repo_path == directory)
        cache = replace(cache, repos=repos)
        revisions = [
            revision
            for repo in repos
            for revision in repo.revisions
            if revision.commit_hash == commit
        ]
        for revision in revisions:
            files = [file for file in revision.files if str(file.file_path) in paths]
            if len(files) == len(revision.files):
                cache.delete_revisions(commit).execute()
            else:
                cache.delete_files(*files).execute()


def _get_snapshots_directory(repository: str) -> Path:
    cache_directory = Path(huggingface_hub.constants.HF_HUB_CACHE).expanduser().resolve()
    return cache_directory / repo_folder_name(repo_id=repository, repo_type="model") / "snapshots"


def _get_commit(repository: str, path: str) -> str:
    return Path(path).relative_to(_get_snapshots_directory(repository)).parts[0]


def _list_links(repository: str) -> Links:
    paths = _get_snapshots_directory(repository).glob("*/**/*")
    return {str(path): path.lstat().st_mtime_ns for path in paths if path.is_file()}


def _get_owned_links(repository: str, settings: Settings) -> Links:
    recorded_links: Links = {}
    with suppress(ValueError):  # treat invalid JSON as an empty record
        recorded_links = json.loads(
            model_registry.open_download_records(settings).get(repository) or "{}"
        )
    return dict(recorded_links.items() & _list_links(repository).items())


def _save_owned_links(repository: str, owned_links: Links, settings: Settings) -> None:
    if owned_links:
        model_registry.open_download_records(settings).put(repository, json.dumps(owned_links))
    else:
        model_registry.open_download_records(settings).delete(repository)
