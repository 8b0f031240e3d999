"""docker-compose.yml and the Dockerfiles, tested without a Docker engine."""

import re
import stat
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import boto3
import pytest
from botocore.exceptions import ClientError

from captiond import Client
from tests.support.compose import ComposeStack, create_project, resolve_services
from tests.support.sample_images import make_noise_image
from tests.support.service import ROOT, wait_until


@pytest.fixture
def project():
    with tempfile.TemporaryDirectory() as directory:  # the postgres user cannot access tmp_path
        Path(directory).chmod(0o755)
        create_project(Path(directory))
        yield Path(directory)


def test_env_file_has_unique_secrets_and_is_never_overwritten(project, tmp_path):
    create_project(tmp_path)
    env_texts = [(directory / ".env").read_text() for directory in (project, tmp_path)]
    assert len(set(re.findall(r"[0-9a-f]{48}", "".join(env_texts)))) == 10
    assert stat.S_IMODE((project / ".env").stat().st_mode) == 0o600

    result = subprocess.run([sys.executable, ROOT / "deploy/write_env.py"], cwd=project)
    assert (result.returncode, (project / ".env").read_text()) == (1, env_texts[0])


@pytest.mark.heavy
def test_only_api_port_is_published_and_captiond_runs_as_non_root(project):
    services = resolve_services(project, "--profile", "gpu")
    published_ports = [
        (name, port["host_ip"]) for name in services for port in services[name].get("ports", [])
    ]
    assert published_ports == [("api", "127.0.0.1")]
    assert set(services) - set(resolve_services(project)) == {"gpu-worker"}
    for name, service in services.items():
        if name != "migrate":
            assert service["restart"] == "unless-stopped"
            assert "healthcheck" in service
        if "build" in service:
            dockerfile = (ROOT / service["build"]["dockerfile"]).read_text()
            for user in (service["user"], re.findall(r"^USER (.*)", dockerfile, re.M)[-1]):
                assert re.fullmatch(r"[1-9]\d*:[1-9]\d*", user)


@pytest.mark.heavy
def test_compose_service_commands_complete_a_job(project, tiny_model, origin):
    with (project / ".env").open("a") as env_file:
        env_file.write(f"CAPTIOND_MODEL={tiny_model}\nCAPTIOND_ALLOW_NETWORKS=127.0.0.0/8\n")
    services = resolve_services(project, "--profile", "gpu")
    assert services["gpu-worker"]["command"][-2:] == ["--device", "cuda"]
    services["gpu-worker"]["command"][-1] = "auto"  # so that the test also runs without a GPU
    with closing(ComposeStack(project, services)) as stack:
        stack.start_services()
        for name in services.keys() - {"migrate"}:
            stack.wait_until_healthy(name)
        key = services["api"]["environment"]["CAPTIOND_API_KEY"]
        assert key in (project / ".env").read_text()
        with Client(f"http://{stack.addresses['api']}:8000", key) as client:
            wait_until(lambda: client.models()[0].workers == 2)
            webhook_url = origin.add_route(200)
            for images in ([make_noise_image(0)], [origin.add_route(make_noise_image(1))]):
                job = client.wait(client.submit(images, webhook_url=webhook_url).id, timeout_s=120)
                assert job.counts.succeeded == 1
        wait_until(lambda: len(origin.get_requests(webhook_url)) == 2)
        wait_until(lambda: stack.run_command("api", "captiond", "doctor").returncode == 0)
        assert list((project / "redis").glob("appendonly*"))
        assert list((project / "models" / "captiond").iterdir())

        wrong_credentials = {"aws_access_key_id": "captiond", "aws_secret_access_key": "wrong"}
        endpoint_url = f"http://{stack.addresses['seaweedfs']}:8333"
        with (
            closing(
                boto3.Session(**wrong_credentials).client("s3", endpoint_url=endpoint_url)
            ) as s3_client,
            pytest.raises(ClientError, match="SignatureDoesNotMatch"),
        ):
            s3_client.list_objects_v2(Bucket="captiond")

        for name in ("beat", "io-worker", "api"):
            assert stack.processes[name].stop() == 0
            assert not stack.is_healthy(name)
