"""A home directory from a release migrates with no data loss and no repeated inference."""

import httpx
import pytest

from tests.support.released_home import (
    ARCHIVE_DIRECTORY,
    DATABASES,
    read_training_set,
    restore_archive,
    set_rating,
    use_fixed_directory,
)
from tests.support.service import Service

pytestmark = pytest.mark.heavy

RELEASES = ["c4577fa"]


def select_known_fields(actual, expected):
    """Return `actual` without the fields that `expected`, an earlier release's output, lacks."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_known_fields(actual[key], expected[key]) for key in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_known_fields, actual, expected))
    return actual


@pytest.mark.parametrize("database", DATABASES)
@pytest.mark.parametrize("release", RELEASES)
def test_released_home_migrates_without_data_loss(release, database, request, cache_dir):
    url = request.getfixturevalue("servers").create_database() if database != "sqlite" else None
    with use_fixed_directory(database) as directory:
        archive_path = ARCHIVE_DIRECTORY / f"home-{release}-{database}.tar.xz"
        manifest = restore_archive(archive_path, directory, url)
        # The archive's URLs have stale loopback ports, so `allow_networks` must block them.
        settings = {"folder_roots": directory, "cache_dir": cache_dir, "allow_networks": ""}
        with Service(directory, **settings, **({"database_url": url} if url else {})) as service:
            check_migrated_records(service, manifest)
            check_reruns(service, manifest, directory)
            assert "Traceback" not in service.read_log()


def check_migrated_records(service, manifest):
    client = service.client
    for path, expected in manifest["responses"].items():
        actual = service.http.get(f"/v1/{path}").raise_for_status().json()
        assert select_known_fields(actual, expected) == expected, path
    headers = {"Authorization": f"Bearer {manifest['owner_key']}"}
    assert httpx.get(f"{service.url}/v1/jobs", headers=headers, trust_env=False).is_success
    assert read_training_set(service) == manifest["training_set"]
    assert {item.caption for item in client.search(reviewed=True)} == set(manifest["training_set"])
    assert [item.custom_id for item in client.search("blue mug")] == ["mug"]
    assert [item.caption for item in client.contents(manifest["rated_job_id"])] == ["Eileen."]
    thumbnail_response = service.http.get(f"/v1/items/{manifest['url_job_id']}.0/thumbnail")
    assert thumbnail_response.content.startswith(b"\xff\xd8")
    assert client.wait(manifest["pending_job_id"], timeout_s=600).counts.succeeded == 1


def check_reruns(service, manifest, directory):
    client = service.client

    def run_job(request):
        job = client.wait(client.submit_source(**request).id, timeout_s=600)
        assert job.error is None
        return job

    scheduled_job = client.wait(client.schedules.run(manifest["schedule_id"]).id, timeout_s=600)
    directory_job = run_job(manifest["library_request"])
    list_job = run_job(manifest["list_request"])
    for job, file_count in ((scheduled_job, 1), (directory_job, 2), (list_job, 1)):
        assert (job.bulk.scan.unchanged, job.counts.total) == (file_count, 0)
    assert [(row.caption, row.error) for row in client.contents(list_job.id)] == [
        ("A blue mug.", None)
    ]

    # A metadata edit, a rename, a new context and a new image size, all in one run.
    old_path, new_path = directory / "photos/cat.jpg", directory / "photos/felix.jpg"
    set_rating(old_path.rename(new_path))
    options = {"max_tokens": 8, "context": "Pet", "detail": "high"}
    request = manifest["library_request"] | {"options": options, "include": ["felix.jpg", "cat.*"]}
    [item] = client.contents(run_job(request).id)
    assert (item.caption, new_path.with_suffix(".txt").read_text()) == ("Felix.", "Felix.")
    assert "Felix." in (directory / "all.csv").read_text()
