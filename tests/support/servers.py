"""PostgreSQL, Redis and SeaweedFS: containers if Docker is available, else local processes."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from unittest import mock

import boto3
import psycopg
import redis
import yaml
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.processes import (
    Container,
    Process,
    find_free_ports,
    find_program,
    is_docker_available,
)
from tests.support.service import ROOT, wait_until

BUCKET = "captiond"
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
POSTGRES_USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL cannot run as root

_POSTGRES_ARGUMENTS = ["-c", "max_connections=300"]
_REDIS_ARGUMENTS = ["--save", "", "--databases", "256"]  # no persistence across restarts
_WEED_ARGUMENTS = [
    "server",
    "-s3",
    "-s3.port.iceberg=0",
    "-master.telemetry=false",
    "-volume.max=32",
]
_WEED_ARGUMENTS += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=1024"]


class Servers:
    """`postgres`, `redis` and `s3` can each be killed, restarted, suspended and resumed."""

    def __init__(self, directory, *, in_docker):
        self._indices = count()
        self._ports = dict(
            zip(("postgres_port", "redis_port", "s3_port"), find_free_ports(3), strict=True)
        )
        self._postgres_url = f"postgresql://test@127.0.0.1:{self._ports['postgres_port']}"
        self.aws = CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3_port']}"}
        servers = (
            _create_containers(**self._ports)
            if in_docker
            else _create_processes(directory, **self._ports)
        )
        self.all = self.postgres, self.redis, self.s3 = servers

    def create_database(self, options=""):
        database_name = f"captiond_{next(self._indices)}"
        with psycopg.connect(f"{self._postgres_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {database_name} {options}")
        return f"{self._postgres_url}/{database_name}"

    def create_backend_settings(self):
        """Return settings for a new database, Redis database and S3 prefix."""
        index = next(self._indices)
        return {
            "database_url": self.create_database(),
            "broker_url": f"redis://127.0.0.1:{self._ports['redis_port']}/{index}",
            "storage_url": f"s3://{BUCKET}/service-{index}",
        }

    def wait_until_ready(self):
        """Wait until all three servers respond."""
        url = f"{self._postgres_url}/postgres"
        wait_until_available(lambda: psycopg.connect(url).close(), psycopg.OperationalError)
        with redis.Redis("127.0.0.1", self._ports["redis_port"]) as client:
            wait_until_available(client.ping, redis.ConnectionError)
        config = Config(retries={"total_max_attempts": 1})
        with closing(boto3.Session().client("s3", config=config)) as s3_client:

            def write_probe():
                if not s3_client.list_buckets()["Buckets"]:
                    s3_client.create_bucket(Bucket=BUCKET)
                s3_client.put_object(Bucket=BUCKET, Key="probe", Body=b".")

            wait_until_available(write_probe, BotoCoreError, ClientError)


@contextmanager
def run_servers(*, in_docker=None):
    """Start the servers, and set the `AWS_*` variables so that boto3 uses the local S3 server."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        directory.chmod(0o755)
        servers = Servers(
            directory, in_docker=is_docker_available() if in_docker is None else in_docker
        )
        for server in servers.all:
            stack.callback(server.close)
            server.start()
        stack.enter_context(mock.patch.dict(os.environ, servers.aws))
        servers.wait_until_ready()
        yield servers


def init_postgres(data_directory, *flags):
    data_directory.mkdir(parents=True, exist_ok=True)
    if POSTGRES_USER:
        shutil.chown(data_directory, POSTGRES_USER)
    command = [find_program("initdb"), "--encoding=UTF8", "--no-sync", *flags, data_directory]
    subprocess.run(command, user=POSTGRES_USER, cwd=data_directory, check=True, capture_output=True)
    with (data_directory / "postgresql.conf").open("a") as config_file:
        config_file.write("unix_socket_directories = ''\n")


def _create_processes(directory, *, postgres_port, redis_port, s3_port):
    def create_process(name, *arguments, **options):
        return Process(
            [find_program(name), *arguments],
            log_file=directory / f"{name}.log",
            cwd=directory,
            env=os.environ | CREDENTIALS,
            **options,
        )

    init_postgres(directory / "postgres", "--auth=trust", "--username=test")
    port_flags = [
        f"{component}.port{suffix}"
        for component in ("s3", "master", "volume", "filer")
        for suffix in ("", ".grpc")
    ]
    ports = [
        s3_port,
        *(port for port in find_free_ports(10) if port not in {postgres_port, redis_port, s3_port}),
    ]
    return (
        create_process(
            *(
                "postgres",
                "-D",
                "postgres",
                "-h",
                "127.0.0.1",
                "-p",
                postgres_port,
                *_POSTGRES_ARGUMENTS,
            ),
            user=POSTGRES_USER,
            kill_signal=signal.SIGQUIT,  # immediate shutdown, including child processes
        ),
        create_process(
            "redis-server", "--bind", "127.0.0.1", "--port", redis_port, *_REDIS_ARGUMENTS
        ),
        create_process(
            "weed", *_WEED_ARGUMENTS, "-dir=.", *map("-{}={}".format, port_flags, ports)
        ),
    )


def _create_containers(*, postgres_port, redis_port, s3_port):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    postgres_environment = {"POSTGRES_USER": "test", "POSTGRES_HOST_AUTH_METHOD": "trust"}
    weed_arguments = [*_WEED_ARGUMENTS, "-s3.ip.bind=0.0.0.0", "-master.volumePreallocate=false"]
    return (
        Container(
            services["postgres"]["image"],
            _POSTGRES_ARGUMENTS,
            ports={5432: postgres_port},
            env=postgres_environment,
        ),
        Container(services["redis"]["image"], _REDIS_ARGUMENTS, ports={6379: redis_port}, env={}),
        Container(
            services["seaweedfs"]["image"], weed_arguments, ports={8333: s3_port}, env=CREDENTIALS
        ),
    )


def wait_until_available(probe, *error_types):
    def is_available():
        with suppress(*error_types):
            probe()
            return True
        return False

    wait_until(is_available, timeout_s=120, description="a server to start")
