"""Webhook signing secrets, registered endpoints and deliveries."""

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from captiond_api.dependencies import UseBackends, UseCaller
from captiond_api.errors import describe_errors
from captiond_api.long_polling import wait_until
from captiond_api.openapi import BODY_ERRORS
from captiond_api.pagination import PageQuery
from captiond_api.request_body import read_json_body
from captiond_core.accounts import webhook_secrets
from captiond_core.accounts.keys import Caller
from captiond_core.backends import Backends
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.schemas.webhooks import (
    DELIVERY_ID_PATTERN,
    DeliveryFilter,
    DeliveryPage,
    DeliveryStatus,
    DeliveryWithEvent,
    Endpoint,
    EndpointList,
    EndpointRequest,
    RedeliveryRequest,
    RedeliveryResponse,
    Secret,
    SecretRotationRequest,
    WebhookTestRequest,
)
from captiond_core.webhooks import attempts, deliveries, endpoints

router = APIRouter(prefix="/v1/webhooks", tags=["webhooks"])

_NOT_FOUND_ERROR = describe_errors(ErrorCode.NOT_FOUND)
_TEST_TIMEOUT_S = attempts.TIMEOUT_S + 5


class DeliveryListQuery(PageQuery, DeliveryFilter):
    cursor: str | None = Field(default=None, pattern=DELIVERY_ID_PATTERN)


@router.get("/secret")
def get_secret(backends: UseBackends, caller: UseCaller) -> Secret:
    """Return the secret that signs the webhooks of the caller's jobs."""
    with backends.begin_read() as tx:
        return webhook_secrets.describe_secret(tx, caller.owner_id)


@router.post("/secret/rotate", responses=BODY_ERRORS)
def rotate_secret(
    backends: UseBackends,
    caller: UseCaller,
    body: Annotated[SecretRotationRequest, read_json_body(SecretRotationRequest)],
) -> Secret:
    """Generate a new secret. For `overlap_seconds`, both secrets sign each webhook."""
    with backends.begin_write() as tx:
        webhook_secrets.rotate_secret(
            tx, caller.owner_id, overlap=timedelta(seconds=body.overlap_seconds)
        )
        return webhook_secrets.describe_secret(tx, caller.owner_id)


@router.post("/endpoints", status_code=201, responses=BODY_ERRORS)
def add_endpoint(
    backends: UseBackends,
    caller: UseCaller,
    body: Annotated[EndpointRequest, read_json_body(EndpointRequest)],
) -> Endpoint:
    """Register an endpoint for all of the caller's jobs, or update the endpoint with this `url`."""
    url = endpoints.validate_webhook_url(body.url, backends.settings, field="url")
    with backends.begin_write() as tx:
        return endpoints.add_endpoint(tx, caller, body.model_copy(update={"url": url}))


@router.get("/endpoints")
def list_endpoints(backends: UseBackends, caller: UseCaller) -> EndpointList:
    with backends.begin_read() as tx:
        return EndpointList(endpoints=endpoints.list_endpoints(tx, caller))


@router.delete("/endpoints/{endpoint_id}", status_code=204, responses=_NOT_FOUND_ERROR)
def delete_endpoint(backends: UseBackends, caller: UseCaller, endpoint_id: str) -> None:
    """Delete the endpoint and its deliveries, except those for a job's `webhook_url`."""
    with backends.begin_write() as tx:
        deliveries.delete_endpoint(tx, caller, endpoint_id)


@router.post("/test", responses=BODY_ERRORS | _NOT_FOUND_ERROR)
async def send_test_event(
    request: Request,
    backends: UseBackends,
    caller: UseCaller,
    body: Annotated[WebhookTestRequest, read_json_body(WebhookTestRequest)],
) -> DeliveryWithEvent:
    """Send one `webhook.test` event without retries, and return the delivery."""
    delivery_id = await run_in_threadpool(_record_test_event, backends, caller, body)

    def is_finished() -> bool:
        return get_delivery(backends, caller, delivery_id).status is not DeliveryStatus.PENDING

    await wait_until(request, is_finished, timeout_s=_TEST_TIMEOUT_S)
    return await run_in_threadpool(get_delivery, backends, caller, delivery_id)


@router.get("/deliveries")
def list_deliveries(
    backends: UseBackends, caller: UseCaller, query: Annotated[DeliveryListQuery, Query()]
) -> DeliveryPage:
    """List deliveries with their attempts, newest first."""
    with backends.begin_read() as tx:
        return deliveries.list_deliveries(
            tx, caller, query, limit=query.limit, before_id=query.cursor
        )


@router.get("/deliveries/{delivery_id}", responses=_NOT_FOUND_ERROR)
def get_delivery(backends: UseBackends, caller: UseCaller, delivery_id: str) -> DeliveryWithEvent:
    with backends.begin_read() as tx:
        return deliveries.get_delivery(tx, caller, delivery_id)


@router.post("/deliveries/{delivery_id}/redeliver", status_code=202, responses=_NOT_FOUND_ERROR)
def redeliver_event(
    backends: UseBackends, caller: UseCaller, delivery_id: str
) -> DeliveryWithEvent:
    """Resend the delivery now, with the same id and body, and restart its retry schedule."""
    with backends.begin_write() as tx:
        return deliveries.redeliver_event(tx, caller, delivery_id)


@router.post("/redeliver", status_code=202, responses=BODY_ERRORS)
def redeliver_events(
    backends: UseBackends,
    caller: UseCaller,
    body: Annotated[RedeliveryRequest, read_json_body(RedeliveryRequest)],
) -> RedeliveryResponse:
    """Resend the caller's deliveries that were created at or after `since`."""
    with backends.begin_write() as tx:
        return RedeliveryResponse(count=deliveries.redeliver_events(tx, caller, body))


def _record_test_event(backends: Backends, caller: Caller, test_request: WebhookTestRequest) -> str:
    if (test_request.url is None) == (test_request.endpoint_id is None):
        reason = "Specify exactly one of `url` and `endpoint_id`."
        raise CaptiondError(ErrorCode.INVALID_REQUEST, reason, field="body")
    url = test_request.url
    if url is not None:
        url = endpoints.validate_webhook_url(url, backends.settings, field="url")
    with backends.begin_write() as tx:
        if url is not None:
            receiver = endpoints.get_url_receiver(tx, caller, url)
        else:
            receiver = endpoints.get_endpoint_receiver(tx, caller, test_request.endpoint_id or "")
        return deliveries.record_test_event(tx, receiver)
