"""Validation of a bulk job's fields for its source type. It imports no output writer."""

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.paths import IMAGE_SUFFIXES, get_suffix
from captiond_core.schemas.bulk import BulkJobSpec, SourceType


def validate_source_fields(spec: BulkJobSpec, source_type: SourceType) -> None:
    """Raise `invalid_request` if `spec` sets a field that does not apply to `source_type`."""
    inapplicable_fields: dict[str, object]
    if source_type == "folder":
        source_label = "directory"
        inapplicable_fields = {"url_column": spec.url_column, "encoding": spec.encoding}
    elif get_suffix(spec.source) in IMAGE_SUFFIXES:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST,
            "The source must be a directory or a URL list. For one image, use `captiond caption`.",
        )
    else:
        source_label = "list"
        inapplicable_fields = {
            "sidecars": spec.sidecars,
            "output_format": spec.manifest and spec.manifest.output_format == "imagefolder",
            "include": spec.include,
            "exclude": spec.exclude,
        }
    for field, value in inapplicable_fields.items():
        if value:
            reason = f"This option does not apply to a {source_label} source."
            raise CaptiondError(ErrorCode.INVALID_REQUEST, reason, field=field)
