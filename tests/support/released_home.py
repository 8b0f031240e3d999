"""Home directories archived from captiond releases, for `tests/migrations/test_upgrade.py`.

To archive a release: `python -m tests.support.released_home RELEASE_NAME CAPTIOND_PATH`.
Never regenerate an existing archive with later code.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
from filelock import FileLock

from tests.support.http_server import StubHttpServer
from tests.support.processes import find_program
from tests.support.sample_images import encode_image, load_photo, make_noise_image
from tests.support.servers import run_servers
from tests.support.service import ROOT, Service, wait_until

ARCHIVE_DIRECTORY = ROOT / "tests/data"
DATABASES = ("sqlite", "postgresql")


@contextmanager
def use_fixed_directory(database_type):
    """Yield a fixed directory, because sources and sidecar records are keyed by absolute path."""
    directory = Path(f"/tmp/captiond-released-home-{database_type}")
    with FileLock(f"{directory}.lock"):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        try:
            yield directory
        finally:
            shutil.rmtree(directory)


def restore_archive(archive_path, directory, database_url):
    """Extract `archive_path` into `directory`, load any SQL dump, and return manifest.json."""
    with tarfile.open(archive_path) as archive:
        archive.extractall(directory, filter="tar")
    if database_url is not None:
        with psycopg.connect(database_url) as connection:
            connection.execute((directory / "dump.sql").read_text())
    return json.loads((directory / "manifest.json").read_text())


def read_training_set(service):
    content = service.http.get("/v1/items/training-set").raise_for_status().content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        checksums = {entry.filename: entry.CRC for entry in archive.infolist()}
        coco_dataset = json.loads(archive.read("captions.json"))
    file_names = {image["id"]: image["file_name"] for image in coco_dataset["images"]}
    return {
        entry["caption"]: checksums[f"images/{file_names[entry['image_id']]}"]
        for entry in coco_dataset["annotations"]
    }


def set_rating(path):
    subprocess.run(
        [find_program("exiftool"), "-q", "-overwrite_original", "-Rating=5", path], check=True
    )


def _write_sources(directory):
    photo_names = {"photos/cat.jpg": "chelsea", "photos/2026/cup.jpg": "coffee"}
    for name, photo_name in (photo_names | {"rated/a.jpg": "astronaut"}).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(
            encode_image(load_photo(photo_name).resize((96, 64)), "JPEG")
        )
    (directory / "nightly").mkdir()
    (directory / "nightly/a.png").write_bytes(make_noise_image("nightly"))
    for path in [*directory.rglob("*.jpg"), *directory.rglob("*.png")]:
        os.utime(path, (1_700_000_000, 1_700_000_000))  # tar does not keep nanoseconds


def _populate_service(service, directory, origin):
    def run_job(request):
        job_id = service.http.post("/v1/jobs", json=request).raise_for_status().json()["id"]
        service.client.wait(job_id, timeout_s=600)
        return job_id

    client = service.client
    client.webhooks.rotate_secret()
    client.webhooks.add_endpoint(origin.add_route(200), events=["item.updated"])

    job, items = service.run_job(
        [
            make_noise_image("upload"),
            origin.add_route(make_noise_image("url")),
            origin.add_route(404),
        ]
    )
    client.correct(items[0].id, "An upload.")

    library_request = {
        "source": f"{directory}/photos",
        "output": f"{directory}/all.csv",
        "sidecars": True,
        "options": {"max_tokens": 8},
    }
    library_job_id = run_job(library_request)
    [cat_item] = [
        item for item in client.contents(library_job_id) if item.source.endswith("cat.jpg")
    ]
    client.correct(cat_item.id, "Felix.")
    run_job(library_request)

    rated_request = {"source": f"{directory}/rated"}
    client.correct(f"{run_job(rated_request)}.0", "Eileen.")

    url = origin.add_route(make_noise_image("row"))
    (directory / "list.csv").write_text(f"url,id,context\n{url},mug,Blue mug\n")
    list_request = {"source": f"{directory}/list.csv", "options": {"max_tokens": 8}}
    client.correct(f"{run_job(list_request)}.0", "A blue mug.")
    wait_until(lambda: not service.execute_sql("SELECT 1 FROM originals WHERE due_at IS NOT NULL"))
    origin.add_route(404, path=url.removeprefix(origin.url))
    run_job(list_request | {"options": {"max_tokens": 9}})

    schedule = client.schedules.add(directory / "nightly", cron="0 2 29 2 *", sidecars=True)
    client.wait(client.schedules.run(schedule.id).id, timeout_s=600)
    wait_until(lambda: all(entry.status == "delivered" for entry in client.webhooks.deliveries()))

    paths = ["keys", "sources", "webhooks/secret", "webhooks/endpoints", "webhooks/deliveries"]
    paths += [f"jobs/{job.id}{suffix}" for job in client.jobs() for suffix in ("", "/items")]
    # Release 0.1.0 detaches the correction after this edit, so `paths` omits the next job.
    set_rating(directory / "rated/a.jpg")
    os.utime(directory / "rated/a.jpg", (1_700_000_001, 1_700_000_001))
    rated_job_id = run_job(rated_request)
    owner_key = service.create_key("shop")
    return {
        "responses": {path: service.http.get(f"/v1/{path}").json() for path in paths},
        "training_set": read_training_set(service),
        "owner_key": owner_key,
        "url_job_id": job.id,
        "rated_job_id": rated_job_id,
        "schedule_id": schedule.id,
        "library_request": library_request,
        "list_request": list_request,
    }


def _write_archive(archive_path, command, database_type, settings):
    with use_fixed_directory(database_type) as directory, StubHttpServer() as origin:
        _write_sources(directory)
        settings = {"command": command, "folder_roots": directory, **settings}
        with Service(directory, **settings) as service:
            manifest = _populate_service(service, directory, origin)
            service.stop()
        service = Service(directory, subcommand="api", **settings).start(warm=False)
        manifest["pending_job_id"] = service.client.submit([make_noise_image("pending")]).id
        service.stop()
        service.close()
        (directory / "manifest.json").write_text(json.dumps(manifest, indent=1))
        service.log_file.unlink()
        if database_url := settings.get("database_url"):
            arguments = [find_program("pg_dump"), "--inserts", "--no-owner", database_url]
            lines = subprocess.check_output(arguments, text=True).splitlines()
            # Omit psql meta-commands, which psycopg cannot execute.
            sql = "\n".join(line for line in lines if not line.startswith("\\"))
            (directory / "dump.sql").write_text(sql)
        with tarfile.open(archive_path, "w:xz") as archive:
            archive.add(directory, ".")


def main():
    release_name, command = sys.argv[1:]
    with run_servers() as servers:
        for database_type in DATABASES:
            settings = (
                {} if database_type == "sqlite" else {"database_url": servers.create_database()}
            )
            archive_path = ARCHIVE_DIRECTORY / f"home-{release_name}-{database_type}.tar.xz"
            _write_archive(archive_path, command, database_type, settings)


if __name__ == "__main__":
    main()
