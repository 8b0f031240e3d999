"""Whether the installed torch can run on this machine's NVIDIA driver and GPUs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

Version = tuple[int, int]

# By CUDA's major version. A driver runs every minor version of the major version that it supports.
_MIN_DRIVER_VERSIONS = {12: 525, 13: 580}


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: Version


@dataclass(frozen=True)
class CudaReport:
    """The versions and GPUs that the driver and torch report."""

    driver_cuda_version: Version  # the newest that the driver supports
    torch_cuda_version: str | None  # None for a CPU build
    architectures: Sequence[str]  # of torch's kernels, such as sm_75 and compute_120
    gpus: Sequence[Gpu]


@dataclass(frozen=True)
class GpuSupport:
    usable_devices: Sequence[str] = ()
    errors: Sequence[str] = ()


def evaluate_gpu_support(report: CudaReport) -> GpuSupport:
    if report.torch_cuda_version is None:
        return GpuSupport(
            errors=["This build of torch has no CUDA. Install a CUDA build of torch."]
        )
    required_major_version = int(report.torch_cuda_version.partition(".")[0])
    # With NVIDIA's forward-compatibility package, torch finds GPUs on an older driver.
    if not report.gpus and report.driver_cuda_version[0] < required_major_version:
        return GpuSupport(errors=[_describe_outdated_driver(report, required_major_version)])
    usable_devices = []
    errors = []
    for index, gpu in enumerate(report.gpus):
        if _has_kernels(gpu.compute_capability, report.architectures):
            usable_devices.append(f"cuda:{index}")
        else:
            errors.append(_describe_missing_kernels(index, gpu, report.architectures))
    return GpuSupport(usable_devices, errors)


def _has_kernels(capability: Version, architectures: Sequence[str]) -> bool:
    """A binary (sm) runs within its major version, and PTX (compute) on every later GPU."""
    for architecture in architectures:
        target_capability = _parse_architecture(architecture)
        is_compatible = architecture.startswith("compute_") or target_capability[0] == capability[0]
        if target_capability <= capability and is_compatible:
            return True
    return False


def _parse_architecture(architecture: str) -> Version:
    return divmod(int(re.sub(r"\D", "", architecture)), 10)


def _format_version(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def _describe_outdated_driver(report: CudaReport, required_major_version: int) -> str:
    min_driver_version = _MIN_DRIVER_VERSIONS.get(required_major_version)
    upgrade_advice = (
        f"Upgrade the driver to {min_driver_version} or newer"
        if min_driver_version
        else "Upgrade the driver"
    )
    return (
        f"The NVIDIA driver supports CUDA {_format_version(report.driver_cuda_version)}, and torch "
        f"is built for CUDA {report.torch_cuda_version}. {upgrade_advice}, or install torch "
        f"built for CUDA {report.driver_cuda_version[0]}."
    )


def _describe_missing_kernels(index: int, gpu: Gpu, architectures: Sequence[str]) -> str:
    target_capabilities = sorted(set(map(_parse_architecture, architectures)))
    return (
        f"cuda:{index} ({gpu.name}) has compute capability "
        f"{_format_version(gpu.compute_capability)}, and torch has kernels only for "
        f"{', '.join(map(_format_version, target_capabilities))}. Install torch built for this GPU."
    )
