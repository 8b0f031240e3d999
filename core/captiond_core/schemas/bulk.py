"""Request and response models for bulk jobs, sources and schedules."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import PydanticCustomError

from captiond_core import paths
from captiond_core.cron import TimeWindow, parse_timezone, validate_cron
from captiond_core.schemas.base import RequestModel
from captiond_core.schemas.items import EXPORT_SUFFIXES
from captiond_core.schemas.jobs import JobFields
from captiond_core.schemas.options import MAX_LABEL_CHARS

SourceType = Literal["folder", "list"]  # "folder" is a directory or an S3 prefix
OutputFormat = Literal["jsonl", "csv", "imagefolder"]
IMAGEFOLDER_FILE = "metadata.jsonl"
MAX_DIGEST_KEYS = 500
MAX_MISSING_SOURCES = 1000


def _build_validation_error(reason: str) -> PydanticCustomError:
    return PydanticCustomError("invalid", "{reason}", {"reason": reason})


def _validate_location(location: str) -> str:
    if not re.fullmatch(r"(/|s3://[\w.-]+(/|\Z))[^\0]*", location):
        raise _build_validation_error("The location must be an absolute path or s3://BUCKET/PREFIX")
    return location


def _validate_globs(patterns: list[str]) -> list[str]:
    try:
        paths.GlobFilter("", patterns)
    except Exception as error:  # wcmatch raises several types, e.g. at its brace expansion limit
        raise _build_validation_error(f"Invalid glob pattern: {error}") from None
    return patterns


def _build_validator(parser: Callable[[str], object]) -> AfterValidator:
    """Return a validator that keeps the text and reports any `ValueError` from `parser`."""

    def validate_text(text: str) -> str:
        try:
            parser(text)
        except ValueError as error:
            raise _build_validation_error(str(error)) from None
        return text

    return AfterValidator(validate_text)


def _validate_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding") from None


Label = Annotated[str, Field(max_length=MAX_LABEL_CHARS)]
Location = Annotated[str, Field(max_length=4096), AfterValidator(_validate_location)]
Globs = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_LABEL_CHARS)]],
    Field(max_length=100),
    AfterValidator(_validate_globs),
]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class Manifest(NamedTuple):
    location: str
    output_format: OutputFormat


class SidecarOptions(RequestModel):
    format: Literal["txt", "xmp"] = "txt"
    prefix: Label = ""
    suffix: Label = ""
    extension: str = Field(default=".txt", pattern=r"^\.?[A-Za-z0-9_-]{1,16}$")

    @field_validator("extension")
    @classmethod
    def _normalize_extension(cls, extension: str) -> str:
        extension = f".{extension.removeprefix('.')}"
        if extension.lower() in paths.IMAGE_SUFFIXES | paths.OTHER_MEDIA_SUFFIXES | {".xmp"}:
            raise _build_validation_error(f"{extension} is not a plain-text extension")
        return extension

    @field_validator("prefix", "suffix")
    @classmethod
    def _reject_control_characters(cls, text: str) -> str:
        if re.search(r"[\0-\x08\x0b-\x1f\ufffe\uffff]", text):
            raise _build_validation_error("The text must not contain control characters")
        return text

    @model_validator(mode="after")
    def _validate_extension_format(self) -> Self:
        if self.format == "xmp" and self.extension != ".txt":
            raise _build_validation_error("An extension applies only to the format txt")
        return self


class BulkJobSpec(JobFields):
    """The fields that a bulk job and a schedule share."""

    source: Location = Field(description="A directory, an `s3://` prefix, or a URL list.")
    include: Globs = Field(default_factory=list)
    exclude: Globs = Field(default_factory=list)
    url_column: Label | Annotated[list[Label], Field(min_length=1, max_length=100)] | None = Field(
        default=None, description="A column name or 1-based number, or a list of them."
    )
    encoding: Annotated[Label, _build_validator(_validate_encoding)] | None = Field(
        default=None, description="The list's encoding, such as `cp1250`. Detected by default."
    )
    sidecars: SidecarOptions | None = Field(
        default=None, description="`true` is equivalent to `{}`."
    )
    output: Location | None = None
    output_format: OutputFormat | None = Field(
        default=None, description="Inferred from the suffix of `output` by default."
    )
    overwrite: bool = Field(
        default=False, description="Also replace text that captiond did not write."
    )
    prune: bool = Field(default=False, description="Delete the stored results of missing files.")
    delete_corrections: bool = Field(
        default=False, description="With `prune`, also delete those files' corrections."
    )
    window: Annotated[Label, _build_validator(TimeWindow.parse)] | None = Field(
        default=None, description="The daily captioning window, such as `01:00-06:00`."
    )
    timezone: Annotated[Label, _build_validator(parse_timezone)] = "UTC"

    @field_validator("sidecars", mode="before")
    @classmethod
    def _expand_boolean_sidecars(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        return value

    @field_validator("url_column")
    @classmethod
    def _unwrap_single_column(cls, columns: str | list[str] | None) -> str | list[str] | None:
        return columns[0] if isinstance(columns, list) and len(columns) == 1 else columns

    @model_validator(mode="after")
    def _validate_delete_corrections(self) -> Self:
        if self.delete_corrections and not self.prune:
            raise _build_validation_error("Deleting corrections requires the prune option")
        return self

    @model_validator(mode="after")
    def _validate_output_format(self) -> Self:
        if self.output and self.output_format != "imagefolder":
            if self.output == self.source:
                raise _build_validation_error("The output would replace the source")
            if paths.get_suffix(self.output) not in EXPORT_SUFFIXES:
                raise _build_validation_error("The output file name must end in .jsonl or .csv")
        elif self.output_format in {"jsonl", "csv"}:
            raise _build_validation_error(
                f"The format {self.output_format} requires an output file"
            )
        return self

    @property
    def glob_filter(self) -> paths.GlobFilter:
        return paths.GlobFilter(self.source, self.include, self.exclude)

    @property
    def manifest(self) -> Manifest | None:
        """The output file that lists every image, if one is requested."""
        has_imagefolder_name = (self.output or "").endswith(f"/{IMAGEFOLDER_FILE}")
        if self.output_format == "imagefolder" or (has_imagefolder_name and not self.output_format):
            if self.output and paths.get_suffix(self.output) == ".jsonl":
                return Manifest(self.output, "imagefolder")
            directory = (self.output or self.source).rstrip("/")
            return Manifest(f"{directory}/{IMAGEFOLDER_FILE}", "imagefolder")
        if self.output is None:
            return None
        output_format = self.output_format or EXPORT_SUFFIXES[paths.get_suffix(self.output)]
        return Manifest(self.output, output_format)


class ClientUpload(RequestModel):
    """Declares that the client uploads the source's listing and any files."""

    machine: str = Field(pattern=r"^[ -~]{1,255}$")
    kind: SourceType
    missing_source_ids: list[Label] = Field(
        default_factory=list,
        max_length=MAX_MISSING_SOURCES,
        description="This host's missing sources, which are candidates for rename detection.",
    )


class SourceProbe(RequestModel):
    """A file in the client's source, to verify that the server's path is the same directory."""

    source: Location
    size: int


class SourceRequest(BulkJobSpec):
    dry_run: bool = False
    limit: int | None = Field(
        default=None, ge=1, lt=2**31, description="The maximum number of images to caption."
    )
    force: bool = Field(default=False, description="Caption unchanged files again.")
    restart: bool = Field(default=False, description="First cancel this source's unfinished job.")
    sender: ClientUpload | None = None
    witness: SourceProbe | None = None


class StoredBulkJobSpec(SourceRequest):
    """The request with the values that the service derived at submission."""

    # The aliases are the keys in `jobs.spec`.
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    source_type: Annotated[SourceType, Field(alias="kind")]
    roots: list[str]
    # False if the job uses captiond's built-in default model.
    is_model_explicit: Annotated[bool, Field(alias="model_chosen")]

    @property
    def is_uploaded(self) -> bool:
        return self.sender is not None and self.source_type == "folder"


class UnreadableFileReport(RequestModel):
    index: int = Field(ge=0, lt=2**31)
    code: Literal["unreadable_file", "file_too_large"]
    message: Label


class OutputDigests(RequestModel):
    """Maps each output file's key to the digests of the content that captiond wrote to it."""

    digests: dict[Digest, Annotated[list[Digest], Field(max_length=4)]] = Field(
        max_length=MAX_DIGEST_KEYS
    )


class OutputDigestQuery(RequestModel):
    keys: list[Digest] = Field(max_length=MAX_DIGEST_KEYS)


class Source(BaseModel):
    id: str
    source: str
    machine: str | None  # the uploading client's hostname
    files: int
    gone: int
    scanned_at: datetime | None


class SourceList(BaseModel):
    sources: list[Source]


class ScheduleRequest(BulkJobSpec):
    cron: Annotated[Label, _build_validator(validate_cron)] = Field(examples=["0 2 * * *"])


class Schedule(ScheduleRequest):
    id: str
    paused: bool
    next_run_at: datetime | None
    last_run_at: datetime | None
    last_job_id: str | None
    last_skipped_at: datetime | None  # skipped because the source had an unfinished job
    last_error: str | None  # why the last occurrence created no job
    created_at: datetime


class ScheduleList(BaseModel):
    schedules: list[Schedule]
