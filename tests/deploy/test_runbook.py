"""The procedures of docs/operations.md, executed verbatim."""

import io
import shutil
import ssl
import zipfile
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest

import captiond_migrations
from captiond import ApiError, Client
from tests.support.docs import extract_section_examples, run_shell
from tests.support.processes import Process, find_free_ports, find_program
from tests.support.sample_images import make_noise_image
from tests.support.service import wait_until

NEXT_REVISION = """
import sqlalchemy as sa
from alembic import op

revision = "next"
down_revision = "{head}"


def upgrade():
    op.add_column("items", sa.Column("new_column", sa.Text))
"""


def start_jobs(service, origin, webhook_url):
    """Submit a URL job and an upload job. Return their ids once captioning has started."""
    service.subcommand = "api"
    service.start(warm=False)
    uploads = [make_noise_image(("upload", index)) for index in range(100)]
    urls = [origin.add_route(make_noise_image(index)) for index in range(100)]
    job_ids = [
        service.client.submit(images, webhook_url=webhook_url).id for images in (urls, uploads)
    ]
    service.subcommand = "serve"
    service.start(warm=False)
    wait_until(lambda: service.client.job(job_ids[0]).counts.succeeded)
    return job_ids


def extract_zip(chunks):
    with zipfile.ZipFile(io.BytesIO(b"".join(chunks))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def assert_jobs_succeed(service, job_ids):
    for job_id in job_ids:
        assert service.client.wait(job_id, timeout_s=120).counts.succeeded == 100


@pytest.mark.heavy
def test_backup_during_a_job_restores_and_job_finishes(
    create_service, create_backends, tiny_model, origin, tmp_path
):
    settings = {"model": tiny_model, "lease_seconds": 4, "faults": "inject_latency=0.04"}
    webhook_url = origin.add_route(200)
    original_service = create_service(**settings, **create_backends()).start()
    finished_job, [item] = original_service.run_job([make_noise_image("done")])
    corrected_item = original_service.client.correct(item.id, "Corrected.")
    training_set = extract_zip(original_service.client.training_set())
    secret = original_service.client.webhooks.secret()
    job_ids = start_jobs(original_service, origin, webhook_url)
    model_worker = original_service.get_worker_process("model")
    model_worker.suspend()  # keep the jobs unfinished for the duration of the backup
    restored_service = create_service(**settings, **create_backends())
    if "storage_url" in original_service.settings:
        setup_script, backup_script, restore_script = extract_section_examples(
            "operations.md", "PostgreSQL and S3"
        )
        restored_service.settings["api_key"] = original_service.key
    else:
        setup_script = ""
        backup_script, restore_script = extract_section_examples(
            "operations.md", "SQLite and a directory"
        )
        assert original_service.run_cli("models", "add", tiny_model, "--name=added").returncode == 0
    tool_directories = [Path(find_program("initdb")).parent]
    run_shell(
        setup_script + backup_script, original_service, tmp_path, tool_directories=tool_directories
    )
    model_worker.kill()
    original_service.close()
    restored_service.home.parent.mkdir()
    run_shell(
        setup_script + restore_script, restored_service, tmp_path, tool_directories=tool_directories
    )

    assert restored_service.execute_sql("SELECT 1 FROM jobs WHERE pending > 0")
    assert len(restored_service.list_objects()) == 102
    if "storage_url" not in original_service.settings:
        assert "added" in restored_service.run_cli("models", "list").stdout
    restored_service.start()
    assert (restored_service.key, restored_service.client.webhooks.secret()) == (
        original_service.key,
        secret,
    )
    assert list(restored_service.client.items(finished_job.id)) == [corrected_item]
    assert extract_zip(restored_service.client.training_set()) == training_set
    assert make_noise_image("done") in training_set.values()
    assert_jobs_succeed(restored_service, job_ids)


@pytest.mark.heavy
def test_upgrade_preserves_queued_jobs(
    create_service, create_backends, tiny_model, origin, tmp_path
):
    webhook_url = origin.add_route(200)
    service = create_service(model=tiny_model, faults="inject_latency=0.04", **create_backends())
    job_ids = start_jobs(service, origin, webhook_url)
    assert service.stop() == 0
    assert service.execute_sql("SELECT 1 FROM jobs WHERE pending > 0")

    del service.settings["faults"]
    package_directory = Path(captiond_migrations.__file__).parent
    newer_package_directory = shutil.copytree(
        package_directory, tmp_path / "newer" / package_directory.name
    )
    [[head_revision]] = service.execute_sql("SELECT version_num FROM alembic_version")
    (newer_package_directory / "versions/next.py").write_text(
        NEXT_REVISION.format(head=head_revision)
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PYTHONPATH", str(newer_package_directory.parent))
        assert "Run `captiond migrate`" in service.run_cli("worker").stderr
        assert service.run_cli("migrate").returncode == 0
        assert_jobs_succeed(service.start(), job_ids)
        wait_until(lambda: len(origin.get_requests(webhook_url)) == 2)
    assert service.execute_sql("SELECT count(new_column) FROM items") == [(0,)]
    assert "from a newer captiond" in service.run_cli("worker").stderr


def test_lost_admin_key_can_be_replaced(create_service, tmp_path):
    api = create_service(subcommand="api").start(warm=False)
    job = api.client.submit(["x"])
    [script] = extract_section_examples("operations.md", "A lost admin key")
    new_key, _header, lost_key_row, _new_key_row = run_shell(script, api, tmp_path).splitlines()

    assert api.run_cli("keys", "revoke", lost_key_row.split()[0]).returncode == 0
    with Client(api.url, new_key) as client:
        assert client.job(job.id).id == job.id
    with pytest.raises(ApiError, match="revoked"):
        api.client.job(job.id)


@pytest.mark.heavy
def test_service_works_behind_tls_proxy(create_service, tmp_path, origin):
    service = create_service(faults="stub_inference").start()
    [port] = find_free_ports(1)
    [site_config] = extract_section_examples("operations.md", "TLS in front")
    site_config = site_config.replace("captions.example.com", f"localhost:{port}")
    local_ca_options = "local_certs", "skip_install_trust", "auto_https disable_redirects"
    global_options = "\n".join(
        ["{", "admin off", "default_bind 127.0.0.1", *local_ca_options, "}\n"]
    )
    (tmp_path / "Caddyfile").write_text(
        global_options + site_config.replace("127.0.0.1:8000", service.url)
    )
    root_certificate_path = tmp_path / ".local/share/caddy/pki/authorities/local/root.crt"
    caddy_process = Process(
        [find_program("caddy"), "run"],
        log_file=tmp_path / "log",
        cwd=tmp_path,
        env={"HOME": tmp_path},
    )

    def submit_job():
        with suppress(OSError, httpx.TransportError):
            return httpx.post(
                f"https://localhost:{port}/v1/jobs",
                files={"files": make_noise_image(0)},
                data={"webhook_url": origin.add_route(200)},
                headers={"Authorization": f"Bearer {service.key}", "Prefer": "wait=30"},
                verify=ssl.create_default_context(cafile=root_certificate_path),
                trust_env=False,
                timeout=60,
            )
        return None

    with closing(caddy_process.start()):
        assert wait_until(submit_job).json()["counts"]["succeeded"] == 1
    assert (
        f"https://localhost:{port}/v1/jobs/".encode() in wait_until(lambda: origin.requests)[0].body
    )
