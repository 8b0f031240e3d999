"""The scheduling of attempts, with no worker or receiver: each test supplies the outcomes."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import sqlalchemy as sa
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from captiond_core.db.tables import webhook_deliveries
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.schemas.webhooks import DeliveryFilter, Event, EventData
from captiond_core.telemetry import metrics
from captiond_core.webhooks import attempts, deliveries
from captiond_core.webhooks.endpoints import Receiver


def add_deliveries(job_harness, *urls):
    with job_harness.backends.begin_write() as tx:
        event = Event(type="job.completed", timestamp=tx.now, data=EventData())
        return deliveries.record_event(
            tx, event, [Receiver(job_harness.caller.owner_id, url) for url in urls]
        )


def claim_requests(job_harness):
    with job_harness.backends.begin_write() as tx:
        return attempts.claim_deliveries(tx, attempts.select_due_delivery_ids(tx, limit=64))


def record_outcome(job_harness, request, status_code, retry_after_s=None):
    error = CaptiondError(ErrorCode.HOST_BUSY, "No.", retry_after_s=retry_after_s)
    with job_harness.backends.begin_write() as tx:
        attempts.record_outcomes(
            tx,
            [
                attempts.AttemptOutcome(
                    request, 1, status_code, None if status_code == 200 else error
                )
            ],
        )
        delivery = deliveries.get_delivery(tx, job_harness.caller, request.delivery_id)
        return delivery, delivery.next_attempt_at and delivery.next_attempt_at - tx.now


def make_deliveries_due(job_harness):
    with job_harness.backends.begin_write() as tx:
        statement = sa.update(webhook_deliveries).where(webhook_deliveries.c.status == "pending")
        tx.execute(statement.values(due_at=tx.now))


def test_failing_delivery_gets_eight_attempts_within_about_one_day(job_harness):
    add_deliveries(job_harness, "http://a.example/")
    delays = []
    while requests := claim_requests(job_harness):
        delivery, delay = record_outcome(job_harness, *requests, 500)
        assert not claim_requests(job_harness)
        delays.append(delay)
        make_deliveries_due(job_harness)

    assert (delivery.status, delays.pop()) == ("failed", None)
    assert [(attempt.status_code, attempt.error) for attempt in delivery.attempts] == [
        (500, "No.")
    ] * 8
    assert delays[0] < timedelta(seconds=10)
    assert timedelta(hours=19) < sum(delays, timedelta()) < timedelta(hours=30)


def test_retry_delays_have_jitter_and_respect_retry_after(job_harness):
    add_deliveries(job_harness, *["http://a.example/"] * 8)
    delays = {
        record_outcome(job_harness, request, 429, retry_after_s=300)[1]
        for request in claim_requests(job_harness)
    }
    assert len(delays) == 8
    assert timedelta(seconds=300) <= min(delays) <= max(delays) <= timedelta(seconds=450)


def test_attempt_with_expired_claim_is_recorded_and_retried(job_harness):
    add_deliveries(job_harness, "http://a.example/")
    [stale_request] = claim_requests(job_harness)
    make_deliveries_due(job_harness)
    [retry_request] = claim_requests(job_harness)
    delivery, _ = record_outcome(job_harness, retry_request, 200)
    assert [attempt.status_code for attempt in delivery.attempts] == [None, 200]
    assert (
        record_outcome(job_harness, stale_request, 500)[0].status == "delivered"
    )  # the outcome of `stale_request` does not change the status
    with job_harness.backends.begin_read() as tx:
        assert metrics.get_totals(tx)["webhook_attempts", "failed"] == 0


def test_bulk_redelivery_does_not_deadlock_with_recording_outcomes(job_harness):
    add_deliveries(job_harness, *(f"http://{index % 40}.example/{index}" for index in range(600)))
    empty_filter = DeliveryFilter()

    def deliver_batches():
        for _ in range(15):
            if requests := claim_requests(job_harness):
                with job_harness.backends.begin_write() as tx:
                    attempts.record_outcomes(
                        tx, [attempts.AttemptOutcome(request, 1, 200, None) for request in requests]
                    )

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(deliver_batches) for _ in range(2)]
        for _ in range(15):
            with job_harness.backends.begin_write() as tx:
                assert deliveries.redeliver_events(tx, job_harness.caller, empty_filter) == 600
    assert [future.exception() for future in futures] == [None, None]


def test_in_flight_attempt_does_not_overwrite_redelivery(job_harness):
    [delivery_id] = add_deliveries(job_harness, "http://a.example/")
    [request] = claim_requests(job_harness)
    with job_harness.backends.begin_write() as tx:
        deliveries.redeliver_event(tx, job_harness.caller, delivery_id)
    record_outcome(job_harness, request, 410)
    assert [request.delivery_id for request in claim_requests(job_harness)] == [delivery_id]


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(st.sampled_from("abcdefghij"), st.tuples(st.integers(1, 90), st.integers(1, 6)))
)
@example(dict.fromkeys("abcdefghij", (50, 50)))
def test_unresponsive_receivers_stay_within_concurrency_limits(job_harness, unresponsive_hosts):
    with job_harness.backends.begin_write() as tx:
        tx.execute(sa.delete(webhook_deliveries))
    for host, (event_count, path_count) in unresponsive_hosts.items():
        add_deliveries(
            job_harness,
            *(
                f"http://{host}.example/{index % path_count}?{index}"
                for index in range(event_count)
            ),
        )
    add_deliveries(job_harness, "http://healthy.example/")

    urls = [
        request.url
        for requests in iter(lambda: claim_requests(job_harness), [])
        for request in requests
    ]
    assert "http://healthy.example/" in urls
    counts_by_path = Counter(url.partition("?")[0] for url in urls)
    assert max(counts_by_path.values()) <= attempts.CONCURRENCY_LIMITS["path_key"]
    assert (
        max(Counter(url.split("/")[2] for url in urls).values())
        <= attempts.CONCURRENCY_LIMITS["host_key"]
    )
