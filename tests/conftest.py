import gc
import os
from contextlib import closing
from functools import cache

import hypothesis
import pytest

from tests.support.bulk_harness import BulkHarness
from tests.support.http_server import StubHttpServer
from tests.support.job_harness import JobHarness
from tests.support.sample_images import encode_image, load_photo
from tests.support.servers import run_servers
from tests.support.service import Service
from tests.support.shapes_dataset import write_shapes
from tests.support.tiny_model import write_tiny_model

gc.set_threshold(50_000)  # with the default threshold, GC repeatedly scans imported modules

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# Unset CAPTIOND_* so that tests never read or write a real installation.
for variable in [name for name in os.environ if name.upper().startswith("CAPTIOND_")]:
    del os.environ[variable]
if "PYTEST_XDIST_WORKER" in os.environ:  # busy-waiting threads would starve other workers
    os.environ |= {"CAPTIOND_THREADS": "1", "OMP_NUM_THREADS": "1"}


# These modules have expensive fixtures, so each runs on a single xdist worker.
SINGLE_WORKER_MODULES = {
    "dashboard",
    "engine",
    "export",
    "jobs",
    "options",
    "outages",
    "packaging",
    "openapi_contract",
}
# These run first, so that no long test delays the end of a parallel run.
SLOW_MODULES = ["training", "packaging", "export", "outages", "finetune", "engine", "parity"]
SLOW_MODULES += ["job_states", "recovery", "runbook", "models"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def get_module_name(item):
        return item.path.stem.removeprefix("test_")

    for item in items:
        if get_module_name(item) in SINGLE_WORKER_MODULES:
            item.add_marker(pytest.mark.xdist_group(get_module_name(item)))
    items.sort(
        key=lambda item: (
            SLOW_MODULES.index(get_module_name(item))
            if get_module_name(item) in SLOW_MODULES
            else len(SLOW_MODULES)
        )
    )


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """A directory shared by xdist workers, so the default model's graphs are built once."""
    base_directory = tmp_path_factory.getbasetemp()
    return (
        base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    ) / "cache"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def photos():
    """JPEG contents, keyed by a word that the caption must contain."""
    photo_names = {"cat": "chelsea", "coffee": "coffee", "woman": "astronaut", "camera": "camera"}
    return {
        word: encode_image(load_photo(name), "JPEG", quality=95)
        for word, name in photo_names.items()
    }


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def servers():
    with run_servers() as running_servers:
        yield running_servers


@pytest.fixture(
    scope="session", params=["embedded", pytest.param("production", marks=pytest.mark.heavy)]
)
def create_backends(request):
    """Return a factory of settings for an empty database, broker and storage."""
    return (
        dict
        if request.param == "embedded"
        else request.getfixturevalue("servers").create_backend_settings
    )


def run_service(tmp_path_factory, **settings):
    with Service(
        tmp_path_factory.mktemp("service"),
        folder_roots=tmp_path_factory.mktemp("roots"),
        **settings,
    ) as service:
        yield service
        assert "Traceback" not in service.read_log()


@pytest.fixture(scope="session")
def service(tmp_path_factory, cache_dir, tiny_model, create_backends):
    """A service with the tiny model, and low limits that tests can reach quickly."""
    limits = {"fetch_timeout_seconds": 2, "max_image_bytes": 2**21, "max_json_bytes": 2**24}
    yield from run_service(
        tmp_path_factory, model=tiny_model, cache_dir=cache_dir, **limits, **create_backends()
    )


@pytest.fixture(scope="module")
def real_service(tmp_path_factory, cache_dir, create_backends):
    """A service with the default model."""
    yield from run_service(tmp_path_factory, cache_dir=cache_dir, **create_backends())


@pytest.fixture
def create_service(tmp_path, cache_dir):
    """Return a factory of unstarted services, which are closed after the test."""
    services = []

    def create_unstarted_service(**settings):
        services.append(
            Service(tmp_path / f"service {len(services)}", cache_dir=cache_dir, **settings)
        )
        return services[-1]

    yield create_unstarted_service
    for service in services:
        service.close()
        if service.process is not None:  # pytest shows this output if the test failed
            print(f"Exit code {service.process.returncode}:", service.read_log()[-4000:], sep="\n")


@pytest.fixture
def job_harness(tmp_path, create_backends):
    with closing(JobHarness(tmp_path, **create_backends())) as harness:
        yield harness


@pytest.fixture
def bulk_harness(tmp_path, create_backends):
    with closing(BulkHarness(tmp_path.resolve(), **create_backends())) as harness:
        yield harness


@pytest.fixture
def origin():
    with StubHttpServer() as server:
        yield server


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Return a function from an architecture name to a model directory. Requires torch."""
    from tests.support import small_models

    @cache
    def build_small_model(architecture):
        model_directory = tmp_path_factory.mktemp("model") / architecture
        return small_models.write_small_model(
            model_directory, getattr(small_models, f"build_{architecture}")
        )

    return build_small_model
