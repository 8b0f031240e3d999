"""The commands, client calls and routes that no other benchmark times, at two sizes."""

import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.report import measure_ms, print_hardware, print_target
from tests.support.http_server import StubHttpServer
from tests.support.sample_images import make_noise_image
from tests.support.service import Service, wait_until
from tests.support.tiny_model import write_tiny_model

BASE_SIZE = 200
SCALE_FACTOR = 10
MAX_GROWTH = 1.5 * SCALE_FACTOR  # allows for the noise of a single run


def write_inputs(directory, input_size):
    """Write images, references, another tool's predictions and a URL list."""
    (directory / "images").mkdir(parents=True)
    names = [f"{index}.png" for index in range(input_size)]
    for name in names:
        (directory / "images" / name).write_bytes(make_noise_image(name, (96, 96)))
    for file_stem, template in (
        ("references", "A grey square {} on a wall"),
        ("predictions", "A square {}"),
    ):
        captions = {f"images/{name}": template.format(name[:-4]) for name in names}
        (directory / f"{file_stem}.json").write_text(json.dumps(captions))
    rows = (f"{index},https://images.example/{index}.jpg\n" for index in range(50 * input_size))
    (directory / "list.csv").write_text("sku,url\n" + "".join(rows))
    return [directory / "images" / name for name in names]


def generate_operations(service, origin, directory, input_size):
    """Yield (name, function to time). The setup code between yields is not timed."""
    client = service.client
    paths = write_inputs(directory, input_size)
    image_directory = directory / "images"

    def make_command(*arguments):
        def run_operation():
            process = service.run_cli(*arguments)
            assert process.returncode == 0, process.stderr

        return run_operation

    def make_request(path):
        return lambda: service.http.get(path).raise_for_status()

    yield "caption, N files", make_command("caption", image_directory)
    predictions_path = directory / "predictions.json"
    yield (
        "overlay, N files",
        make_command(
            "overlay", image_directory, "--captions", predictions_path, "-o", directory / "o"
        ),
    )
    dataset_flags = (
        "--captions",
        directory / "references.json",
        "--images",
        directory,
        "-o",
        directory / "e",
    )
    yield (
        "evaluate, N images",
        make_command("evaluate", *dataset_flags, "--predictions", predictions_path),
    )
    yield (
        "bulk --dry-run, a list of 50 N",
        make_command("bulk", directory / "list.csv", "--dry-run"),
    )

    yield "submit N uploads", partial(client.submit, paths)
    job = next(client.jobs())
    yield "results of N uploads", lambda: list(client.results(job.id))
    items = list(client.items(job.id))
    yield "correct N captions", lambda: [client.correct(item.id, "Corrected.") for item in items]
    wait_until(lambda: not service.execute_sql("SELECT 1 FROM originals WHERE due_at IS NOT NULL"))
    yield "training_set of N", lambda: list(client.training_set())
    yield "a thumbnail among N", make_request(f"/v1/items/{items[-1].id}/thumbnail")
    yield "jobs export, N items", make_command("jobs", "export", job.id, "--format", "csv")
    yield "delete N uploads", partial(client.delete, job.id)

    failed_job = client.wait(client.submit([origin.add_route(404)] * input_size).id)
    yield "retry N items", partial(client.retry, failed_job.id)
    yield (
        "pause and resume N items",
        lambda: [client.pause(failed_job.id), client.resume(failed_job.id)],
    )
    client.cancel(failed_job.id)

    yield "bulk --upload, N files", make_command("bulk", image_directory, "--upload")
    yield "sources, of N files", make_command("sources")
    yield "sources forget", make_command("sources", "forget", client.sources()[-1].id)

    for index in range(input_size):
        client.submit(["no URL"])
        service.create_key(f"owner {index}")
        if index % 10 == 0:
            client.schedules.add(image_directory, cron="0 0 29 2 *")
    yield "jobs, among N", make_command("jobs")
    yield "client.jobs, all N", lambda: list(client.jobs())
    yield "keys list, N", make_command("keys", "list")
    yield "GET /v1/keys, N", make_request("/v1/keys")
    yield "schedule, N / 10", make_command("schedule")
    yield "models", make_command("models")
    for path in ("/jobs", "/keys", "/schedules", "/readyz"):
        yield f"GET {path}, with N jobs and keys", make_request(path)


def measure_operations_ms(input_size):
    with tempfile.TemporaryDirectory() as temporary_directory, StubHttpServer() as origin:
        directory = Path(temporary_directory)
        settings = {
            "model": write_tiny_model(directory / "model"),
            "cache_dir": directory / "cache",
        }
        with Service(
            directory, faults="stub_inference=64", folder_roots=directory / "data", **settings
        ) as service:
            operations = generate_operations(service, origin, directory / "data", input_size)
            return {name: measure_ms(run_operation) for name, run_operation in operations}


def main():
    print_hardware()
    base_ms, scaled_ms = (
        measure_operations_ms(BASE_SIZE),
        measure_operations_ms(SCALE_FACTOR * BASE_SIZE),
    )
    print(f"{'Milliseconds, with N':34}{BASE_SIZE:>9,}{SCALE_FACTOR * BASE_SIZE:>9,}")
    for name in base_ms:
        print(f"{name:34}{base_ms[name]:9,.0f}{scaled_ms[name]:9,.0f}")
    growth_ratio, name = max((scaled_ms[name] / base_ms[name], name) for name in base_ms)
    measured_text, target = f"{growth_ratio:.1f}, for {name}", f"at most {MAX_GROWTH:g}"
    print_target("largest growth", measured_text, target, is_met=growth_ratio <= MAX_GROWTH)


if __name__ == "__main__":
    main()
