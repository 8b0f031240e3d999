"""A missing store is not created again while the database refers to objects in it."""

import shutil
from contextlib import closing

import pytest
import sqlalchemy as sa

from captiond_core.backends import Backends
from captiond_core.db import tables
from captiond_core.storage import StorageError
from tests.support.job_harness import JobHarness

URL = "http://images.test/a.jpg"


def add_upload(job_harness):
    job_harness.submit_job(["a"])


def add_staged_object(job_harness):
    job_harness.submit_job([URL])
    job_harness.finish_fetch(job_harness.claim_fetch())


def add_finished_job(job_harness):
    add_staged_object(job_harness)
    job_harness.finish_caption(job_harness.claim_caption())


def add_reviewed_original(job_harness):
    add_finished_job(job_harness)
    with job_harness.backends.begin_write() as tx:
        image_id = tx.fetch_scalar(sa.select(tables.images.c.id))
        tx.execute(sa.insert(tables.originals).values(image_id=image_id, object_key="originals/1"))


def add_listing(job_harness):
    job_harness.submit_job([URL])
    with job_harness.backends.begin_write() as tx:
        tx.execute(sa.update(tables.jobs).values(listing_key="listings/1"))


def reopen_storage(settings):
    backends = Backends(settings)
    try:
        return backends.storage
    finally:
        backends.database.engine.dispose()


@pytest.mark.parametrize("directory_name", ["home/objects", "volume"])
@pytest.mark.parametrize(
    "add_object", [add_upload, add_reviewed_original, add_staged_object, add_listing]
)
def test_no_store_is_created_on_an_empty_mount_point(tmp_path, add_object, directory_name):
    mount_point = tmp_path / directory_name
    storage_url = str(mount_point) if directory_name == "volume" else None
    with closing(JobHarness(tmp_path / "home", storage_url=storage_url)) as job_harness:
        add_object(job_harness)
    shutil.rmtree(mount_point)
    mount_point.mkdir()

    storage = reopen_storage(job_harness.settings)
    for operation in (storage.check_availability, storage.create_bucket):
        with pytest.raises(StorageError, match="Is its volume mounted"):
            operation()
    assert list(mount_point.iterdir()) == []


@pytest.mark.parametrize(
    ("add_object", "expects_new_store"),
    [(add_finished_job, True), (add_staged_object, True), (add_reviewed_original, False)],
)
def test_restored_home_recreates_store_unless_durable_objects_are_referenced(
    tmp_path, add_object, expects_new_store
):
    with closing(JobHarness(tmp_path)) as job_harness:
        add_object(job_harness)
    shutil.rmtree(tmp_path / "objects")
    reopen_storage(job_harness.settings)
    assert (tmp_path / "objects").exists() == expects_new_store
