"""The graph cache builds a directory once, atomically, and again if a checksum fails."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from captiond_core.inference.onnx.graph_cache import CHECKSUMS_FILE, ensure_graphs_built


class FakeGraphWriter:
    call_count = 0

    def __call__(self, directory):
        self.call_count += 1
        time.sleep(0.05)
        (directory / "graph").write_bytes(b"valid")


def test_concurrent_callers_build_once(tmp_path):
    writer = FakeGraphWriter()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: ensure_graphs_built(tmp_path / "graphs", writer), range(6)))
    assert writer.call_count == 1


@pytest.mark.parametrize("file_name", ["graph", CHECKSUMS_FILE])
@pytest.mark.parametrize("content", [None, b"", b"va\xffid"])
def test_missing_or_corrupted_file_triggers_a_rebuild(tmp_path, file_name, content):
    directory = tmp_path / "graphs"
    writer = FakeGraphWriter()
    ensure_graphs_built(directory, writer)
    (directory / file_name).unlink()
    if content is not None:
        (directory / file_name).write_bytes(content)
    ensure_graphs_built(directory, writer)
    assert writer.call_count == 2
    assert (directory / "graph").read_bytes() == b"valid"


def test_interrupted_build_publishes_no_files(tmp_path):
    def write_file_then_interrupt(staging_directory):
        (staging_directory / "partial").touch()
        raise KeyboardInterrupt

    directory = tmp_path / "graphs"
    with pytest.raises(KeyboardInterrupt):
        ensure_graphs_built(directory, write_file_then_interrupt)
    assert not directory.exists()
    ensure_graphs_built(directory, FakeGraphWriter())
    assert {path.name for path in directory.iterdir()} == {"graph", CHECKSUMS_FILE}
