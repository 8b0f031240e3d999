"""Recovery of jobs after process crashes and storage outages."""

import shutil
import signal
import threading
import time
from contextlib import suppress

import psutil
import pytest

from captiond import ApiError
from captiond_core.jobs import recovery
from tests.support.sample_images import make_noise_image
from tests.support.service import is_running, wait_until

RECOVERY_TIMEOUT_S = 60
LEASE_S = 6


def start_job(service, origin, item_count):
    """Return the job's id once an item has succeeded and a model worker holds a lease."""
    urls = [origin.add_route(make_noise_image(index)) for index in range(item_count)]
    job = service.client.submit(urls, webhook_url=origin.add_route(200, path="/hook"))
    wait_until(lambda: service.client.job(job.id).counts.succeeded)
    wait_until(lambda: service.execute_sql("SELECT 1 FROM leases WHERE host IS NULL"))
    return job.id


def wait_with_per_item_timeout(client, job_id):
    """The real model's speed depends on CPU load, so time out only if no item finishes."""
    while pending_count := client.job(job_id).counts.pending:
        wait_until(
            lambda: client.job(job_id, wait_s=1).counts.pending < pending_count,
            timeout_s=RECOVERY_TIMEOUT_S,
            description="the next caption",
        )


def assert_items_finish_exactly_once(service, origin, job_id, item_count, *, is_slow=False):
    succeeded_items = list(service.client.items(job_id, status="succeeded"))
    assert 0 < len(succeeded_items) < item_count
    if is_slow:
        wait_with_per_item_timeout(service.client, job_id)
    job = service.client.wait(job_id, timeout_s=RECOVERY_TIMEOUT_S)
    items = list(service.client.items(job_id))

    assert (job.counts.succeeded, job.counts.pending, job.counts.total) == (
        item_count,
        0,
        item_count,
    )
    assert [(item.status, item.cached) for item in items] == [("succeeded", False)] * item_count
    assert [items[item.index] for item in succeeded_items] == succeeded_items
    assert service.execute_sql("SELECT count(*) FROM captions") == [(item_count,)]
    assert service.execute_sql("SELECT count(*) FROM webhook_deliveries") == [(1,)]
    wait_until(lambda: origin.get_requests(f"{origin.url}/hook"))


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("model_worker", marks=pytest.mark.heavy),
        pytest.param("both_workers", marks=pytest.mark.heavy),
        "all_processes",
    ],
)
def test_job_completes_after_sigkill(create_service, create_backends, origin, tiny_model, target):
    service = create_service(model=tiny_model, lease_seconds=LEASE_S, **create_backends()).start()
    job_id = start_job(service, origin, 1000)
    if target == "model_worker":
        processes = [service.get_worker_process("model")]
    elif target == "both_workers":
        processes = [service.get_worker_process("model"), service.get_worker_process("io")]
    else:
        processes = [service.process, *service.list_descendants()]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    if target == "all_processes":
        service.start(warm=False)
    assert_items_finish_exactly_once(service, origin, job_id, 1000)
    wait_until(lambda: not service.list_objects(), description="deletion of staged objects")


@pytest.mark.heavy
def test_job_runs_after_sigkill_of_idle_model_worker(
    create_service, create_backends, origin, tiny_model
):
    service = create_service(model=tiny_model, **create_backends()).start()
    service.run_job([make_noise_image(0)])
    service.get_worker_process("model").kill()
    job = service.client.submit([origin.add_route(make_noise_image(1))])
    assert service.client.wait(job.id, timeout_s=RECOVERY_TIMEOUT_S).counts.succeeded == 1


@pytest.mark.heavy
def test_sigkill_of_serve_stops_children_and_job_resumes_with_real_model(create_service, origin):
    service = create_service(lease_seconds=LEASE_S).start()
    job_id = start_job(service, origin, 20)
    children = service.list_descendants()
    service.process.kill()
    wait_until(
        lambda: not any(map(is_running, children)),
        timeout_s=10,
        description="exit of child processes",
    )

    service.start(warm=False)
    assert_items_finish_exactly_once(service, origin, job_id, 20, is_slow=True)
    assert "its items will be run again" in service.read_log()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("signal_number", "to_every_process"),
    [(signal.SIGTERM, False), (signal.SIGINT, False), (signal.SIGTERM, True)],
)
def test_signal_shuts_down_all_processes_gracefully(
    create_service, create_backends, origin, tiny_model, signal_number, to_every_process
):
    service = create_service(model=tiny_model, **create_backends()).start()
    job_id = start_job(service, origin, 600)
    children = service.list_descendants()

    if to_every_process:  # systemd signals every process in the cgroup
        for child in children:
            child.send_signal(signal_number)
    assert service.stop(signal_number) == 0
    wait_until(lambda: not any(map(is_running, children)), timeout_s=5)
    assert not service.execute_sql("SELECT 1 FROM leases")
    assert service.execute_sql("SELECT DISTINCT status FROM workers") == [("offline",)]
    assert "Traceback" not in service.read_log()
    service.start(warm=False)
    assert_items_finish_exactly_once(service, origin, job_id, 600)


def test_second_serve_fails_on_same_home_or_port(service, tmp_path):
    same_home_result = service.run_cli("serve", "--port", "0")
    assert (same_home_result.returncode, same_home_result.stderr[:31]) == (
        1,
        "Error: Another `captiond serve`",
    )
    same_port_result = service.run_cli(
        "serve", "--port", service.url.rpartition(":")[2], home=tmp_path
    )
    assert (same_port_result.returncode, "--port" in same_port_result.stderr) == (1, True)


@pytest.mark.heavy
def test_jobs_wait_for_unavailable_model_and_report_reason(
    create_service, origin, tiny_model, tmp_path
):
    model_directory = tmp_path / "empty-model"
    model_directory.mkdir()
    service = create_service(model=model_directory, fetch_ahead_items=20).start(warm=False)
    job = service.client.submit([origin.add_route(make_noise_image(index)) for index in range(100)])

    wait_until(lambda: "has no config.json" in service.client.job(job.id).waiting_reason)
    assert not service.client.health().model_loaded
    assert service.http.get("/readyz").status_code == 200
    with pytest.raises(ApiError, match=r"has no config\.json") as error_info:
        service.client.caption(make_noise_image(0))
    assert error_info.value.status == 503
    wait_until(service.list_objects)
    assert len(origin.requests) <= 20

    # Staged objects are not fsynced, so a power failure can lose or corrupt them.
    wait_until(lambda: not service.execute_sql("SELECT 1 FROM leases"))
    additional_jobs = [
        service.client.submit([origin.add_route(make_noise_image(-index))]) for index in (1, 2)
    ]
    ready_keys_query = "SELECT max(object_key) FROM items WHERE state = 'ready' GROUP BY job_id"
    wait_until(lambda: len(service.execute_sql(ready_keys_query)) == 3)
    truncated_path, missing_path, unreadable_path = (
        service.get_storage_directory() / key for [key] in service.execute_sql(ready_keys_query)
    )
    truncated_path.write_bytes(truncated_path.read_bytes()[:100])
    missing_path.unlink()
    unreadable_path.unlink()
    unreadable_path.mkdir()  # causes a read error while storage is available
    shutil.copytree(tiny_model, model_directory, dirs_exist_ok=True)
    service.start()
    for submitted_job in (job, *additional_jobs):
        counts = service.client.wait(submitted_job.id, timeout_s=60).counts
        assert counts.succeeded == counts.total


def test_storage_outage_fails_no_item(create_service, origin, tiny_model):
    service = create_service(model=tiny_model).start()
    storage_directory = service.get_storage_directory()
    unmount_event = threading.Event()
    job = service.client.submit(
        [
            origin.add_route(
                lambda handler: (
                    unmount_event.wait(30) and handler.send_reply(200, make_noise_image(0))
                )
            )
        ]
    )
    moved_directory = storage_directory.rename(storage_directory.with_name("unmounted"))
    unmount_event.set()

    wait_until(
        lambda: service.client.job(job.id).waiting_reason == "Storage is unavailable or full."
    )
    time.sleep(0.25)
    assert service.http.get("/readyz").status_code == 503
    assert service.http.post("/v1/jobs", files={"files": make_noise_image(1)}).status_code == 503
    moved_directory.rename(storage_directory)
    assert service.client.wait(job.id, timeout_s=60).counts.succeeded == 1
    assert len(origin.requests) == 1


@pytest.mark.heavy
def test_start_with_unmounted_volume_loses_no_upload(create_service):
    service = create_service(subcommand="api", faults="stub_inference").start(warm=False)
    job = service.client.submit([make_noise_image(0)])
    storage_directory = service.get_storage_directory()
    moved_directory = storage_directory.rename(storage_directory.with_name("unmounted"))
    service.subcommand = "serve"
    service.start()

    wait_until(
        lambda: service.client.job(job.id).waiting_reason == "Storage is unavailable or full."
    )
    assert "Is its volume mounted?" in service.run_cli("doctor").stdout
    assert not storage_directory.exists()
    moved_directory.rename(storage_directory)
    assert service.client.wait(job.id, timeout_s=60).counts.succeeded == 1


@pytest.mark.heavy
def test_image_that_crashes_worker_fails_only_its_item(create_service, create_backends):
    assert_only_poison_image_fails(
        create_service(
            faults="stub_inference inject_decoder_fault=kills", lease_seconds=3, **create_backends()
        )
    )


@pytest.mark.heavy
def test_image_that_hangs_worker_fails_only_its_item(create_service):
    service = create_service(faults="stub_inference inject_decoder_fault=hangs", lease_seconds=3)
    assert_only_poison_image_fails(service)
    assert " in decode_or_crash\n" in service.read_log()


def assert_only_poison_image_fails(service):
    service.start()
    images = [make_noise_image(index) for index in range(12)]
    images[5] += b"POISON"
    job, items = service.run_job(images)

    assert (job.counts.succeeded, items[5].error.code) == (11, "worker_crashed")
    assert service.read_log().count("A process ended; restarting it") == 1 + recovery.MAX_CRASHES
