"""An installation outside the checkout, with only the default dependencies."""

import shutil
import subprocess
import sys

import pytest

from tests.support.service import ROOT, wait_until

pytestmark = pytest.mark.heavy

VERSION_FLAGS = {
    "newest": ["--upgrade", "--upgrade-strategy", "eager"],  # also upgrades the shared venv
    "pinned": ["--constraint", ROOT / "constraints.txt"],
}


def run_program(*command, cwd=None):
    return subprocess.check_output([str(argument) for argument in command], cwd=cwd, text=True)


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """Shared between tests, because installing the dependencies takes most of the time."""
    directory = tmp_path_factory.mktemp("venv")
    run_program(sys.executable, "-m", "venv", directory)
    yield directory
    shutil.rmtree(directory)


@pytest.mark.parametrize(
    ("source", "versions"), [("git", "newest"), ("wheel", "pinned"), ("git", "pinned")]
)
def test_installed_package_captions_image_and_serves_dashboard(
    source, versions, venv, tmp_path, create_service, origin, photos, monkeypatch
):
    if versions == "newest":  # use an empty cache to test the model download with these versions
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    checkout_directory = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout_directory, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    pip_path = venv / "bin/pip"
    run_program(pip_path, "uninstall", "--yes", "captiond")
    if source == "wheel":
        run_program(pip_path, "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout_directory)
        [requirement] = tmp_path.glob("*.whl")
    else:
        git_command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for git_arguments in (
            ["init", "--quiet"],
            ["add", "."],
            ["commit", "--no-gpg-sign", "--message=test"],
        ):
            run_program(*git_command, *git_arguments, cwd=checkout_directory)
        requirement = f"git+{checkout_directory.as_uri()}"
    run_program(pip_path, "install", "--no-compile", *VERSION_FLAGS[versions], requirement)
    shutil.rmtree(checkout_directory)

    assert not {"torch", "tensorflow"} & set(run_program(pip_path, "list").split())
    service = create_service(command=venv / "bin/captiond").start(warm=False)
    [model] = wait_until(
        lambda: [model for model in service.client.models() if model.status in {"ready", "failed"}],
        timeout_s=900,
    )
    assert model.error is None
    _, [item] = service.run_job([origin.add_route(photos["cat"])])
    assert "cat" in item.caption
    assert service.http.get("/docs").status_code == 200
    assert service.http.get("/results").text.count("/thumbnail") == 1
    assert service.http.get("/static/style.css").status_code == 200
    assert service.stop() == 0
