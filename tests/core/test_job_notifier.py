"""Notifications that a job has finished, over FIFOs and PostgreSQL's LISTEN/NOTIFY."""

import asyncio
from contextlib import closing

import pytest
import sqlalchemy as sa

from tests.core.db.test_database_compatibility import pooled_url  # noqa: F401
from tests.support.job_harness import JobHarness

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def wait_for_listener(notifier, *, is_active=True):
    async with asyncio.timeout(10):
        while True:
            with notifier.subscribe("job_unknown") as event:
                if (event is not None) == is_active:
                    return
            await asyncio.sleep(0.01)


async def test_subscriber_is_notified_only_of_its_committed_job(job_harness):
    notifier = job_harness.backends.job_notifier
    await wait_for_listener(notifier)
    completed_job_id = job_harness.submit_job(["a"])
    cancelled_job_id = job_harness.submit_job(["b"])
    with (
        notifier.subscribe(completed_job_id) as completion_event,
        notifier.subscribe(cancelled_job_id) as cancellation_event,
    ):
        with pytest.raises(RuntimeError), job_harness.backends.begin_write() as tx:  # noqa: PT012
            tx.finished_job_ids.add(completed_job_id)
            raise RuntimeError
        lease = job_harness.claim_caption()
        job_harness.apply_action("cancel", cancelled_job_id)
        await asyncio.wait_for(cancellation_event.wait(), 10)
        assert not completion_event.is_set()

        cancellation_event.clear()
        job_harness.finish_caption(lease)
        await asyncio.wait_for(completion_event.wait(), 10)
        assert not cancellation_event.is_set()


async def test_postgres_listener_reconnects_after_its_session_is_terminated(job_harness, caplog):
    if job_harness.settings.database_url is None:
        pytest.skip("requires PostgreSQL")
    notifier = job_harness.backends.job_notifier
    await wait_for_listener(notifier)
    with job_harness.backends.begin_read() as tx:
        query = (
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND query LIKE 'LISTEN %'"
        )
        assert tx.fetch_all(sa.text(query)) == [(True,)]
    await wait_for_listener(notifier, is_active=False)
    await wait_for_listener(notifier)
    job_id = job_harness.submit_job(["a"])
    with notifier.subscribe(job_id) as event:
        job_harness.apply_action("cancel", job_id)
        await asyncio.wait_for(event.wait(), 10)
    assert "Traceback" not in caplog.text


@pytest.mark.heavy
async def test_subscribers_poll_behind_pgbouncer(tmp_path, pooled_url):  # noqa: F811
    with closing(JobHarness(tmp_path, database_url=pooled_url)) as job_harness:
        notifier = job_harness.backends.job_notifier
        job_id = job_harness.submit_job(["a"])
        for _ in range(20):  # 0.4 s in total, enough for a listener to connect
            with notifier.subscribe(job_id) as event:
                assert event is None
            await asyncio.sleep(0.02)
        job_harness.apply_action("cancel", job_id)
        assert job_harness.get_job(job_id).status == "cancelled"
