"""`captiond models remove` keeps other programs' files, and models that jobs need."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest

from tests.support.fake_hub import read_files, serve_hub
from tests.support.sample_images import make_noise_image
from tests.support.service import run_command
from tests.support.tiny_model import write_tiny_model

REPOSITORY = "acme/tiny"
pytestmark = pytest.mark.heavy


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def run_models(tmp_path):
    def run_models_command(*arguments):
        result = run_command(
            "models", *arguments, home=tmp_path / "home", cache_dir=tmp_path / "cache"
        )
        assert result.returncode == 0, result.stderr
        return result.stderr

    return run_models_command


@pytest.fixture
def download(hub, tmp_path):
    """Download to the shared cache, as another program would. Return the snapshot directory."""

    def download_snapshot(repository=REPOSITORY, **options):
        cache_dir = tmp_path / "hf/hub"
        return Path(
            huggingface_hub.snapshot_download(
                repository, endpoint=hub.url, cache_dir=cache_dir, **options
            )
        )

    yield download_snapshot
    huggingface_hub.close_session()


@pytest.fixture
def files(hub, tiny_model):
    published_files = read_files(tiny_model) | {
        "README.md": b"A model.",
        "pytorch_model.bin": b"old",
    }
    hub.publish_commit(REPOSITORY, published_files)
    return published_files


@pytest.mark.parametrize("patterns", [None, ["README.md", "config.json"]])
def test_remove_keeps_preexisting_cache_files(run_models, download, files, patterns, tmp_path):
    snapshot_directory = download(allow_patterns=patterns)
    expected_files = read_files(snapshot_directory)
    run_models("add", REPOSITORY)
    assert str(snapshot_directory) in run_models("remove", REPOSITORY)
    assert read_files(snapshot_directory) == expected_files
    assert len(list(snapshot_directory.parent.with_name("blobs").iterdir())) == len(expected_files)
    assert not list(tmp_path.glob("cache/graphs/*/"))


def test_remove_keeps_snapshot_completed_by_another_program(run_models, download, files):
    run_models("add", REPOSITORY)
    snapshot_directory = download()
    run_models("remove", REPOSITORY)
    assert read_files(snapshot_directory) == files


def test_remove_keeps_files_redownloaded_by_another_program(run_models, download, files, tmp_path):
    run_models("add", REPOSITORY)
    shutil.rmtree(tmp_path / "hf")
    snapshot_directory = download(allow_patterns=["*.json", "*.safetensors"])
    run_models("remove", REPOSITORY)
    assert read_files(snapshot_directory)["model.safetensors"] == files["model.safetensors"]


def test_remove_deletes_nothing_without_download_record(run_models, files, tmp_path):
    run_models("add", REPOSITORY)
    shutil.rmtree(tmp_path / "cache/downloads")  # version 0.1.0 wrote no download records
    [snapshot_directory] = tmp_path.glob("hf/hub/*/snapshots/*")
    expected_files = read_files(snapshot_directory)
    assert str(snapshot_directory) in run_models("remove", REPOSITORY)
    assert read_files(snapshot_directory) == expected_files


def test_remove_deletes_all_downloaded_revisions_but_not_a_duplicate_repository(
    hub, run_models, download, files, tmp_path
):
    hub.publish_commit("acme/copy", files)  # same commit hash as REPOSITORY
    duplicate_directory = download("acme/copy")
    run_models("pull", REPOSITORY)
    hub.publish_commit(REPOSITORY, read_files(write_tiny_model(tmp_path / "newer", seed=1)))
    run_models("pull", REPOSITORY)
    assert "with its files" in run_models("remove", REPOSITORY)
    assert not (tmp_path / "hf/hub/models--acme--tiny").exists()
    assert read_files(duplicate_directory) == files


def test_remove_rejects_model_referenced_by_item_or_schedule(create_service, tiny_model, tmp_path):
    (image_directory := tmp_path / "images").mkdir()
    service = create_service(model=tiny_model, folder_roots=image_directory)
    service.run_cli("models", "add", tiny_model, "--name", "custom")
    service.start().run_job([make_noise_image(0)], options={"model": "custom"})
    service.stop()
    service.subcommand = "api"
    service.start(warm=False)
    remote_home = tmp_path / "remote"  # a client with API access but no database access
    shutil.copytree(service.home / "models", remote_home / "models")
    remote_settings = {"home": remote_home, "url": service.url, "api_key": service.key}

    def get_removal_error(**settings):
        result = service.run_cli("models", "remove", "custom", **settings)
        assert result.returncode == 1
        return result.stderr

    image = {"url": "http://127.0.0.1:9/a.jpg", "options": {"model": "custom"}}
    job = service.client.submit([image])
    assert job.id in get_removal_error()
    assert job.id in get_removal_error(**remote_settings)
    service.client.cancel(job.id)

    schedule = service.client.schedules.add(
        image_directory, cron="0 2 * * *", options={"model": "custom"}
    )
    service.client.schedules.pause(schedule.id)
    assert schedule.id in get_removal_error(**remote_settings)
    service.stop()
    assert schedule.id in get_removal_error()

    service.execute_sql("DELETE FROM schedules")
    service.execute_sql("UPDATE alembic_version SET version_num = '0002'")  # an outdated schema
    assert service.run_cli("models", "remove", "custom").returncode == 0


def test_removing_alias_keeps_files_that_a_job_needs_under_another_name(
    create_service, files, tmp_path
):
    service = create_service(subcommand="api", model=REPOSITORY)
    service.run_cli("models", "pull")
    service.run_cli("models", "add", REPOSITORY, "--name", "alias")
    service.start(warm=False).client.submit([make_noise_image(0)])
    service.stop()
    result = service.run_cli("models", "remove", "alias", model="acme/new-default")
    assert result.returncode == 0
    assert list(tmp_path.glob("hf/hub/*/snapshots/*/model.safetensors"))
