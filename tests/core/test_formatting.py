"""Human-readable formatting."""

import pytest

from captiond_core.formatting import format_duration


@pytest.mark.parametrize(
    ("seconds", "expected", "expected_compact"),
    [
        (0.24, "0.2 s", "240 ms"),
        (1.5, "1.5 s", "1.5 s"),
        (119, "119.0 s", "119 s"),
        (320, "5.3 minutes", "5 min"),
        (7200, "2.0 hours", "2 hours"),
        (3 * 86400, "3.0 days", "3 days"),
    ],
)
def test_format_duration_uses_largest_unit_with_value_of_at_least_two(
    seconds, expected, expected_compact
):
    assert format_duration(seconds) == expected
    assert format_duration(seconds, compact=True) == expected_compact
