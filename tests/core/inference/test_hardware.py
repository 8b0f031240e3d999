"""The cores and GPUs that the process may use, which can be fewer than the host has."""

import os
from types import SimpleNamespace

import pytest

from captiond.diagnostics import Diagnostics
from captiond_core.errors import CaptiondError
from captiond_core.inference.devices import selection
from captiond_core.inference.devices.cpu import count_usable_cores
from captiond_core.inference.devices.gpu_support import CudaReport, Gpu, evaluate_gpu_support

CGROUP_V1_MEMBERSHIP = "5:memory:/other\n4:cpu,cpuacct:/docker/a\n"


@pytest.mark.parametrize(
    ("membership", "files", "expected_count"),
    [
        ("", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        (
            CGROUP_V1_MEMBERSHIP,
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        (
            CGROUP_V1_MEMBERSHIP,
            {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            8,
        ),
    ],
)
def test_usable_core_count_is_minimum_of_affinity_and_cgroup_quota(
    tmp_path, monkeypatch, membership, files, expected_count
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert count_usable_cores(tmp_path) == expected_count


CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_ARCHITECTURES = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]
V100 = Gpu("Tesla V100", (7, 0))
T4 = Gpu("Tesla T4", (7, 5))
OLD_DRIVER = CudaReport((12, 8), "13.0", CUDA_13_ARCHITECTURES, [])
OLD_GPU = CudaReport((13, 0), "13.0", CUDA_13_ARCHITECTURES, [V100])


@pytest.mark.parametrize(
    ("report", "usable_devices", "expected_error"),
    [
        (OLD_DRIVER, [], "580 or newer"),
        (OLD_GPU, [], "compute capability 7.0, and torch has kernels only for 7.5"),
        (CudaReport((13, 0), "13.0", CUDA_13_ARCHITECTURES, [V100, T4]), ["cuda:1"], "cuda:0"),
        (CudaReport((13, 0), None, [], []), [], "has no CUDA"),
        (CudaReport((13, 0), "13.0", CUDA_13_ARCHITECTURES, []), [], None),  # no visible GPUs
        (CudaReport((13, 0), "13.2", CUDA_13_ARCHITECTURES, [Gpu("L4", (8, 9))]), ["cuda:0"], None),
        (CudaReport((14, 0), "13.0", CUDA_13_ARCHITECTURES, [Gpu("", (13, 0))]), ["cuda:0"], None),
        (CudaReport((12, 2), "12.6", CUDA_12_ARCHITECTURES, [V100]), ["cuda:0"], None),
        (CudaReport((13, 0), "12.6", CUDA_12_ARCHITECTURES, [Gpu("", (12, 0))]), [], "12.0"),
    ],
)
def test_gpu_support_is_derived_from_the_cuda_report(report, usable_devices, expected_error):
    support = evaluate_gpu_support(report)
    assert list(support.usable_devices) == usable_devices
    assert [expected_error in message for message in support.errors] == (
        [True] if expected_error else []
    )


@pytest.mark.parametrize(("report", "expected"), [(OLD_DRIVER, "580"), (OLD_GPU, "7.5")])
def test_unusable_gpu_is_reported_at_startup_and_by_doctor(
    job_harness, monkeypatch, report, expected
):
    monkeypatch.setattr(selection, "_read_cuda_report", lambda: report)
    monkeypatch.setattr(selection, "has_driver", lambda: True)
    monkeypatch.setattr(selection, "find_spec", lambda _: True)
    warnings = []
    monkeypatch.setattr(selection, "log", SimpleNamespace(warning=warnings.append))
    selection._log_warning_once.cache_clear()

    assert selection.resolve_device("cpu") == "cpu"
    assert not warnings
    assert selection.resolve_device("auto") == selection.resolve_device("auto") == "cpu"
    assert [expected in warning for warning in warnings] == [True]
    with pytest.raises(CaptiondError, match=expected):
        selection.resolve_device("cuda")
    results = Diagnostics(job_harness.backends).run_all_checks()
    gpu_result = next(result for result in results if result.subject == "gpu")
    assert not gpu_result.passed
    assert expected in gpu_result.message
