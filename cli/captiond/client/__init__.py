"""The Python client for the HTTP API."""

from captiond.client.client import Client
from captiond.client.connection import ApiError
from captiond.client.webhooks import verify_webhook

__all__ = ["ApiError", "Client", "verify_webhook"]
