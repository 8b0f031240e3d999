"""`captiond bulk` and `captiond schedule`, run as subprocesses."""

import json
import signal
import socket
import subprocess
from contextlib import closing

import boto3
import psutil
import pytest

from tests.support.http_server import make_responder
from tests.support.sample_images import make_noise_image
from tests.support.service import CAPTIOND_PATH, Service, build_environment, is_running, wait_until


def create_images(directory, image_count):
    for index in range(image_count):
        path = directory / str(index % 3) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(make_noise_image(path))
    return directory


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def stopped_service(create_service):
    """A service that is not started, configured with a port that has no listener."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield create_service(
            port=reserved_socket.getsockname()[1], faults="stub_inference", lease_seconds=2
        )


@pytest.fixture(scope="module")
def server(tmp_path_factory, create_backends):
    directory = tmp_path_factory.mktemp("bulk")

    with Service(
        directory, faults="stub_inference", folder_roots=directory / "roots", **create_backends()
    ) as service:
        service.roots = directory / "roots"
        yield service
        assert "Traceback" not in service.read_log()


def spawn_bulk_command(service, *arguments, **settings):
    command = [CAPTIOND_PATH, "bulk", *map(str, arguments)]
    return subprocess.Popen(command, env=build_environment(**service.settings | settings))


@pytest.mark.heavy
def test_bulk_captions_directory_with_real_model_and_no_server(stopped_service, photos, tmp_path):
    (directory := tmp_path / "my photos").mkdir()
    for subject, content in photos.items():
        (directory / f"{subject}.jpg").write_bytes(content)
    (directory / "truncated.jpg").write_bytes(photos["cat"][:9000])
    output_path = tmp_path / "all.jsonl"
    del stopped_service.settings["faults"]

    first_result = stopped_service.run_cli("bulk", directory, "--sidecars", "--output", output_path)
    assert (first_result.returncode, first_result.stdout) == (1, "")
    assert "4 captioned, 1 failed" in first_result.stderr
    assert all(subject in (directory / f"{subject}.txt").read_text().lower() for subject in photos)

    (directory / "truncated.jpg").write_bytes(photos["cat"])
    assert "Would caption 1 of 5" in stopped_service.run_cli("bulk", directory, "--dry-run").stdout
    stopped_service.execute_sql("DELETE FROM workers")
    second_result = stopped_service.run_cli(
        "bulk", directory, "--sidecars", "--output", output_path
    )
    assert (second_result.returncode, "1 cached, 4 unchanged" in second_result.stderr) == (0, True)
    assert [row["caption"] for row in read_jsonl(output_path)] == [
        path.read_text() for path in sorted(directory.glob("*.txt"))
    ]
    assert [row.role for row in stopped_service.execute_sql("SELECT role FROM workers")] == ["io"]
    assert stopped_service.list_objects() == []
    assert stopped_service.run_cli("jobs").stdout.count("completed") == 2


@pytest.mark.heavy
def test_bulk_rejects_invalid_arguments_before_creating_items(stopped_service, tmp_path):
    directory = create_images(tmp_path / "photos", 1)
    (empty_directory := tmp_path / "empty").mkdir()
    (url_list_path := tmp_path / "list.csv").write_text(
        "front,back\nhttp://a.example/,http://b.example/"
    )
    for arguments, expected_message in [
        ([tmp_path / "missing"], "does not exist"),
        ([empty_directory], "is empty. Is its volume mounted?"),
        ([url_list_path], "--url-column"),
        ([url_list_path, "--sidecars"], "does not apply to a list"),
        ([directory, "--output", tmp_path / "no/all.csv"], "cannot be written"),
        ([directory, "--output", url_list_path], "did not write"),
        ([directory, "--window", "night"], "--window: A window must be"),
        ([directory, "--sidecars-extension", "jpg"], "--sidecars-extension: "),
        ([directory, "--detach"], "No server"),
    ]:
        result = stopped_service.run_cli("bulk", *arguments)
        assert (result.returncode, expected_message in result.stderr) == (1, True), result.stderr
    assert stopped_service.execute_sql("SELECT * FROM items") == []


def test_bulk_does_not_follow_symlinks_into_the_output_directory(stopped_service, tmp_path):
    directory = create_images(tmp_path / "photos", 1)
    (directory / "link").symlink_to(create_images(tmp_path / "private", 2))
    assert (
        stopped_service.run_cli("bulk", directory, "--output", tmp_path / "all.jsonl").returncode
        == 0
    )
    assert len(read_jsonl(tmp_path / "all.jsonl")) == 1


@pytest.mark.heavy
def test_model_load_failure_exits_and_does_not_block_the_next_run(stopped_service, tmp_path):
    directory = create_images(tmp_path / "photos", 1)
    result = stopped_service.run_cli("bulk", directory, "--model", "not a model", faults="")
    assert (result.returncode, "is not a directory" in result.stderr) == (1, True)
    assert stopped_service.run_cli("bulk", directory).returncode == 0


@pytest.mark.heavy
def test_run_after_sigkill_captions_each_file_exactly_once(stopped_service, tmp_path):
    directory = create_images(tmp_path / "photos", 60)
    stopped_service.run_cli("migrate")
    process = spawn_bulk_command(
        stopped_service, directory, "--sidecars", faults="stub_inference inject_latency=0.1"
    )
    wait_until(lambda: stopped_service.execute_sql("SELECT 1 FROM captions"))
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    wait_until(lambda: not any(map(is_running, children)))
    assert len(stopped_service.execute_sql("SELECT 1 FROM captions")) < 60
    (directory / "late.png").write_bytes(make_noise_image("late"))

    result = stopped_service.run_cli("bulk", directory, "--sidecars")
    assert (result.returncode, "Resuming job_" in result.stderr) == (0, True), result.stderr
    assert len(list(directory.rglob("*.txt"))) == 61
    assert len(stopped_service.execute_sql("SELECT 1 FROM items")) == 61
    assert len(stopped_service.execute_sql("SELECT 1 FROM jobs")) == 1


@pytest.mark.heavy
def test_bulk_survives_sighup_and_delivers_webhook_before_exit(stopped_service, tmp_path, origin):
    stopped_service.run_cli("migrate")
    directory = create_images(tmp_path / "photos", 20)
    process = spawn_bulk_command(
        stopped_service,
        directory,
        "--webhook-url",
        origin.add_route(200),
        faults="stub_inference inject_latency=0.05",
    )
    wait_until(lambda: stopped_service.execute_sql("SELECT 1 FROM items"))
    process.send_signal(signal.SIGHUP)
    assert process.wait(60) == 0
    assert json.loads(origin.requests[0].body)["data"]["job"]["counts"]["succeeded"] == 20


def test_detached_job_reads_and_writes_on_the_server(server):
    directory = create_images(server.roots / "detached", 5)
    result = server.run_cli(
        "bulk", directory, "--sidecars", "--output", directory / "all.csv", "--detach"
    )
    job = server.client.wait(result.stdout.strip(), timeout_s=60)

    assert (job.counts.succeeded, job.bulk.sidecars.written) == (5, 5)
    assert (directory / "all.csv").read_text().count("succeeded") == 5
    # The command recognizes the file as generated, although a worker wrote it.
    assert server.run_cli("bulk", directory, "--output", directory / "all.csv").returncode == 0


def test_directory_outside_server_roots_is_uploaded_incrementally(server, tmp_path):
    directory = create_images(tmp_path / "photos", 70)
    (directory / "dangling.jpg").symlink_to("nonexistent")
    (directory / "page.jpg").write_text("<html>")
    key = server.run_cli("keys", "create", "laptop").stdout.strip()

    def run_bulk_command():
        arguments = ["bulk", directory, "--sidecars", "--output-format", "imagefolder", "--prune"]
        return server.run_cli(*arguments, home=tmp_path / "laptop", url=server.url, api_key=key)

    first_result = run_bulk_command()
    assert (
        "Uploading" in first_result.stderr,
        "70 captioned, 2 failed" in first_result.stderr,
    ) == (True, True)
    (directory / "dangling.jpg").unlink()
    (directory / "0/0.png").rename(directory / "moved.png")
    (directory / "1/1.png").write_bytes(make_noise_image("other"))
    previous_caption = (directory / "1/1.txt").read_text()
    second_result = run_bulk_command()

    assert "1 captioned, 1 cached, 68 unchanged" in second_result.stderr, second_result.stderr
    assert (directory / "1/1.txt").read_text() != previous_caption
    rows = read_jsonl(directory / "metadata.jsonl")
    assert len(rows) == 70
    assert all(
        (directory / row["file_name"]).with_suffix(".txt").read_text() == row["text"]
        for row in rows
    )
    wait_until(lambda: server.list_objects() == [], description="deletion of the uploaded objects")


def test_source_probe_mismatch_is_forbidden(server):
    directory = create_images(server.roots / "mismatch", 1)
    probe = {"source": str(directory / "0/0.png"), "size": 1}
    response = server.http.post("/v1/jobs", json={"source": str(directory), "witness": probe})
    assert (response.status_code, response.json()["field"]) == (403, "source")
    assert "different directory" in response.text


def test_url_list_rerun_retries_only_failed_urls(server, origin, tmp_path):
    stable_url = origin.add_route(make_noise_image("stable"))
    flaky_url = origin.add_route(404, make_noise_image("flaky"))
    url_list_path = tmp_path / "list.csv"
    url_list_path.write_text(
        f"\ufeffShop;\r\n\r\nSKU;Image URL\r\n=1;{stable_url}\r\n2;{flaky_url}\r\n"
    )
    assert server.run_cli("bulk", url_list_path).returncode == 1

    result = server.run_cli("bulk", url_list_path, "--output", "-")
    rows = map(json.loads, result.stdout.splitlines())
    assert [(row["custom_id"], row["status"]) for row in rows] == [
        ("=1", "succeeded"),
        ("2", "succeeded"),
    ]
    assert len(origin.get_requests(stable_url)) == 1


@pytest.mark.heavy
def test_correction_survives_metadata_edit_and_rename_until_deletion_is_confirmed(server, tmp_path):
    old_directory = tmp_path / "old"
    new_directory = tmp_path / "new"
    old_directory.mkdir()
    for name in ("a.jpg", "b.jpg"):
        (old_directory / name).write_bytes(
            make_noise_image(old_directory / name, image_format="JPEG")
        )
    (old_directory / "clip.mp4").touch()

    def run_bulk_command(directory, *flags):
        result = server.run_cli(
            "bulk", directory, "--sidecars", "-o", directory / "all.jsonl", *flags
        )
        assert result.returncode == 0, result.stderr
        return result.stderr

    assert "video: 1" in run_bulk_command(old_directory)
    item_id = read_jsonl(old_directory / "all.jsonl")[0]["id"]
    server.client.correct(item_id, "First.")
    subprocess.run(
        ["exiftool", "-q", "-overwrite_original", "-Rating=5", old_directory / "a.jpg"], check=True
    )
    run_bulk_command(old_directory)
    assert (old_directory / "a.txt").read_text() == "First."

    server.client.correct(item_id, "Second.")
    old_directory.rename(new_directory)
    assert "2 unchanged" in run_bulk_command(new_directory)
    assert (new_directory / "a.txt").read_text() == "Second."
    assert [item.source for item in server.client.search("second")] == [f"{new_directory}/a.jpg"]

    (new_directory / "a.jpg").write_bytes(make_noise_image("other pixels", image_format="JPEG"))
    assert 'kept but not used: "Second."' in run_bulk_command(new_directory)
    (new_directory / "a.jpg").unlink()
    assert "Corrections: 1 kept for missing files" in run_bulk_command(new_directory, "--prune")
    source_id = item_id.partition(".")[0]
    unconfirmed_result = server.run_cli("sources", "forget", source_id)
    assert (unconfirmed_result.returncode, "1 correction." in unconfirmed_result.stderr) == (
        1,
        True,
    )
    confirmed_result = server.run_cli("sources", "forget", source_id, "--delete-corrections")
    assert (confirmed_result.returncode, "1 correction." in confirmed_result.stderr) == (0, True)


@pytest.mark.heavy
def test_url_list_flags_are_applied_and_redirects_are_reported(server, origin, tmp_path):
    front_url = origin.add_route(make_noise_image("front"))
    redirect_url = origin.add_route(make_noise_image("removed"))
    back_url = origin.add_route(make_responder(302, Location=redirect_url))
    path = tmp_path / "list.csv"
    path.write_bytes(f"id,front,back\nŁódź,{front_url},{back_url}\n".encode("iso8859-2"))
    flags = ["--url-column", "2", "--url-column", "back", "--encoding", "iso8859-2", "-o", "-"]
    for _ in range(2):  # the second run reads the stored results
        rows = map(json.loads, server.run_cli("bulk", path, *flags).stdout.splitlines())
        assert [(row["custom_id"], row["source"], row["final_url"]) for row in rows] == [
            ("Łódź", front_url, None),
            ("Łódź", back_url, redirect_url),
        ]


def test_beat_runs_due_schedule_and_sends_webhook(server, origin):
    directory = create_images(server.roots / "nightly", 2)
    add_result = server.run_cli(
        *("schedule", "add", directory, "--cron", "0 2 * * *", "--timezone", "Asia/Tokyo"),
        *("--sidecars-format", "xmp", "--max-tokens", "9", "--webhook-url", origin.add_route(200)),
    )
    schedule_id = add_result.stdout.strip()
    assert "02:00 Asia/Tokyo" in add_result.stderr
    server.execute_sql("UPDATE schedules SET next_run_at = created_at")
    [request] = wait_until(lambda: origin.requests)

    job = json.loads(request.body)["data"]["job"]
    assert (job["bulk"]["schedule_id"], job["options"]["max_tokens"]) == (schedule_id, 9)
    assert len(list(directory.rglob("*.png.xmp"))) == 2
    assert server.run_cli("schedule", "pause", schedule_id).returncode == 0
    assert all(
        status_text in server.run_cli("schedule").stdout
        for status_text in ("paused", "(completed)")
    )
    job_id = server.run_cli("schedule", "run", schedule_id).stdout.strip()
    assert server.client.wait(job_id, timeout_s=60).bulk.scan.unchanged == 2
    server.run_cli("schedule", "remove", schedule_id)
    assert server.client.schedules.list() == []


@pytest.mark.heavy
def test_interactive_caption_preempts_running_bulk_batch(create_service, tmp_path):
    directory = create_images(tmp_path / "photos", 16)
    service = create_service(
        faults="stub_inference inject_latency=0.4", folder_roots=directory
    ).start()
    job = service.client.submit_source(directory)
    wait_until(lambda: service.execute_sql("SELECT 1 FROM leases WHERE host IS NULL AND size = 16"))
    service.client.caption(make_noise_image("now"))
    assert service.client.job(job.id).counts.succeeded == 0
    assert service.client.wait(job.id, timeout_s=60).counts.succeeded == 16


@pytest.mark.heavy
def test_s3_source_is_scanned_across_pages_and_receives_outputs(servers, create_service):
    service = create_service(
        faults="stub_inference",
        folder_roots="s3://library/photos",
        **servers.create_backend_settings(),
    )
    with closing(boto3.Session().client("s3")) as s3_client:

        def put_object(key, content=b""):
            s3_client.put_object(Bucket="library", Key=key, Body=content)

        def read_object(key):
            return (
                s3_client.get_object(Bucket="library", Key=f"photos/{key}")["Body"].read().decode()
            )

        s3_client.create_bucket(Bucket="library")
        for index in range(1001):
            put_object(f"photos/clips/{index}.mp4")
        for key in ("photos/z/a b+é.png", "photos/z/own.png", "photos/zz", "photos-private/c.png"):
            put_object(key, make_noise_image(key))
        put_object("photos/z/own.txt", b"User content.")
        service.start()
        flags = ["--sidecars", "--output-format", "imagefolder"]
        first_result = service.run_cli("bulk", "s3://library/photos/", *flags)
        assert "3 captioned, 1,002 skipped" in first_result.stderr, first_result.stderr
        previous_caption = read_object("z/a b+é.txt")

        put_object("photos/z/a b+é.png", make_noise_image("changed"))
        second_result = service.run_cli("bulk", "s3://library/photos", *flags)
        assert "1 captioned, 2 unchanged" in second_result.stderr
        assert read_object("z/own.txt") == "User content."
        assert read_object("z/a b+é.txt") != previous_caption
        assert (
            json.loads(read_object("metadata.jsonl").splitlines()[0])["file_name"] == "z/a b+é.png"
        )
    for source in ("s3://library/photos-private", "s3://library/photos/../photos-private"):
        assert "outside CAPTIOND_FOLDER_ROOTS" in service.run_cli("bulk", source).stderr
    assert "is empty" in service.run_cli("bulk", "s3://library/photos/none").stderr
