"""Human-readable formatting shared by the dashboard and the command line."""

_DURATION_UNITS = (("days", "days", 86400), ("hours", "hours", 3600), ("minutes", "min", 60))


def format_duration(duration_s: float, *, compact: bool = False) -> str:
    """Format `duration_s` in the largest unit whose value is at least 2, such as "5.3 minutes".

    `compact` is for table cells: "5 min", "42 s", "1.5 s", "250 ms".
    """
    for unit, compact_unit, unit_s in _DURATION_UNITS:
        if duration_s >= 2 * unit_s:
            unit_count = duration_s / unit_s
            return f"{unit_count:.0f} {compact_unit}" if compact else f"{unit_count:.1f} {unit}"
    if compact and duration_s < 1:
        return f"{duration_s * 1000:.0f} ms"
    if compact and duration_s >= 10:
        return f"{duration_s:.0f} s"
    return f"{duration_s:.1f} s"
