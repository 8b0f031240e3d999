"""`api`, `worker` and `beat` as separate processes."""

import socket
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.sample_images import make_noise_image
from tests.support.service import CAPTIOND_PATH, build_environment, wait_until


@pytest.mark.heavy
def test_job_stays_queued_until_separate_workers_start(
    create_service, create_backends, tiny_model, origin
):
    api = create_service(subcommand="api", model=tiny_model, **create_backends()).start(warm=False)
    job = api.client.submit([origin.add_route(500, make_noise_image(0))])  # the retry requires beat
    assert (job.status, job.waiting_reason) == (
        "queued",
        f"No worker is running the model {tiny_model}.",
    )

    with ExitStack() as stack:
        processes = []
        for subcommand in ("worker", "beat"):
            process = stack.enter_context(
                subprocess.Popen([CAPTIOND_PATH, subcommand], env=build_environment(**api.settings))
            )
            stack.callback(process.kill)
            processes.append(process)
        assert api.client.wait(job.id, timeout_s=120).counts.succeeded == 1
        for process in processes:
            process.terminate()
        assert [process.wait(60) for process in processes] == [0, 0]
    assert api.client.models()[0].status == "offline"
    assert api.stop() == 0


def test_jobs_are_accepted_while_broker_is_down(create_service):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        api = create_service(
            subcommand="api", broker_url=f"redis://127.0.0.1:{unused_socket.getsockname()[1]}"
        )
        job = api.start(warm=False).client.submit([make_noise_image(0)])
    assert job.counts.pending == 1
    wait_until(lambda: "Publishing to the broker failed" in api.read_log())
