"""Flags shared by several commands, and the decorator that adds a group of them to a command."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.validation import format_validation_error

if TYPE_CHECKING:
    from pydantic import BaseModel

ModelT = TypeVar("ModelT", bound="BaseModel")
Command = Callable[..., None]

ModelOption = Annotated[
    str | None,
    typer.Option(help="A name from `captiond models`, a Hugging Face id or a directory."),
]
DeviceOption = Annotated[
    str | None, typer.Option(metavar="auto|cpu|cuda[:N]", help="auto uses a GPU if available.")
]
ThreadsOption = Annotated[
    int | None, typer.Option(min=1, help="Inference threads. Defaults to the available CPU cores.")
]
CaptionsOption = Annotated[
    Path,
    typer.Option(
        exists=True,
        dir_okay=False,
        help="COCO or Karpathy JSON, a Flickr token file, CSV or JSON Lines.",
    ),
]
ImagesOption = Annotated[Path, typer.Option(exists=True, file_okay=False, help="Image directory.")]
PathsArgument = Annotated[
    list[Path],
    typer.Argument(metavar="PATH...", readable=False, help="Images, or directories to search."),
]


def define_flag(
    value_type: Any, help_panel: str, help_text: str, *option_names: str, **option_kwargs: Any
) -> Any:
    option = typer.Option(
        *option_names, help=help_text, rich_help_panel=help_panel, **option_kwargs
    )
    return Annotated[value_type | None, option]


def create_flag_decorator(
    flags: Mapping[str, Any],
    *,
    parameter_name: str,
    convert: Callable[[dict[str, Any]], object] = dict,
) -> Callable[[Command], Command]:
    """Return a decorator that adds `flags` and passes `convert(values)` as `parameter_name`."""

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def invoke_command(**arguments: Any) -> None:
            arguments[parameter_name] = convert({name: arguments.pop(name) for name in flags})
            command(**arguments)

        signature = inspect.signature(command)
        parameters = dict(signature.parameters)
        del parameters[parameter_name]
        for name, annotation in flags.items():
            parameters[name] = inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
            )
        signature = signature.replace(parameters=list(parameters.values()))
        invoke_command.__signature__ = signature  # type: ignore[attr-defined]
        invoke_command.__annotations__ = {
            name: parameter.annotation for name, parameter in parameters.items()
        }
        return invoke_command

    return decorate_command


def validate_flags(model_class: type[ModelT], fields: Mapping[str, Any]) -> ModelT:
    """Validate `fields`. The error names the flag that corresponds to the first invalid field."""
    from pydantic import ValidationError

    try:
        return model_class.model_validate(fields)
    except ValidationError as error:
        field, message = format_validation_error(error.errors()[0], exclude={"options"})
        flag_name = re.sub(r"[._]", "-", re.sub(r"\[\d+]", "", field))
        flag = f"--{flag_name}" if flag_name else None
        raise CaptiondError(ErrorCode.INVALID_REQUEST, message, field=flag) from None
