"""`captiond bulk` with no server, on a small tmpfs in a private mount namespace."""

import shutil
import subprocess

import pytest

from tests.support.sample_images import make_noise_image
from tests.support.service import CAPTIOND_PATH, build_environment

pytestmark = pytest.mark.heavy


def run_command_on_tmpfs(directory, size_kib, *command, **settings):
    directory.mkdir(exist_ok=True)
    script = f'mount -t tmpfs -o size={size_kib}k tmpfs "$0" && exec "$@"'
    return subprocess.run(
        ["unshare", "--mount", "--map-root-user", "sh", "-c", script, directory, *command],
        env=build_environment(**settings),
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize(
    ("setting", "size_kib"),
    [
        pytest.param("home", 4, id="no-space-for-database"),
        pytest.param("home", 1000, id="no-space-for-workers"),
        pytest.param("home", 6000, id="no-space-for-image"),
        pytest.param("cache_dir", 100, id="no-space-for-graphs"),
    ],
)
def test_bulk_reports_which_disk_is_full(tmp_path, tiny_model, setting, size_kib):
    mount_point = tmp_path / "small"
    if not shutil.which("unshare") or run_command_on_tmpfs(mount_point, 4, "true").returncode:
        pytest.skip("needs Linux user and mount namespaces")
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.png").write_bytes(make_noise_image(0) + bytes(8 * 2**20))
    settings = {"home": tmp_path / "home", "cache_dir": tmp_path / "cache", setting: mount_point}

    command = [CAPTIOND_PATH, "bulk", tmp_path / "images"]
    result = run_command_on_tmpfs(mount_point, size_kib, *command, model=tiny_model, **settings)

    assert result.returncode == 1
    assert f"The disk that holds {mount_point} is full" in result.stderr
    assert f"CAPTIOND_{setting.upper()}" in result.stderr
    assert "Traceback" not in result.stderr
