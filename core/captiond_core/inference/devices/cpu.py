"""Detection of the CPU's instruction set and of the cores available to this process."""

import math
import os
import platform
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path


class CpuClass(StrEnum):
    X86_BF16 = "x86-bf16"
    X86_VNNI = "x86-vnni"
    X86 = "x86"
    ARM = "arm"


def detect_cpu_class() -> CpuClass:
    if platform.machine().lower() in {"arm64", "aarch64"}:
        return CpuClass.ARM
    flags = set(_read_fields(Path("/proc/cpuinfo")))
    if {"avx512_bf16", "avx512_vnni"} <= flags:
        return CpuClass.X86_BF16
    if flags & {"avx512_vnni", "avx_vnni"}:
        return CpuClass.X86_VNNI
    return CpuClass.X86


def count_usable_cores(root_directory: Path = Path("/")) -> int:
    """Return the core count within the affinity mask and cgroup quota, which runtimes ignore."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # Round down: one throttled thread stalls all other threads at the next barrier.
    return max(1, min([core_count, *map(math.floor, _iter_cgroup_quotas(root_directory))]))


def _iter_cgroup_quotas(root_directory: Path) -> Iterator[float]:
    """Yield the CPU quota, in cores, of this process's cgroup and its ancestors (v1 and v2)."""
    for membership in _read_fields(root_directory / "proc/self/cgroup"):
        controllers, _, cgroup_name = membership.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        cgroup_path = Path(cgroup_name.lstrip("/"))
        for ancestor in (cgroup_path, *cgroup_path.parents):
            directory = root_directory / "sys/fs/cgroup" / controllers / ancestor
            quota_and_period = _read_fields(directory / "cpu.max") or (
                _read_fields(directory / "cpu.cfs_quota_us")
                + _read_fields(directory / "cpu.cfs_period_us")
            )
            if quota_and_period and quota_and_period[0] not in {"max", "-1"}:
                yield int(quota_and_period[0]) / int(quota_and_period[1])


def _read_fields(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
