import pytest

from tests.support.output_harness import OutputHarness


@pytest.fixture
def output_harness(tmp_path):
    return OutputHarness(tmp_path.resolve())
