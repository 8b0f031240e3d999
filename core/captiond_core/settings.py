"""Every setting, read from `CAPTIOND_*` environment variables."""

import difflib
import os
import re
from collections.abc import Collection
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urlsplit

import platformdirs
from pydantic import (
    AfterValidator,
    Field,
    HttpUrl,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.urls import mask_url_password
from captiond_core.validation import format_validation_error

ENV_PREFIX = "CAPTIOND_"
DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

# Files in the home directory, by which the command line and the client find a local server.
KEY_FILE = "admin-key"
URL_FILE = "server-url"

Network = IPv4Network | IPv6Network
DirectoryPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True)

    home: DirectoryPath = Field(default_factory=lambda: platformdirs.user_data_path("captiond"))
    cache_dir: DirectoryPath = Field(
        default_factory=lambda: platformdirs.user_cache_path("captiond")
    )
    database_url: str | None = Field(default=None, repr=False)
    broker_url: str | None = Field(default=None, repr=False)
    storage_url: str | None = None

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    url: str | None = None
    public_url: HttpUrl | None = None
    cors_origins: Annotated[tuple[str, ...], NoDecode] = ()
    api_key: SecretStr | None = None
    metrics_token: SecretStr | None = None

    model: str = DEFAULT_MODEL
    device: str = "auto"
    threads: PositiveInt | None = None

    folder_roots: Annotated[tuple[str, ...], NoDecode] = ()
    allow_networks: Annotated[tuple[Network, ...], NoDecode] = ()
    fetch_timeout_seconds: PositiveFloat = 60
    fetch_ahead_items: PositiveInt | None = None
    fetch_connections_per_host: int = Field(default=24, ge=1, le=128)
    caption_timeout_seconds: PositiveFloat = 60
    lease_seconds: float = Field(default=20, ge=2, le=3600)
    retention_days: float | None = Field(default=None, gt=0, le=36_500)

    max_requests_per_minute: PositiveInt = 30_000
    max_pending_items: PositiveInt = 1_000_000
    max_job_items: PositiveInt = 100_000
    max_image_bytes: PositiveInt = 50 * 2**20
    max_jpeg_megapixels: PositiveFloat = 250
    max_megapixels: PositiveFloat = 100
    max_json_bytes: PositiveInt = 128 * 2**20
    max_upload_bytes: PositiveInt = 8 * 2**30
    max_metadata_bytes: PositiveInt = 16 * 2**10

    log_level: Literal["debug", "info", "warning", "error", "critical"] = "info"
    log_format: Literal["auto", "json", "text"] = "auto"
    sentry_dsn: SecretStr | None = None

    @field_validator("allow_networks", mode="before")
    @classmethod
    def _split_networks(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return [ip_network(cidr, strict=False) for cidr in value.replace(",", " ").split()]

    @field_validator("folder_roots", mode="before")
    @classmethod
    def _split_roots(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # A path may contain "," or ":", so split only before "/", "~" or "s3://".
        parts = re.split(r"(?:,\s*|:(?!//))(?=[/~]|s3://)", value.strip(", "))
        roots = [os.path.expanduser(part.strip()) for part in parts]  # noqa: PTH111
        if not all(root.startswith(("/", "s3://")) for root in roots):
            raise ValueError("expected absolute paths and s3://BUCKET/PREFIX, separated by commas")
        return roots

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split_origins(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return [_normalize_origin(origin) for origin in value.replace(",", " ").split()]

    @field_validator("log_level", "log_format", mode="before")
    @classmethod
    def _normalize_case(cls, value: str) -> str:
        return value.lower()

    @field_validator("device")
    @classmethod
    def _validate_device(cls, device: str) -> str:
        device = device.lower()
        if not re.fullmatch("auto|cpu|cuda(:(0|[1-9][0-9]*))?", device):
            raise ValueError("expected auto, cpu, cuda, or cuda:N for one GPU")
        return device

    @field_validator("api_key", "metrics_token")
    @classmethod
    def _validate_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token is not None and not re.fullmatch("[!-~]*", token.get_secret_value()):
            raise ValueError("use printable ASCII characters and no spaces")
        return token

    @field_validator("storage_url", "folder_roots", "public_url")
    @classmethod
    def _reject_credentials(cls, value: Any) -> Any:
        """Reject a URL with credentials in `value`, because API responses expose these settings."""
        for url in map(str, value if isinstance(value, tuple) else [value]):
            if "://" in url and mask_url_password(url) != url:
                raise ValueError(
                    "remove the credentials from the URL; for S3, set AWS_ACCESS_KEY_ID "
                    "and AWS_SECRET_ACCESS_KEY"
                )
        return value

    @property
    def storage_location(self) -> str | None:
        """`storage_url` as a path or an `s3://` prefix. None if it is neither."""
        url = urlsplit(self.storage_url or "")
        if self.storage_url is None:
            return str(self.home / "objects")
        if url.scheme == "s3" and url.netloc:
            return f"s3://{url.netloc}{url.path.rstrip('/')}"
        if url.scheme == "file" and not url.netloc:
            return unquote(url.path)
        return None if url.scheme else str(Path(self.storage_url).expanduser().absolute())

    def get_home_path(self, name: str) -> Path:
        """Return the path of `name` in `home`. A missing `home` is created with mode 0700."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.home / name


def _normalize_origin(origin: str) -> str:
    """Return `origin` in the form of a browser's `Origin` header."""
    if origin == "*":
        return origin
    if "*" in origin or "://" not in origin:
        raise ValueError(
            f"{origin!r} should be * or a full origin, such as https://shop.example.com"
        )
    url = HttpUrl(origin)
    is_default_port = url.port == {"http": 80, "https": 443}[url.scheme]
    return f"{url.scheme}://{url.host}" + ("" if is_default_port else f":{url.port}")


def load_settings(flag_names: Collection[str] = ()) -> Settings:
    """Read the environment. Raise `CaptiondError` naming each unknown or invalid variable.

    The settings in `flag_names` came from the command line, so the error names their flags.
    """
    valid_names = [ENV_PREFIX + name.upper() for name in Settings.model_fields]
    error_messages = []
    for variable_name in sorted(os.environ):
        if (
            variable_name.upper().startswith(ENV_PREFIX)
            and variable_name.upper() not in valid_names
        ):
            close_matches = difflib.get_close_matches(
                variable_name.upper(), valid_names, n=1, cutoff=0.8
            )
            hint = f" Did you mean {close_matches[0]}?" if close_matches else ""
            error_messages.append(f"{variable_name} is not a setting.{hint}")
    try:
        settings = Settings()
    except ValidationError as error:
        for field, message in map(format_validation_error, error.errors()):
            label = f"--{field}" if field in flag_names else ENV_PREFIX + field.upper()
            error_messages.append(f"{label}: {message}")
    if error_messages:
        raise CaptiondError(ErrorCode.BAD_CONFIGURATION, " ".join(error_messages))
    return settings
