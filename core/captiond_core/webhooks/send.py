"""Sending one delivery attempt, signed according to the Standard Webhooks specification."""

import asyncio
import time
from datetime import UTC, datetime

from standardwebhooks.webhooks import Webhook

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.http.client import OutboundClient, build_status_error
from captiond_core.webhooks.attempts import TIMEOUT_S, AttemptOutcome, WebhookRequest


async def send_webhook(client: OutboundClient, request: WebhookRequest) -> AttemptOutcome:
    start_time = time.perf_counter()
    status_code = error = None
    try:
        async with (
            asyncio.timeout(TIMEOUT_S),
            client.send_request(
                "POST", request.url, data=request.body.encode(), headers=_build_headers(request)
            ) as response,
        ):
            status_code = response.status
            if not 200 <= status_code < 300:
                error = build_status_error(response)
    except TimeoutError:
        error = CaptiondError(ErrorCode.TIMED_OUT, f"No response within {TIMEOUT_S} seconds.")
    except CaptiondError as request_error:
        error = request_error
    except Exception as unexpected_error:  # an unrecorded attempt would be retried indefinitely
        error_type = type(unexpected_error).__name__  # its message may contain secrets
        error = CaptiondError(ErrorCode.CONNECTION_FAILED, f"Sending failed ({error_type}).")
    return AttemptOutcome(request, (time.perf_counter() - start_time) * 1000, status_code, error)


def _build_headers(request: WebhookRequest) -> dict[str, str]:
    now = datetime.now(UTC)  # receivers reject an old timestamp, so each attempt is signed again
    signatures = (
        Webhook(secret).sign(request.delivery_id, now, request.body) for secret in request.secrets
    )
    return request.headers | {
        "content-type": "application/json",
        "webhook-id": request.delivery_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(signatures),
    }
