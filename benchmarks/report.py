"""Timing and output helpers for every benchmark."""

import statistics
import time
from pathlib import Path

from captiond_core.inference.devices.cpu import count_usable_cores, detect_cpu_class


def print_hardware():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu_names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    cpu_name = next(cpu_names, "CPU")
    print(f"{cpu_name} ({detect_cpu_class()}), {count_usable_cores()} cores\n", flush=True)


def format_range(values, decimal_places=2):
    """Return the median, followed by the minimum and maximum if there are several values."""
    median = f"{statistics.median(values):.{decimal_places}f}"
    if len(values) == 1:
        return median
    return f"{median} ({min(values):.{decimal_places}f} to {max(values):.{decimal_places}f})"


def print_target(name, measured_value, target_value, *, is_met):
    print(
        f"{'met   ' if is_met else 'MISSED'} {name}: {measured_value}; the target is {target_value}"
    )


def print_ratio(name, numerators, denominators, *, minimum=0, maximum=None):
    """Compare two interleaved series, round by round, against a target for the median ratio."""
    ratios = [
        numerator / denominator
        for numerator, denominator in zip(numerators, denominators, strict=True)
    ]
    median = statistics.median(ratios)
    if maximum is None:
        target, is_met = f"at least {minimum:.3g}", median >= minimum
    else:
        target, is_met = f"at most {maximum:.3g}", median <= maximum
    print_target(name, format_range(ratios), target, is_met=is_met)


def time_call(function, *arguments):
    """Return the elapsed seconds and the function's result."""
    started_at = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started_at, result


def measure_ms(function, *arguments):
    return 1000 * time_call(function, *arguments)[0]


def compute_p95(values):
    return statistics.quantiles(values, n=20, method="inclusive")[-1]
