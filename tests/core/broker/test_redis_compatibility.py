"""Redis with TLS and in cluster mode."""

import secrets

import pytest
import redis
from kombu.exceptions import OperationalError
from redis.crc import key_slot

from captiond_api.rate_limit import RateLimiter
from captiond_core.broker.celery_app import check_broker, create_celery_app
from captiond_core.broker.redis_transport import KEY_PREFIX, create_connection_pool
from captiond_core.errors import CaptiondError
from captiond_core.settings import Settings
from tests.support.redis_servers import get_port, run_redis_cluster, run_tls_redis
from tests.support.sample_images import make_noise_image
from tests.support.service import wait_until

LAST_SLOT = 16383


def check_broker_url(url):
    check_broker(create_celery_app(Settings(broker_url=url)))


def ping_redis_with_pool(url):
    with redis.Redis.from_pool(create_connection_pool(url, timeout_s=5)) as client:
        assert client.ping()


def is_rate_limit_shared(url):
    """Return whether two limiters share a counter, which requires a Redis connection."""
    url += f"{'&' if '?' in url else '?'}socket_timeout=5&socket_connect_timeout=5"
    settings = Settings(broker_url=url, max_requests_per_minute=1)
    key_id = secrets.token_hex(4)
    RateLimiter(settings).enforce_limit(key_id)
    try:
        RateLimiter(settings).enforce_limit(key_id)
    except CaptiondError:
        return True
    return False


def assert_job_succeeds(service, origin, seed):
    urls = [origin.add_route(make_noise_image((seed, index))) for index in range(3)]
    job, _ = service.run_job(urls)
    assert job.counts.succeeded == 3


@pytest.mark.heavy
@pytest.mark.parametrize("connect", [check_broker_url, ping_redis_with_pool])
def test_tls_verifies_the_certificate_and_the_host_name(tmp_path, connect):
    error_types = (OperationalError, redis.ConnectionError)
    with run_tls_redis(tmp_path, "localhost") as (url, ca_path):
        with pytest.raises(error_types, match=r"self.signed certificate"):
            connect(url)
        connect(f"{url}?ssl_ca_certs={ca_path}")
    with run_tls_redis(tmp_path, "other.test") as (url, ca_path):
        with pytest.raises(error_types, match="Hostname mismatch"):
            connect(f"{url}?ssl_ca_certs={ca_path}")
        connect(f"{url}?ssl_ca_certs={ca_path}&ssl_check_hostname=false")
        connect(f"{url}?ssl_cert_reqs=none")
        connect(f"{url}?ssl_cert_reqs=CERT_NONE")


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("rediss://localhost?ssl_cert_reqs=requried", "ssl_cert_reqs=requried"),
        ("rediss://localhost?ssl_ca_cert=/ca.pem", "unsupported parameter.*ssl_ca_certs"),
        ("rediss://localhost?ssl_ca_certs=/missing/ca.pem", "/missing/ca.pem, which does not"),
        ("redis://localhost?ssl_cert_reqs=required", "unsupported parameter. redis:// supports"),
        ("redis://localhost?socket_timeout=soon", "socket_timeout"),
        ("redis://localhost:99999", "is invalid"),
    ],
)
def test_an_invalid_url_is_rejected_at_start(url, expected_message):
    with pytest.raises(CaptiondError, match=f"CAPTIOND_BROKER_URL .*{expected_message}"):
        create_celery_app(Settings(broker_url=url))


@pytest.mark.heavy
def test_a_job_runs_over_tls_with_a_private_ca(tmp_path, create_service, origin):
    with run_tls_redis(tmp_path, "localhost") as (url, ca_path):
        service = create_service(
            faults="stub_inference", broker_url=f"{url}?ssl_ca_certs={ca_path}"
        ).start()
        assert_job_succeeds(service, origin, "tls")
        assert is_rate_limit_shared(f"{url}?ssl_ca_certs={ca_path}")
        assert not is_rate_limit_shared(url)
        assert "certificate verify failed" in service.run_cli("doctor", broker_url=url).stdout


@pytest.mark.heavy
def test_a_job_runs_on_a_cluster_with_a_single_endpoint(tmp_path, create_service, origin):
    with run_redis_cluster(tmp_path, [(0, LAST_SLOT)]) as [node]:
        service = create_service(
            faults="stub_inference", broker_url=f"redis://127.0.0.1:{get_port(node)}"
        ).start()
        assert_job_succeeds(service, origin, "single")
        assert "restarting it" not in service.read_log()


@pytest.mark.heavy
def test_jobs_run_on_a_multi_node_cluster_across_a_failover(tmp_path, create_service, origin):
    slot = key_slot(KEY_PREFIX.encode())
    slot_ranges = [(0, slot - 1), (slot, LAST_SLOT), None]
    with run_redis_cluster(tmp_path, slot_ranges) as [seed_node, primary, replica]:
        replica.execute_command("CLUSTER", "REPLICATE", primary.execute_command("CLUSTER", "MYID"))
        url = f"redis://127.0.0.1:{get_port(seed_node)}"
        service = create_service(faults="stub_inference", broker_url=url).start()
        assert_job_succeeds(service, origin, "before")
        assert is_rate_limit_shared(url)
        assert (seed_node.dbsize(), primary.dbsize() > 0) == (0, True)

        with redis.Redis.from_pool(create_connection_pool(url, timeout_s=5)) as client:
            client.set(f"{KEY_PREFIX}test", "value")
            wait_until(lambda: replica.keys(f"{KEY_PREFIX}test"))
            replica.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
            wait_until(lambda: primary.info("replication")["role"] == "slave")
            assert_job_succeeds(service, origin, "after")
            with pytest.raises(redis.ConnectionError, match="MovedError"):
                client.get(f"{KEY_PREFIX}test")
            assert client.get(f"{KEY_PREFIX}test") == b"value"
        assert "restarting it" not in service.read_log()
