"""MinIO on loopback, which enforces IAM policies, Object Lock and Content-MD5."""

import json
import os
import subprocess
from contextlib import closing, contextmanager
from itertools import count

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.processes import Process, find_free_ports, find_program
from tests.support.servers import CREDENTIALS, wait_until_available

_ADMIN = "admin"
_PASSWORD = "test-password"


class Minio:
    def __init__(self, directory, port):
        self._directory = directory
        self._port = port
        self._user_indices = count()
        self.endpoint_url = f"http://127.0.0.1:{port}"
        self.admin_environment = self._build_environment(_ADMIN)
        session = boto3.Session(_ADMIN, _PASSWORD, region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=self.endpoint_url)

    def create_user(self, statements):
        """Return the `AWS_*` variables of a new user whose policy has `statements`."""
        user_name = f"user-{next(self._user_indices)}"
        policy_file = self._directory / f"{user_name}.json"
        policy_file.write_text(json.dumps({"Version": "2012-10-17", "Statement": statements}))
        self._run_admin_command("user", "add", "local", user_name, _PASSWORD)
        self._run_admin_command("policy", "create", "local", user_name, policy_file)
        self._run_admin_command("policy", "attach", "local", user_name, "--user", user_name)
        return self._build_environment(user_name)

    def _build_environment(self, user_name):
        return CREDENTIALS | {
            "AWS_ACCESS_KEY_ID": user_name,
            "AWS_SECRET_ACCESS_KEY": _PASSWORD,
            "AWS_ENDPOINT_URL": self.endpoint_url,
        }

    def _run_admin_command(self, *arguments):
        alias_env = {"MC_HOST_local": f"http://{_ADMIN}:{_PASSWORD}@127.0.0.1:{self._port}"}
        command = [find_program("mc"), "--config-dir", self._directory / "mc", "admin", *arguments]
        subprocess.run(command, env=os.environ | alias_env, check=True, capture_output=True)


@contextmanager
def run_minio(directory):
    [port] = find_free_ports(1)
    environment = os.environ | {
        "MINIO_ROOT_USER": _ADMIN,
        "MINIO_ROOT_PASSWORD": _PASSWORD,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = [find_program("minio"), "server", "--address", f"127.0.0.1:{port}"]
    command += ["--certs-dir", directory / "certs", directory / "data"]
    process = Process(command, log_file=directory / "minio.log", env=environment)
    minio = Minio(directory, port)
    with closing(process.start()), closing(minio.client):
        wait_until_available(minio.client.list_buckets, BotoCoreError, ClientError)
        yield minio
