"""Versioning, Object Lock, IAM policies, throttling and checksums on S3-compatible servers."""

import io
import secrets
from contextlib import closing, nullcontext
from datetime import UTC, datetime, timedelta
from functools import cache

import boto3
import pytest

from captiond_core import storage_gc
from captiond_core.errors import CaptiondError
from captiond_core.filesystem import s3 as bucket_source
from captiond_core.filesystem.allowlist import PathAllowlist
from captiond_core.settings import Settings
from captiond_core.storage import StorageError
from captiond_core.storage.s3 import S3Storage
from tests.support.http_server import Handler, make_responder
from tests.support.job_harness import JobHarness
from tests.support.minio import run_minio
from tests.support.sample_images import make_noise_image
from tests.support.servers import CREDENTIALS
from tests.support.service import wait_until

OBJECT_ACTIONS = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"]


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with run_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def set_environment(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    # Reset the client caches: a cached client would keep the previous test's endpoint.
    for name in ("_get_client", "_get_read_client"):
        monkeypatch.setattr(bucket_source, name, cache(getattr(bucket_source, name).__wrapped__))
    return set_variables


@pytest.fixture
def minio_client(minio, set_environment):
    set_environment(minio.admin_environment)
    return minio.client


@pytest.fixture(params=["minio", "seaweedfs"])
def s3_client(request, set_environment):
    if request.param == "minio":
        yield request.getfixturevalue("minio_client")
        return
    servers = request.getfixturevalue("servers")
    set_environment(servers.aws)
    with closing(boto3.Session().client("s3")) as client:
        yield client
        for bucket in client.list_buckets()["Buckets"]:  # free each bucket's SeaweedFS volumes
            if bucket["Name"].startswith("bucket-"):
                client.delete_bucket(Bucket=bucket["Name"])


@pytest.fixture
def mock_s3(origin, set_environment, monkeypatch):
    monkeypatch.setattr(Handler, "do_PUT", Handler.do_GET, raising=False)
    set_environment(CREDENTIALS | {"AWS_ENDPOINT_URL": origin.url})
    return origin


def create_bucket(client, *, versioning=None, **options):
    bucket_name = f"bucket-{secrets.token_hex(4)}"
    client.create_bucket(Bucket=bucket_name, **options)
    if versioning:
        client.put_bucket_versioning(
            Bucket=bucket_name, VersioningConfiguration={"Status": versioning}
        )
    return bucket_name


def list_versions(client, bucket):
    """Return the key of each version, and the key of each delete marker."""
    response = client.list_object_versions(Bucket=bucket)
    fields = ("Versions", "DeleteMarkers")
    return tuple(sorted(record["Key"] for record in response.get(field, [])) for field in fields)


def put_objects(storage, *keys):
    for key in keys:
        storage.put(key, io.BytesIO(key.encode()), durable=True)


def build_prefix_policy(bucket, *, denied_actions=()):
    arn = f"arn:aws:s3:::{bucket}"
    statements = [
        {"Effect": "Allow", "Action": OBJECT_ACTIONS, "Resource": f"{arn}/team/*"},
        {
            "Effect": "Allow",
            "Action": ["s3:ListBucket"],
            "Resource": arn,
            "Condition": {"StringLike": {"s3:prefix": ["team/*"]}},
        },
    ]
    if denied_actions:
        statements.append(
            {"Effect": "Deny", "Action": denied_actions, "Resource": [arn, f"{arn}/*"]}
        )
    return statements


def build_error_responder(status_code, error_code):
    return make_responder(
        status_code,
        f"<Error><Code>{error_code}</Code><Message>{error_code}</Message></Error>".encode(),
    )


def build_listing(*keys):
    contents = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys)
    return f"<ListBucketResult>{contents}</ListBucketResult>".encode()


def open_source(tmp_path, location):
    return bucket_source.S3FileSystem(PathAllowlist([location], Settings(home=tmp_path)))


@pytest.mark.heavy
def test_objects_are_deleted(s3_client):
    bucket = create_bucket(s3_client)
    storage = S3Storage(bucket=bucket, prefix="team")
    put_objects(storage, "work/a", "work/b")
    storage.delete(["work/a", "work/missing"])
    assert [key for key, _ in storage.list_objects("work")] == ["work/b"]


@pytest.mark.heavy
@pytest.mark.parametrize("versioning", ["Enabled", "Suspended"])
def test_deletion_removes_every_version_of_only_its_keys(s3_client, versioning):
    bucket = create_bucket(s3_client, versioning="Enabled")
    storage = S3Storage(bucket=bucket, prefix="team")
    retained_keys = [f"uploads/job/1{digit}" for digit in range(10)]
    # 12 versions exceed `_VERSIONS_PER_PAGE`.
    put_objects(storage, *["uploads/job/1"] * 12, "uploads/job/2", *retained_keys)
    s3_client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": versioning})
    storage.delete(["uploads/job/1", "uploads/job/2", "uploads/job/missing"])
    assert list_versions(s3_client, bucket) == ([f"team/{key}" for key in retained_keys], [])


@pytest.mark.heavy
def test_the_write_probe_leaves_no_version_in_a_source_bucket(s3_client, tmp_path):
    bucket = create_bucket(s3_client, versioning="Enabled")
    location = f"s3://{bucket}/photos"
    open_source(tmp_path, location).check_write_access(location, probe_write=True)
    assert list_versions(s3_client, bucket) == ([], [])


@pytest.mark.heavy
def test_versions_of_earlier_deletions_are_purged_unless_referenced(s3_client, tmp_path):
    bucket = create_bucket(s3_client, versioning="Enabled")
    with closing(JobHarness(tmp_path, storage_url=f"s3://{bucket}")) as job_harness:
        job_harness.submit_job(["referenced"])
        put_objects(job_harness.backends.storage, "uploads/referenced", "uploads/unreferenced")
        referenced_key, unreferenced_key = list_versions(s3_client, bucket)[0]
        for key in (referenced_key, unreferenced_key):
            s3_client.delete_object(Bucket=bucket, Key=key)
        job_harness.run_cleanup()
    assert list_versions(s3_client, bucket) == ([referenced_key], [referenced_key])


@pytest.mark.heavy
def test_a_policy_that_protects_versions_does_not_block_deletion(minio, set_environment, tmp_path):
    bucket = create_bucket(minio.client, versioning="Enabled")
    policy = build_prefix_policy(bucket, denied_actions=["s3:DeleteObjectVersion"])
    set_environment(minio.create_user(policy))
    with closing(JobHarness(tmp_path, storage_url=f"s3://{bucket}/team")) as job_harness:
        put_objects(job_harness.backends.storage, "uploads/a")
        with job_harness.backends.begin_write() as tx:
            storage_gc.schedule_deletion(tx, ["uploads/a"])
        job_harness.run_cleanup()
        job_harness.backends.probe_storage()
        assert (
            job_harness.list_object_keys(),
            job_harness.count_rows(storage_gc.pending_deletions),
        ) == ([], 0)
    assert list_versions(minio.client, bucket)[0]


@pytest.mark.heavy
def test_a_locked_object_stays_deleted_and_is_purged_after_its_retention(minio_client):
    bucket = create_bucket(minio_client, ObjectLockEnabledForBucket=True)
    storage = S3Storage(bucket=bucket, prefix="team")
    put_objects(storage, "uploads/locked", "uploads/unlocked")
    retention = {"Mode": "COMPLIANCE", "RetainUntilDate": datetime.now(UTC) + timedelta(seconds=3)}
    minio_client.put_object_retention(Bucket=bucket, Key="team/uploads/locked", Retention=retention)

    storage.delete(["uploads/locked", "uploads/unlocked"])
    assert storage.get("uploads/locked") is None
    assert list_versions(minio_client, bucket) == (["team/uploads/locked"],) * 2

    def purge_versions():
        storage.purge_versions(list(storage.list_deleted_keys("uploads")))
        return list_versions(minio_client, bucket) == ([], [])

    wait_until(purge_versions, timeout_s=20)


@pytest.mark.heavy
def test_a_job_runs_with_object_lock_and_a_policy_limited_to_a_prefix(
    minio, set_environment, create_service, origin
):
    bucket = create_bucket(minio.client, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    minio.client.put_object_lock_configuration(
        Bucket=bucket, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    set_environment(minio.create_user(build_prefix_policy(bucket)))
    service = create_service(faults="stub_inference", storage_url=f"s3://{bucket}/team").start()
    assert service.http.get("/readyz").status_code == 200
    assert service.run_cli("migrate", "--create-bucket").returncode == 0
    assert "wrote, read and deleted an object" in service.run_cli("doctor").stdout

    for images in ([make_noise_image("upload")], [origin.add_route(make_noise_image("url"))]):
        job, _ = service.run_job(images)
        assert job.counts.succeeded == 1
        service.http.delete(f"/v1/jobs/{job.id}").raise_for_status()
    wait_until(
        lambda: (
            not service.list_objects()
            and not service.execute_sql("SELECT 1 FROM pending_deletions")
        )
    )
    with pytest.raises(StorageError, match=r"s3:ListBucket on the prefix other/\*"):
        S3Storage(bucket=bucket, prefix="other").check_availability()


def test_get_distinguishes_missing_key_from_access_denied(mock_s3):
    mock_s3.add_route(build_error_responder(403, "AccessDenied"), path="/bucket/team/work/a")
    mock_s3.add_route(build_listing("team/work/ab"), build_listing("team/work/a"), path="/bucket")
    storage = S3Storage(bucket="bucket", prefix="team")
    assert storage.get("work/a") is None
    with pytest.raises(StorageError, match="AccessDenied"):
        storage.get("work/a")


@pytest.mark.parametrize(
    ("variables", "expected_attempts"),
    [({}, 8), ({"AWS_MAX_ATTEMPTS": "2"}, 2), ({"AWS_MAX_ATTEMPTS": "12"}, 12)],
)
def test_a_throttled_listing_is_retried_with_backoff(
    mock_s3, set_environment, monkeypatch, tmp_path, variables, expected_attempts
):
    delays_s = []
    monkeypatch.setattr("botocore.endpoint.time", type("Clock", (), {"sleep": delays_s.append}))
    set_environment(variables)
    source = open_source(tmp_path, "s3://bucket/photos")
    throttled_responses = [build_error_responder(503, "SlowDown")] * (expected_attempts - 1)

    mock_s3.add_route(*throttled_responses, build_listing("photos/a.jpg"), path="/bucket")
    assert source.list_names("s3://bucket/photos") == ["a.jpg"]
    assert [delay_s > 0 for delay_s in delays_s] == [True] * (expected_attempts - 1)

    mock_s3.add_route(build_error_responder(503, "SlowDown"), path="/bucket")
    with pytest.raises(CaptiondError, match="SlowDown"):
        source.list_names("s3://bucket/photos")
    assert len(mock_s3.requests) == 2 * expected_attempts


def test_the_retry_mode_and_the_aws_config_file_are_honored(mock_s3, set_environment, tmp_path):
    (tmp_path / "config").write_text("[default]\nmax_attempts = 6\n")
    set_environment({"AWS_RETRY_MODE": "adaptive", "AWS_CONFIG_FILE": str(tmp_path / "config")})
    retry_config = bucket_source.create_client().meta.config.retries
    assert retry_config == {"mode": "adaptive", "total_max_attempts": 6}


@pytest.mark.parametrize(
    ("variables", "expected_header"),
    [
        ({}, "content-md5"),
        ({"AWS_REQUEST_CHECKSUM_CALCULATION": "when_supported"}, "x-amz-checksum-crc32"),
    ],
)
def test_a_put_has_exactly_one_checksum(mock_s3, set_environment, variables, expected_header):
    set_environment(variables)
    mock_s3.add_route(200, path="/bucket/team/work/a")
    put_objects(S3Storage(bucket="bucket", prefix="team"), "work/a")
    [request] = mock_s3.requests
    header_names = {name.lower() for name in request.headers}
    assert header_names & {"content-md5", "x-amz-checksum-crc32"} == {expected_header}
    assert request.body == b"work/a"


@pytest.mark.parametrize(
    ("status", "code", "is_retried"),
    [(403, "AccessDenied", False), (501, "NotImplemented", False), (500, "InternalError", True)],
)
def test_only_a_transient_version_listing_error_fails_a_deletion(mock_s3, status, code, is_retried):
    partial_xml = b"<DeleteResult><Deleted><Key>team/a</Key><DeleteMarker>true</DeleteMarker>"
    mock_s3.add_route(
        partial_xml + b"</Deleted></DeleteResult>",
        build_error_responder(status, code),
        path="/bucket",
    )
    storage = S3Storage(bucket="bucket", prefix="team")
    with pytest.raises(StorageError, match=code) if is_retried else nullcontext():
        storage.delete(["a"])
        assert list(storage.list_deleted_keys("work")) == []
    assert "?versions" in mock_s3.requests[-1].target
