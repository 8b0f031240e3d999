"""PostgreSQL, Redis and S3 crash or hang while the service is running."""

import time
from contextlib import closing

import pytest

from captiond_core.backends import TRANSIENT_ERRORS
from captiond_core.jobs import state as job_state
from tests.support.chaos import CHAOS_SETTINGS, ChaosRun
from tests.support.cluster import Cluster
from tests.support.job_harness import JobHarness
from tests.support.sample_images import make_noise_image
from tests.support.servers import run_servers
from tests.support.service import wait_until

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def dedicated_servers():
    with run_servers() as servers:
        yield servers


@pytest.fixture
def create_cluster(tmp_path, dedicated_servers, tiny_model, cache_dir):
    settings = {"model": tiny_model, "cache_dir": cache_dir, **CHAOS_SETTINGS}
    return lambda worker_count: Cluster(
        tmp_path,
        worker_count=worker_count,
        **settings,
        **dedicated_servers.create_backend_settings(),
    )


def test_no_work_is_lost_when_each_component_fails_in_turn(
    create_cluster, dedicated_servers, origin
):
    with create_cluster(worker_count=3) as cluster:
        checks = ChaosRun(
            cluster, dedicated_servers, origin, job_count=14, items_per_job=60
        ).inject_faults(round_count=1)
    assert [check for check in checks if check.actual != check.expected] == []


@pytest.mark.parametrize("server_name", ["postgres", "s3", "redis"])
def test_api_responds_during_outage_and_worker_recovers(
    create_cluster, dedicated_servers, origin, server_name
):
    server = getattr(dedicated_servers, server_name)
    with create_cluster(worker_count=1) as cluster:
        api = cluster.api
        earlier_job, _ = api.run_job([make_noise_image("earlier")])
        for start_outage, end_outage in (
            (server.suspend, server.resume),
            (server.kill, server.start),
        ):
            start_outage()
            try:
                time.sleep(0.5)
                # 8 s is far below the backend clients' timeouts, which the API must not wait for.
                responses = [
                    api.http.post(
                        "/v1/jobs",
                        json={"images": [origin.add_route(make_noise_image(1))]},
                        timeout=8,
                    ),
                    api.http.post("/v1/jobs", files={"files": make_noise_image(2)}, timeout=8),
                    api.http.get("/readyz", timeout=8),
                    api.http.get(f"/v1/jobs/{earlier_job.id}", timeout=8),
                    api.http.get("/healthz", timeout=8),
                ]
                caption_response = api.http.post(
                    "/v1/captions", files={"image": make_noise_image(3)}, timeout=20
                )
                assert caption_response.status_code == 503
                if server_name != "postgres":
                    dependency = {"s3": "storage", "redis": "broker"}[server_name]
                    assert api.get_metrics()[f"dependency_up {dependency}"] == 0
            finally:
                end_outage()
                dedicated_servers.wait_until_ready()
            assert [response.status_code for response in responses] == {
                "postgres": [503, 503, 503, 503, 200],
                "s3": [503, 503, 503, 200, 200],
                "redis": [202, 202, 200, 200, 200],
            }[server_name]
            assert all(
                "Retry-After" in response.headers
                for response in responses
                if response.status_code == 503
            )

            wait_until(lambda: api.http.get("/readyz").is_success)
            api.run_job([origin.add_route(make_noise_image(start_outage.__name__))])
            for job in api.client.jobs():
                assert api.client.wait(job.id, timeout_s=60).counts.succeeded == 1
        assert "restarting it" not in cluster.workers[0].read_log()


def test_worker_recovers_after_redis_is_killed_mid_batch(create_cluster, dedicated_servers):
    with create_cluster(worker_count=1) as cluster:
        job = cluster.api.client.submit([make_noise_image(index) for index in range(128)])
        wait_until(lambda: cluster.api.execute_sql("SELECT 1 FROM leases"))
        dedicated_servers.redis.kill()
        wait_until(lambda: not cluster.api.execute_sql("SELECT 1 FROM leases"))
        time.sleep(1)
        assert cluster.api.client.job(job.id).counts.pending
        dedicated_servers.redis.start()
        assert cluster.api.client.wait(job.id, timeout_s=60).counts.succeeded == 128


def test_stalled_transaction_times_out_and_releases_locks(dedicated_servers, tmp_path):
    with closing(
        JobHarness(tmp_path, lease_seconds=2, **dedicated_servers.create_backend_settings())
    ) as job_harness:
        job_id = job_harness.submit_job(["a"])

        def stall_transaction():
            with job_harness.backends.begin_write() as tx:
                job_state.lock_jobs(tx, [job_id])
                job_harness.finish_caption(job_harness.claim_caption())  # blocks on the job lock

        with pytest.raises(TRANSIENT_ERRORS, match="idle-in-transaction"):
            stall_transaction()
        assert job_harness.get_job(job_id).counts.succeeded == 1
