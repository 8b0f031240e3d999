"""A worker that fails to start or to load its model reports the error once, and retries."""

import errno
import json
import subprocess
from types import SimpleNamespace

import pytest

from captiond.bulk.embedded_workers import EmbeddedWorkers
from captiond_core.backends import Backends
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.settings import Settings
from captiond_core.workers.registry import WorkerRegistry
from captiond_migrations import migrate_database
from captiond_worker import model_loading
from captiond_worker.supervisor import child_process
from captiond_worker.supervisor.supervisor import Supervisor
from tests.support.fake_hub import read_files, serve_hub
from tests.support.sample_images import make_noise_image
from tests.support.service import run_command, wait_until

ERRORS_BY_FAULT = {
    "incompatible_library": "AttributeError: 'object' object has no attribute 'no_padding'",
    "import_error": "ImportError: libexample.so.1: cannot open shared object file",
    "killed_while_loading": "killed by SIGKILL",
}


def get_model_status(backends):
    model = backends.settings.model
    with backends.begin_read() as tx:
        return WorkerRegistry(tx).describe_model(model, default_model=model).status


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def backends(tmp_path, tiny_model, cache_dir, monkeypatch):
    """Backends configured by environment variables, which supervised workers inherit."""
    for name, value in {"HOME": tmp_path, "MODEL": tiny_model, "CACHE_DIR": cache_dir}.items():
        monkeypatch.setenv(f"CAPTIOND_{name}", str(value))
    monkeypatch.setattr(child_process, "_RESTART_INTERVAL_S", 0)
    monkeypatch.setattr(child_process, "_FAILING_RESTART_INTERVAL_S", 0)
    backends = Backends(Settings())
    migrate_database(backends.database, upgrade=True)
    yield backends
    backends.database.engine.dispose()


@pytest.fixture
def popen_spy(monkeypatch):
    """`Popen` raises EAGAIN while `failure_count` is positive."""
    state = SimpleNamespace(failure_count=0, processes=[])
    original_popen = subprocess.Popen

    def spawn_process(*arguments, **options):
        if state.failure_count:
            state.failure_count -= 1
            raise OSError(errno.EAGAIN, "Resource temporarily unavailable")
        state.processes.append(original_popen(*arguments, **options))
        return state.processes[-1]

    monkeypatch.setattr(subprocess, "Popen", spawn_process)
    return state


@pytest.mark.heavy
@pytest.mark.parametrize("fault_name", ERRORS_BY_FAULT)
def test_permanent_failure_is_reported_in_log_doctor_and_job(
    create_service, tiny_model, fault_name
):
    service = create_service(model=tiny_model, faults=fault_name).start(warm=False)
    job = service.client.submit([make_noise_image(0)])
    expected = ERRORS_BY_FAULT[fault_name]
    wait_until(lambda: expected in service.client.job(job.id).waiting_reason, timeout_s=120)
    doctor_result = service.run_cli("doctor")

    assert doctor_result.returncode == 1
    assert expected in doctor_result.stdout
    assert expected in service.client.job(job.id).waiting_reason
    log_records = [
        json.loads(line) for line in service.read_log().splitlines() if line.startswith("{")
    ]
    [error_record] = [record for record in log_records if record["level"] == "error"]
    assert expected in error_record["event"]
    assert service.read_log().count("Traceback") <= 1


@pytest.mark.heavy
def test_bulk_exits_if_its_worker_crashes_at_each_start(tmp_path, tiny_model):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.png").write_bytes(make_noise_image(0))
    result = run_command(
        "bulk", tmp_path / "images", home=tmp_path / "home", model=tiny_model, faults="import_error"
    )
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert ERRORS_BY_FAULT["import_error"] in line


@pytest.mark.heavy
def test_download_is_retried_until_the_hub_recovers(create_service, hub, tiny_model):
    hub.add_route(500, path="/api/models/acme/flaky/revision/main")
    # Use a name of its own, because services share the pinned revisions in `cache_dir`.
    service = create_service(model="acme/flaky").start(warm=False)
    job = service.client.submit([make_noise_image(0)])
    wait_until(
        lambda: "The error is transient" in service.client.job(job.id).waiting_reason, timeout_s=120
    )

    hub.publish_commit("acme/flaky", read_files(tiny_model))
    assert service.client.wait(job.id, timeout_s=120).counts.succeeded == 1
    assert "Traceback" not in service.read_log()


class Panic(BaseException):
    """Mimics the exception that PyO3 raises for a Rust panic."""


@pytest.mark.parametrize(
    ("error", "is_transient"),
    [
        (Panic("index out of bounds"), False),
        (CaptiondError(ErrorCode.MODEL_UNAVAILABLE, "No weights."), False),
        (PermissionError(errno.EACCES, "Permission denied"), False),
        (CaptiondError(ErrorCode.MODEL_UNAVAILABLE, "No network.", retry_after_s=30), True),
        (OSError(errno.EMFILE, "Too many open files"), True),
        (MemoryError(), True),
    ],
)
def test_repeated_failure_is_reported_once_and_retried_with_backoff(
    monkeypatch, error, is_transient
):
    delays_s = []
    messages = []

    def load_model(_settings):
        if len(delays_s) < 12:
            raise error
        return "loaded"

    monkeypatch.setattr(model_loading, "_load_and_warm_up_model", load_model)
    monkeypatch.setattr(model_loading, "time", SimpleNamespace(sleep=delays_s.append))
    assert model_loading.load_model_with_retry(Settings(), on_failure=messages.append) == "loaded"
    [message] = messages
    assert ("The error is permanent" not in message) == is_transient
    assert (delays_s[0], delays_s[-1]) == (2, 30 if is_transient else 600)


@pytest.mark.heavy
def test_supervisor_retries_after_spawn_failure(backends, popen_spy):
    supervisor = Supervisor(backends, name="test", roles=["model"], extra_models=None)
    popen_spy.failure_count = 1
    with supervisor:
        wait_until(lambda: get_model_status(backends) == "ready")

        popen_spy.failure_count = 1000
        popen_spy.processes[0].kill()
        wait_until(lambda: get_model_status(backends) == "failed")
        assert "Resource temporarily unavailable" in supervisor.get_startup_error()

        popen_spy.failure_count = 0
        wait_until(
            lambda: get_model_status(backends) == "ready" and not supervisor.get_startup_error()
        )
        supervisor.kill_workers()


@pytest.mark.heavy
def test_bulk_retries_after_spawn_failure(backends, popen_spy):
    popen_spy.failure_count = 1
    with EmbeddedWorkers(backends) as embedded_workers:
        embedded_workers.warm_up_model()
        assert (popen_spy.failure_count, get_model_status(backends)) == (0, "ready")


def test_bulk_exits_if_every_spawn_fails(backends, popen_spy):
    popen_spy.failure_count = 1000
    with (
        EmbeddedWorkers(backends) as embedded_workers,
        pytest.raises(CaptiondError, match="could not be created"),
    ):
        embedded_workers.warm_up_model()
