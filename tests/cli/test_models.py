"""`captiond models`, devices, and services that load several models."""

import json
import shutil
from types import SimpleNamespace

import pytest

from captiond import ApiError
from captiond_core.errors import CaptiondError
from captiond_core.inference.checkpoints.export_files import VIT_GRAPH
from captiond_core.inference.devices import selection
from captiond_core.inference.devices.gpu_support import GpuSupport
from captiond_worker.supervisor.supervisor import Supervisor
from tests.support.fake_hub import read_files, serve_hub
from tests.support.sample_images import make_noise_image
from tests.support.service import run_command, wait_until
from tests.support.tiny_model import write_tiny_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def run_cli(tmp_path):
    (tmp_path / "a.png").write_bytes(make_noise_image(0))
    return lambda *arguments: run_command(
        *arguments, home=tmp_path / "home", cache_dir=tmp_path / "cache"
    )


@pytest.mark.heavy
def test_pulled_model_works_offline_and_stays_pinned_until_next_pull(hub, run_cli, tmp_path):
    def get_caption(model="acme/tiny"):
        return run_cli("caption", tmp_path / "a.png", "--model", model).stdout

    ignored_files = {
        "modeling.py": b"raise SystemExit",
        "pytorch_model.bin": b"",
        "onnx/config.json": b"{}",
    }
    first_commit = hub.publish_commit(
        "acme/tiny", read_files(write_tiny_model(tmp_path / "one")) | ignored_files
    )
    assert run_cli("models", "pull", "acme/tiny").stdout == f"{first_commit}\n"
    assert not [
        request for request in hub.requests if request.target.endswith(tuple(ignored_files))
    ]

    second_commit = hub.publish_commit(
        "acme/tiny", read_files(write_tiny_model(tmp_path / "two", seed=1))
    )
    hub.requests.clear()
    assert get_caption() == get_caption(tmp_path / "one") != get_caption(tmp_path / "two")
    assert hub.requests == []

    assert run_cli("models", "add", "acme/tiny@" + first_commit, "--name", "old").stdout == "old\n"
    assert run_cli("models", "pull", "acme/tiny").stdout == f"{second_commit}\n"
    assert (get_caption(), get_caption("old")) == (
        get_caption(tmp_path / "two"),
        get_caption(tmp_path / "one"),
    )
    rows = [line.split() for line in run_cli("models", "list").stdout.splitlines()]
    assert rows[2:] == [
        ["old", "added", first_commit[:12], "acme/tiny"],
        ["acme/tiny", "pulled", second_commit[:12]],
    ]

    assert "with its files" in run_cli("models", "remove", "old").stderr
    assert not list(tmp_path.glob(f"hf/**/snapshots/{first_commit}"))
    assert not list(tmp_path.glob(f"cache/graphs/{first_commit}*/"))
    assert get_caption() == get_caption(tmp_path / "two")


def test_private_model_requires_hf_token(hub, run_cli, tiny_model, monkeypatch):
    commit = hub.publish_commit("acme/private", read_files(tiny_model), token="hf_secret")
    assert "needs an HF_TOKEN" in run_cli("models", "pull", "acme/private").stderr
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    result = run_cli("models", "pull", "acme/private")
    assert (result.stdout, "%|" in result.stderr) == (f"{commit}\n", False)  # no progress bar


def test_pull_uses_safetensors_conversion_and_never_downloads_pickles(hub, run_cli, tiny_model):
    files = read_files(tiny_model)
    pickled_files = {
        name.replace("model.safetensors", "pytorch_model.bin"): content
        for name, content in files.items()
    }
    outdated_commit = hub.publish_commit(
        "acme/old", pickled_files | {"pytorch_model.bin": b"earlier weights"}
    )
    main_commit = hub.publish_commit("acme/old", pickled_files, parent=outdated_commit)
    hub.publish_commit(
        "acme/old", files | {"extra.json": b"{}"}, ref="refs/pr/1", parent=main_commit
    )
    hub.publish_commit(
        "acme/old", files | {"outdated.json": b"{}"}, ref="refs/pr/2", parent=outdated_commit
    )
    hub.open_pull_requests("acme/old", "untrusted-user", "SFconvertbot")
    assert "has no model.safetensors" in run_cli("models", "pull", "acme/old").stderr

    converted_commit = hub.publish_commit("acme/old", files, ref="refs/pr/3", parent=main_commit)
    hub.open_pull_requests("acme/old", "untrusted-user", "SFconvertbot", "SFconvertbot")
    assert run_cli("models", "pull", "acme/old").stdout == f"{converted_commit}\n"
    assert not [request for request in hub.requests if request.target.endswith(".bin")]


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (
            lambda path: (path / "model.safetensors").rename(path / "pytorch_model.bin"),
            "Pickled weights",
        ),
        (
            lambda path: (path / "model.safetensors").write_bytes(b"cut"),
            "corrupt model.safetensors",
        ),
        (lambda path: (path / "config.json").write_text("[1"), "corrupt config.json"),
        (
            lambda path: (path / "config.json").write_text('{"attn_implementation": "a/b"}'),
            "code to download",
        ),
        (lambda path: (path / "tokenizer.json").unlink(), "no tokenizer.json"),
    ],
)
def test_add_rejects_unsafe_or_invalid_model_directory(
    run_cli, tiny_model, tmp_path, corrupt_model, message
):
    directory = shutil.copytree(tiny_model, tmp_path / "custom")
    corrupt_model(directory)
    result = run_cli("models", "add", directory)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (
        1,
        True,
        False,
    )
    assert not (tmp_path / "home/models").exists()


def test_pull_downloads_exported_graphs(run_cli, hub, tiny_model):
    export_files = {"export.json": b"{}", VIT_GRAPH: b"", "onnx/other.onnx": b""}
    hub.publish_commit("acme/exported", read_files(tiny_model) | export_files)
    assert run_cli("models", "pull", "acme/exported").returncode == 0
    assert {
        request.target.rpartition("/")[2] for request in hub.requests if ".onnx" in request.target
    } == {"encoder_model_quantized.onnx"}


@pytest.mark.heavy
def test_add_never_executes_custom_model_code(run_cli, small_model, tmp_path):
    directory = shutil.copytree(small_model("llava"), tmp_path / "custom")
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForImageTextToText": "custom.Model"}
    (directory / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": auto_map})
    )
    assert "never runs a model's code" in run_cli("models", "add", directory).stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.heavy
def test_added_model_is_served_without_restart_until_removed(
    create_service, origin, tiny_model, tmp_path
):
    service = create_service(model=tiny_model).start()
    model_directory = write_tiny_model(tmp_path / "custom", seed=1)

    def get_caption(**options):
        _, [item] = service.run_job([make_noise_image(0)], options=options)
        return item.caption

    with pytest.raises(ApiError, match="No worker has the model 'custom'"):
        get_caption(model="custom")
    assert service.run_cli("models", "add", model_directory).stdout == "custom\n"
    first_caption = get_caption(model="custom")
    assert first_caption != get_caption()
    assert "ready on cpu" in service.run_cli("models").stdout.splitlines()[2]

    service.run_cli("models", "add", write_tiny_model(model_directory, seed=2))
    assert get_caption(model="custom") != first_caption

    job = service.client.submit([origin.add_route(503)], options={"model": "custom"})
    assert f"{job.id} uses custom" in service.run_cli("models", "remove", "custom").stderr
    service.client.cancel(job.id)
    assert service.run_cli("models", "remove", "custom").returncode == 0
    wait_until(lambda: len(service.client.models()) == 1)
    assert (model_directory / "model.safetensors").exists()


@pytest.mark.heavy
def test_adding_default_name_again_replaces_the_default_model(create_service, tiny_model, tmp_path):
    service = create_service(model="custom")
    service.run_cli("models", "add", tiny_model, "--name", "custom")
    first_response = service.start().client.caption(make_noise_image(0))
    service.run_cli("models", "add", write_tiny_model(tmp_path / "new", seed=1), "--name", "custom")
    assert service.client.caption(make_noise_image(0)).caption != first_response.caption
    assert (
        "`captiond models add` (custom)"
        in service.run_cli("caption", __file__, "--model", "cusotm").stderr
    )


@pytest.mark.heavy
def test_queued_jobs_use_previous_default_model(create_service, tiny_model, tmp_path):
    service = create_service(model=tiny_model).start()
    expected_caption = service.run_job([make_noise_image(0)])[1][0].caption
    service.client.delete(next(iter(service.client.jobs())).id)
    service.stop()
    service.subcommand = "api"
    job = service.start(warm=False).client.submit([make_noise_image(0)])
    assert f"No worker is running the model {tiny_model}" in job.waiting_reason
    service.stop()

    service.subcommand = "serve"
    service.settings["model"] = write_tiny_model(tmp_path / "new", seed=1)
    service.start().client.wait(job.id, timeout_s=60)
    [item] = service.client.items(job.id)
    assert (item.model, item.caption, item.cached) == (str(tiny_model), expected_caption, False)
    assert service.run_job([make_noise_image(0)])[1][0].caption != expected_caption
    wait_until(lambda: len(service.client.models()) == 1)  # the previous model's worker stopped


@pytest.mark.heavy
def test_transformers_model_is_served_and_rejects_unsupported_options(create_service, small_model):
    service = create_service(model=small_model("blip")).start()
    assert service.client.caption(
        make_noise_image(0), options={"beams": 2, "max_tokens": 8}
    ).caption
    with pytest.raises(ApiError, match=r"options\.prompt: .* does not support a prompt"):
        service.client.submit([make_noise_image(0)], options={"prompt": "What is it?"})


@pytest.mark.heavy
def test_simulated_gpu_worker_finishes_job_in_order(create_service, tiny_model, tmp_path):
    service = create_service(model=tiny_model, faults="simulate_gpu").start()
    images = [*map(make_noise_image, range(300)), make_noise_image(0)[:40]]
    job, items = service.run_job(images)
    assert (job.counts.succeeded, items[-1].error.code) == (300, "undecodable_image")
    assert service.client.models()[0].devices == ["cuda:0"]
    for index in (0, 129, 299):
        assert (
            service.client.caption(images[index], options={"trace": True}).caption
            == items[index].caption
        )


@pytest.mark.parametrize("command", ["caption", "bulk", "serve", "worker"])
def test_unavailable_gpu_device_is_an_error(run_cli, tmp_path, command, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    arguments = {"serve": ["--port", 0], "worker": []}.get(command, [tmp_path])
    result = run_cli(command, *arguments, "--device", "cuda")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: The device cuda ")


def test_supervisor_creates_one_default_model_worker_per_gpu(monkeypatch):
    def get_last_arguments(device):
        backends = SimpleNamespace(settings=SimpleNamespace(device=device, model="m"))
        children = Supervisor(backends, name="n", roles=["model"], extra_models=None)._children
        assert len({child.name for child in children}) == len(children)
        return [child.arguments[-1] for child in children]

    monkeypatch.setattr(selection, "get_gpu_support", lambda: GpuSupport(["cuda:0", "cuda:1"]))
    monkeypatch.setattr(selection, "require_extra", str)
    assert (
        get_last_arguments("auto")
        == get_last_arguments("cuda")
        == ["--device=cuda:0", "--device=cuda:1"]
    )
    assert (get_last_arguments("cuda:1"), get_last_arguments("cpu")) == (
        ["--device=cuda:1"],
        ["model@n"],
    )
    with pytest.raises(CaptiondError, match="the usable devices are cuda:0, cuda:1"):
        get_last_arguments("cuda:2")
