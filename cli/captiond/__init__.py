"""The command line, and `Client`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from captiond_core import __version__

if TYPE_CHECKING:
    from captiond.client import ApiError, Client, verify_webhook

__all__ = ["ApiError", "Client", "__version__", "verify_webhook"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # imported on first use, so that `captiond --help` stays fast
        return getattr(import_module("captiond.client"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
