"""`client.webhooks`: the signing secret, endpoints and deliveries."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from standardwebhooks.exceptions import WebhookVerificationError
from standardwebhooks.webhooks import Webhook

from captiond.client.connection import Connection, build_path, drop_none_values
from captiond_core.schemas.webhooks import (
    DEFAULT_OVERLAP_S,
    Delivery,
    DeliveryPage,
    DeliveryWithEvent,
    Endpoint,
    EndpointList,
    Event,
    RedeliveryResponse,
    Secret,
)


def verify_webhook(body: bytes | str, headers: Mapping[str, str], secret: str) -> Event:
    """Return the event in `body`. Raise `ValueError` if its signature or timestamp is invalid."""
    try:
        Webhook(secret).verify(body, dict(headers), json_parse=False)
    except WebhookVerificationError as error:
        raise ValueError(f"Webhook verification failed: {error}.") from error
    return Event.model_validate_json(body)


class Webhooks:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def secret(self) -> Secret:
        return self._connection.request_model(Secret, "GET", _build_webhook_path("secret"))

    def rotate_secret(self, *, overlap_seconds: int = DEFAULT_OVERLAP_S) -> Secret:
        body = {"overlap_seconds": overlap_seconds}
        return self._connection.request_model(
            Secret, "POST", _build_webhook_path("secret", "rotate"), json=body
        )

    def add_endpoint(
        self,
        url: str,
        *,
        events: Sequence[str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Endpoint:
        body = drop_none_values(url=url, events=events, headers=headers)
        return self._connection.request_model(
            Endpoint, "POST", _build_webhook_path("endpoints"), json=body
        )

    def endpoints(self) -> list[Endpoint]:
        return self._connection.request_model(
            EndpointList, "GET", _build_webhook_path("endpoints")
        ).endpoints

    def remove_endpoint(self, endpoint_id: str) -> None:
        self._connection.delete_resource(_build_webhook_path("endpoints", endpoint_id))

    def test(self, *, url: str | None = None, endpoint_id: str | None = None) -> DeliveryWithEvent:
        """Send a `webhook.test` event to `url` or `endpoint_id`, and wait for the result."""
        body = drop_none_values(url=url, endpoint_id=endpoint_id)
        return self._connection.request_model(
            DeliveryWithEvent, "POST", _build_webhook_path("test"), json=body
        )

    def deliveries(
        self,
        *,
        since: datetime | None = None,
        status: str | None = None,
        job_id: str | None = None,
        endpoint_id: str | None = None,
    ) -> Iterator[Delivery]:
        """Yield deliveries, newest first."""
        filters = _build_filters(since, status, job_id, endpoint_id)
        for page in self._connection.iter_pages(
            DeliveryPage, _build_webhook_path("deliveries"), **filters
        ):
            yield from page.deliveries

    def delivery(self, delivery_id: str) -> DeliveryWithEvent:
        return self._connection.request_model(
            DeliveryWithEvent, "GET", _build_webhook_path("deliveries", delivery_id)
        )

    def redeliver(self, delivery_id: str) -> DeliveryWithEvent:
        path = _build_webhook_path("deliveries", delivery_id, "redeliver")
        return self._connection.request_model(DeliveryWithEvent, "POST", path)

    def redeliver_since(
        self,
        since: datetime,
        *,
        status: str | None = None,
        job_id: str | None = None,
        endpoint_id: str | None = None,
    ) -> int:
        """Return the number of deliveries that will be sent again."""
        filters = _build_filters(since, status, job_id, endpoint_id)
        return self._connection.request_model(
            RedeliveryResponse, "POST", _build_webhook_path("redeliver"), json=filters
        ).count


def _build_webhook_path(*segments: str) -> str:
    return build_path("webhooks", *segments)


def _build_filters(
    since: datetime | None, status: str | None, job_id: str | None, endpoint_id: str | None
) -> dict[str, Any]:
    timestamp = since and since.astimezone().isoformat()  # a naive datetime is local time
    return drop_none_values(since=timestamp, status=status, job_id=job_id, endpoint_id=endpoint_id)
