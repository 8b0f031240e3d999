"""Periodic cleanup: what it deletes, and what it must retain."""

import io
import os
import time
from contextlib import closing
from datetime import timedelta
from ipaddress import ip_network

import pytest
import sqlalchemy as sa

from captiond_core.db import tables
from captiond_core.maintenance import cleanup
from captiond_core.telemetry import metrics
from captiond_core.workers import registry
from tests.support.job_harness import JobHarness
from tests.support.sample_images import make_noise_image
from tests.support.service import wait_until


def put_objects(job_harness, *keys):
    for key in keys:
        job_harness.backends.storage.put(key, io.BytesIO(b"."), durable=False)


def execute_statement(job_harness, statement):
    with job_harness.backends.begin_write() as tx:
        tx.execute(statement)


def test_orphan_scan_deletes_only_old_unreferenced_objects(job_harness, monkeypatch):
    job_harness.submit_job(["referenced"])
    orphan_keys = [f"uploads/job_killed/{index}" for index in range(1001)]  # exceeds BATCH_SIZE
    put_objects(job_harness, "uploads/referenced", "work/orphan", "unrelated/file", *orphan_keys)
    job_harness.run_cleanup()
    assert len(job_harness.list_object_keys()) == 1003

    monkeypatch.setattr(cleanup, "ORPHAN_AGE", timedelta(seconds=-5))
    execute_statement(job_harness, sa.delete(tables.event_times))
    job_harness.run_cleanup()
    assert job_harness.list_object_keys() == ["uploads/referenced"]
    assert job_harness.backends.storage.get("unrelated/file") == b"."


def test_cleanup_ignores_objects_of_another_database_on_shared_storage(tmp_path, monkeypatch):
    monkeypatch.setattr(cleanup, "ORPHAN_AGE", timedelta(seconds=-5))
    storage_settings = {"storage_url": str(tmp_path / "objects")}
    with (
        closing(JobHarness(tmp_path / "populated", **storage_settings)) as populated_harness,
        closing(JobHarness(tmp_path / "empty", **storage_settings)) as empty_harness,
    ):
        populated_harness.submit_job(["referenced"])
        put_objects(populated_harness, "uploads/referenced")
        empty_harness.run_cleanup()
        assert populated_harness.list_object_keys() == ["uploads/referenced"]


def test_retention_is_disabled_by_default_and_skips_pending_jobs_and_webhooks(job_harness):
    job_harness.backends.settings = job_harness.settings = job_harness.settings.model_copy(
        update={"allow_networks": (ip_network("127.0.0.1/32"),)}
    )
    expired_job_id = job_harness.submit_job(["old", "shared"])
    recent_job_id = job_harness.submit_job(["shared"])
    undelivered_job_id = job_harness.submit_job(["bad:"], webhook_url="http://127.0.0.1:9/")
    job_harness.finish_caption(job_harness.claim_caption())
    running_job_id = job_harness.submit_job(["running"])
    put_objects(job_harness, "uploads/old", "uploads/running")
    expired_time = job_harness.get_job(expired_job_id).created_at - timedelta(days=31)
    execute_statement(job_harness, sa.update(tables.jobs).values(created_at=expired_time))
    is_expired = tables.jobs.c.id.in_([expired_job_id, undelivered_job_id])
    execute_statement(
        job_harness, sa.update(tables.jobs).where(is_expired).values(finished_at=expired_time)
    )
    job_harness.run_cleanup()
    assert job_harness.count_rows(tables.jobs) == 4

    job_harness.backends.settings = job_harness.settings.model_copy(update={"retention_days": 30})
    execute_statement(job_harness, sa.delete(tables.event_times))
    job_harness.run_cleanup()
    assert [
        job_harness.get_job(job_id).id
        for job_id in (recent_job_id, undelivered_job_id, running_job_id)
    ]
    assert (job_harness.count_rows(tables.jobs), job_harness.count_rows(tables.captions)) == (3, 1)
    assert job_harness.list_object_keys() == ["uploads/running"]


def test_undeletable_object_does_not_block_other_deletions(tmp_path):
    with closing(JobHarness(tmp_path)) as job_harness:
        job_id = job_harness.submit_job(["directory", "plain"])
        put_objects(job_harness, "uploads/directory/inside", "uploads/plain")
        job_harness.apply_action("delete", job_id)
        job_harness.run_cleanup()
        assert job_harness.list_object_keys() == ["uploads/directory/inside"]
        assert job_harness.count_rows(tables.pending_deletions) == 0


def test_stale_workers_are_pruned_except_latest_of_each_model(job_harness):
    with job_harness.backends.begin_write() as tx:
        for age_hours in (3, 2, 1):
            name = f"stale-{age_hours}"
            registry.update_heartbeat(
                tx, registry.Worker(name=name, role="model", status="ready", model="rare")
            )
            statement = sa.update(tables.workers).filter_by(name=name)
            tx.execute(statement.values(seen_at=tx.now - timedelta(hours=age_hours)))
    job_harness.run_cleanup()
    with job_harness.backends.begin_read() as tx:
        assert set(tx.execute(sa.select(tables.workers.c.name)).scalars()) == {"w", "stale-1"}


def test_metric_compaction_preserves_totals(job_harness):
    for _ in range(60):
        job_harness.submit_job(["bad:"])
    job_harness.run_cleanup()
    with job_harness.backends.begin_read() as tx:
        assert metrics.get_totals(tx)["item_errors", "invalid_url"] == 60
    assert job_harness.count_rows(tables.metric_deltas) == 1


@pytest.mark.heavy
def test_running_service_removes_orphans_and_expired_jobs(create_service):
    service = create_service(faults="stub_inference").start()
    service.run_job([make_noise_image(0)])
    service.stop()
    orphan_path = service.get_storage_directory() / "work" / "orphan"
    orphan_path.parent.mkdir(exist_ok=True)
    orphan_path.touch()
    os.utime(orphan_path, (0, time.time() - 2 * 24 * 3600))
    service.execute_sql("DELETE FROM event_times")
    service.settings["retention_days"] = 1e-6
    service.start(warm=False)
    wait_until(lambda: not service.list_objects() and not list(service.client.jobs()))
