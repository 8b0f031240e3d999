"""The flags shared by `bulk` and `schedule add`, and their conversion to a request."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from captiond.commands.flags import create_flag_decorator, define_flag, validate_flags
from captiond_core.errors import CaptiondError, ErrorCode

if TYPE_CHECKING:
    from captiond_core.schemas.bulk import BulkJobSpec
    from captiond_core.schemas.options import Options

SpecT = TypeVar("SpecT", bound="BulkJobSpec")

SourceArgument = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A directory, s3://BUCKET/PREFIX, or a URL list.")
]
BULK_FLAGS = {
    "include": define_flag(list[str], "Source", "Glob to include, such as '2026/**'. Repeatable."),
    "exclude": define_flag(list[str], "Source", "Glob to exclude. Repeatable."),
    "url_column": define_flag(list[str], "Source", "Name or number of a URL column. Repeatable."),
    "encoding": define_flag(
        str, "Source", "Text encoding of a URL list, such as cp1250.", show_default="detected"
    ),
    "prune": define_flag(bool, "Source", "Delete the stored data of missing files.", "--prune"),
    "delete_corrections": define_flag(
        bool, "Source", "With --prune, also delete their corrections.", "--delete-corrections"
    ),
    "output": define_flag(
        str, "Outputs", "A .jsonl or .csv file for the whole source.", "--output", "-o"
    ),
    "output_format": define_flag(
        Literal["jsonl", "csv", "imagefolder"],
        "Outputs",
        "imagefolder is Hugging Face's metadata.jsonl, in SOURCE by default.",
    ),
    "sidecars": define_flag(bool, "Outputs", "Write a.txt next to a.jpg.", "--sidecars"),
    "sidecars_format": define_flag(
        Literal["txt", "xmp"], "Outputs", "xmp writes or merges into a.jpg.xmp."
    ),
    "sidecars_prefix": define_flag(str, "Outputs", "Text prepended to each caption, verbatim."),
    "sidecars_suffix": define_flag(str, "Outputs", "Text appended to each caption, verbatim."),
    "sidecars_extension": define_flag(str, "Outputs", "File extension to use instead of .txt."),
    "overwrite": define_flag(
        bool, "Outputs", "Also replace text that captiond did not write.", "--overwrite"
    ),
    "webhook_url": define_flag(str, "Outputs", "URL to notify when the job finishes."),
    "window": define_flag(str, "Time", "Daily time window for captioning, such as 01:00-06:00."),
    "timezone": define_flag(str, "Time", "IANA name, such as Europe/Berlin.", show_default="local"),
}
add_bulk_flags = create_flag_decorator(BULK_FLAGS, parameter_name="bulk_flags")

_SIDECAR_PREFIX = "sidecars_"


def build_request(request_type: type[SpecT], flags: Mapping[str, Any], options: "Options") -> SpecT:
    """Validate `flags` as a `request_type`. Flags that were not passed stay unset."""
    values = {name: value for name, value in flags.items() if value not in (None, False, [], ())}
    fields = {name: value for name, value in values.items() if name in request_type.model_fields}
    for name in ("source", "output"):
        if name in fields:
            fields[name] = _resolve_path_argument(fields[name])
    fields["options"] = options.model_dump(exclude_unset=True) | {"model": values.get("model")}
    sidecar_options = {
        name.removeprefix(_SIDECAR_PREFIX): value
        for name, value in values.items()
        if name.startswith(_SIDECAR_PREFIX)
    }
    if sidecar_options:
        fields["sidecars"] = sidecar_options
    if "window" in fields or "cron" in fields:
        fields.setdefault("timezone", _get_local_timezone())
    return validate_flags(request_type, fields)


def _resolve_path_argument(argument: str) -> str:
    from captiond_core.filesystem.allowlist import resolve_location
    from captiond_core.paths import escape_path

    if not argument or argument.lower().startswith(("http://", "https://")):
        message = f"{argument!r} is not a path or an s3:// prefix."
        raise CaptiondError(ErrorCode.INVALID_REQUEST, message)
    return resolve_location(escape_path(os.path.expanduser(argument)))  # noqa: PTH111


def _get_local_timezone() -> str:
    import tzlocal

    try:
        return tzlocal.get_localzone_name() or "UTC"
    except LookupError:
        message = "The local time zone has no IANA name. Pass --timezone."
        raise CaptiondError(ErrorCode.INVALID_REQUEST, message) from None
