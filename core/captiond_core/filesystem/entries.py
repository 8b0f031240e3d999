"""The entries that a scan of a directory, bucket or URL list yields."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, PlainSerializer

from captiond_core.schemas.options import MAX_CONTEXT_CHARS, MAX_LABEL_CHARS, Options

MAX_SOURCE_CHARS = 8192

# "unlisted" is a directory that could not be read, and "mount" is the root of another volume.
# A "note" is only reported, and is not counted as a file or row.
_EntryType = Literal["image", "skipped", "unlisted", "mount", "note"]
# An option that equals its default still overrides the job's, even under `exclude_defaults`.
_RowOptions = Annotated[
    Options, PlainSerializer(lambda options: options.model_dump(exclude_unset=True))
]


@dataclass(slots=True)
class Entry:
    """The constraints and aliases apply to the JSON listings that clients upload."""

    __pydantic_config__ = ConfigDict(serialize_by_alias=True)

    source: Annotated[str, Field(max_length=MAX_SOURCE_CHARS + 1)]  # an absolute path or a URL
    entry_type: Annotated[_EntryType, Field(alias="kind")] = "image"
    # Changes when the file's content changes.
    fingerprint: Annotated[str, Field(alias="stamp", pattern=r"^[ -~]{0,200}$")] = ""
    rank: Annotated[int, Field(gt=-(2**63), lt=2**63)] = 0  # the lowest is captioned first
    custom_id: Annotated[str | None, Field(max_length=MAX_LABEL_CHARS)] = None
    context: Annotated[str | None, Field(max_length=MAX_CONTEXT_CHARS)] = None
    note: Annotated[str | None, Field(max_length=MAX_LABEL_CHARS)] = None
    options: _RowOptions | None = None  # a list row's overrides of the job's options
    skip_reason: Annotated[str | None, Field(max_length=100)] = None  # a label for the skip counts
