"""Formatting of Pydantic validation errors."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple


class FieldError(NamedTuple):
    field: str  # such as `items[0].url`; empty if the error concerns the whole input
    message: str

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message


def format_validation_error(
    details: Mapping[str, Any],
    *,
    exclude: Collection[str] = (),
    messages: Mapping[str, str] | None = None,
) -> FieldError:
    """Return the field path and the message of one entry of `ValidationError.errors()`.

    Path components in `exclude` are omitted. `messages` overrides Pydantic's text by error type.
    """
    field_path = "".join(
        f"[{component}]" if isinstance(component, int) else f".{component}"
        for component in details["loc"]
        if component not in exclude
    )
    message = (messages or {}).get(details["type"], details["msg"])
    return FieldError(field_path.removeprefix("."), f"{message.removeprefix('Value error, ')}.")
