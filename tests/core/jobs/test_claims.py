"""Claim order, prefetch limits, host backoff and crash recovery."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain, islice

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from captiond_core.db import tables
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.jobs import caption_stage, fetch_stage, host_backoff, recovery
from captiond_core.maintenance import sweep
from captiond_core.settings import Settings
from tests.support.job_harness import JobHarness


def make_uploads(item_count, prefix=""):
    return [f"{prefix}{index}" for index in range(item_count)]


def make_urls(item_count, host):
    return make_uploads(item_count, f"http://{host}.example/")


def test_caption_batch_is_shared_evenly_between_jobs(job_harness):
    first_job_id, second_job_id, small_job_id = (
        job_harness.submit_job(make_uploads(item_count)) for item_count in (100, 100, 1)
    )
    item_counts = Counter(item.job_id for item in job_harness.claim_caption().items)
    assert (item_counts[first_job_id], item_counts[second_job_id], item_counts[small_job_id]) in {
        (8, 7, 1),
        (7, 8, 1),
    }


def test_high_throughput_model_claims_one_job_per_batch(job_harness):
    first_job_id, second_job_id = (job_harness.submit_job(make_uploads(100)) for _ in range(2))
    leases = [job_harness.claim_caption(seconds_per_image=0.001) for _ in range(3)]
    assert [(lease.job_ids, len(lease.items)) for lease in leases] == [
        ([job_id], 16) for job_id in (first_job_id, second_job_id, first_job_id)
    ]


def test_jobs_are_served_round_robin_when_they_exceed_one_batch(job_harness):
    job_ids = [job_harness.submit_job(make_uploads(9)) for _ in range(5)]
    claimed_job_ids = [
        item.job_id
        for _ in range(3)
        for item in job_harness.claim_caption(seconds_per_image=4).items
    ]
    assert claimed_job_ids == [*job_ids, job_ids[0]]


def test_interactive_job_is_claimed_first_and_shrinks_later_batches(job_harness):
    job_harness.submit_job(make_uploads(100))
    assert len(job_harness.claim_caption().items) == 16
    interactive_job_id = job_harness.submit_job(["interactive"], interactive=True)
    assert job_harness.claim_caption().job_ids == [interactive_job_id]
    assert len(job_harness.claim_caption().items) == 2


def test_image_that_crashes_its_worker_fails_without_affecting_others(job_harness):
    job_id = job_harness.submit_job(["a", "poison", "b"])
    crash_count = 0
    while lease := job_harness.claim_caption():
        if any(item.source == "poison" for item in lease.items):
            crash_count += 1
            job_harness.advance_time()
        else:
            job_harness.finish_caption(lease)
    assert [item.error and item.error.code for item in job_harness.list_items(job_id)] == [
        None,
        "worker_crashed",
        None,
    ]
    assert job_harness.get_job(job_id).status == "completed"
    assert crash_count == 1 + recovery.MAX_CRASHES


@pytest.mark.parametrize("invalidation", ["expiry", "cancel"])
def test_commit_with_stale_lease_changes_nothing(job_harness, invalidation):
    job_id = job_harness.submit_job(["a"])
    stale_lease = job_harness.claim_caption()
    if invalidation == "cancel":
        job_harness.apply_action("cancel", job_id)
    else:
        job_harness.advance_time()
        assert job_harness.claim_caption()
    expected_state = job_harness.list_items(job_id), job_harness.get_job(job_id).counts
    job_harness.finish_caption(stale_lease)
    assert (job_harness.list_items(job_id), job_harness.get_job(job_id).counts) == expected_state
    assert job_harness.count_rows(tables.captions) == 0


def test_concurrent_claims_and_actions_keep_counters_consistent_without_deadlock(job_harness):
    def run_operations(seed):
        rng = random.Random(seed)
        remaining_job_ids = []
        for _ in range(25):
            job_id = job_harness.submit_job(
                rng.sample(make_uploads(8) + make_urls(4, "a") + make_urls(4, "b"), 8)
            )
            if lease := job_harness.claim_fetch():
                job_harness.finish_fetch(lease)
            if lease := job_harness.claim_caption():
                job_harness.finish_caption(lease, fail=rng.random() < 0.2)
            action = rng.choice(["cancel", "retry", "delete", "delete"])
            job_harness.apply_action(action, job_id)
            if action != "delete":
                remaining_job_ids.append(job_id)
        return remaining_job_ids

    with ThreadPoolExecutor(6) as executor:
        job_ids = list(chain.from_iterable(executor.map(run_operations, range(6))))
    for job_id in job_ids:
        row_counts = Counter((item.status for item in job_harness.list_items(job_id)), total=8)
        assert row_counts == Counter(vars(job_harness.get_job(job_id).counts))


def test_concurrent_fetch_claims_respect_per_host_lease_limit(job_harness):
    for _ in range(8):
        job_harness.submit_job(make_urls(2, "a"))
    with ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(job_harness.claim_fetch) for _ in range(8)]
    assert sum(future.result() is not None for future in futures) == 3


def test_prefetch_stops_at_fetch_ahead_items(job_harness):
    job_harness.submit_job(make_urls(500, "a"))
    fetched_count = 0
    while lease := job_harness.claim_fetch():
        fetched_count += len(lease.items)
        job_harness.finish_fetch(lease)
    assert fetched_count == job_harness.settings.fetch_ahead_items
    job_harness.finish_caption(job_harness.claim_caption())
    assert job_harness.claim_fetch()


@pytest.mark.parametrize(
    ("seconds_per_image", "lease_size", "prefetch_limit"),
    [(None, 16, 128), (0.25, 16, 128), (1e-4, 256, 2048)],
)
def test_prefetch_limit_grows_with_model_throughput(
    job_harness, seconds_per_image, lease_size, prefetch_limit
):
    job_harness.settings = job_harness.settings.model_copy(update={"fetch_ahead_items": None})
    job_harness.worker.seconds_per_image = seconds_per_image
    job_harness.advance_time()
    job_harness.submit_job(make_urls(3000, "a"))
    first_lease = job_harness.claim_fetch()
    job_harness.finish_fetch(first_lease)
    job_harness.finish_caption(job_harness.claim_caption())
    lease_sizes = []
    for lease in iter(job_harness.claim_fetch, None):
        lease_sizes.append(len(lease.items))
        job_harness.finish_fetch(lease)
    assert (len(first_lease.items), set(lease_sizes), sum(lease_sizes)) == (
        16,
        {lease_size},
        prefetch_limit,
    )


def test_single_url_job_supplies_full_batches_to_many_workers(job_harness):
    job_harness.submit_job(make_urls(1000, "a"))
    for _ in range(30):
        for lease in iter(job_harness.claim_fetch, None):
            job_harness.finish_fetch(lease)
        assert len(job_harness.claim_caption().items) == 16


@given(st.integers(1, 128))
def test_leases_use_over_half_of_connection_limit_without_exceeding_it(connection_limit):
    settings = Settings(fetch_connections_per_host=connection_limit)
    connections_per_lease = fetch_stage.get_connections_per_lease(settings)
    connection_count = fetch_stage.get_max_leases_per_host(settings) * connections_per_lease
    assert connection_limit / 2 < connection_count <= connection_limit
    assert connections_per_lease <= 16


def test_slow_start_applies_until_first_success_and_after_host_errors(job_harness):
    def fetch_and_count_connections(error=None):
        lease = job_harness.claim_fetch()
        job_harness.finish_fetch(lease, error)
        return 3 * lease.max_connections

    job_harness.submit_job(make_urls(500, "a"))
    assert fetch_and_count_connections() == 6
    job_harness.finish_caption(job_harness.claim_caption())
    assert fetch_and_count_connections(CaptiondError(ErrorCode.TIMED_OUT, "Too slow.")) == 24
    assert fetch_and_count_connections() == 6
    assert fetch_and_count_connections(CaptiondError(ErrorCode.HOST_BUSY, "Busy.")) == 24
    job_harness.advance_time()
    assert [fetch_and_count_connections(), fetch_and_count_connections()] == [6, 6]


def test_host_backoff_does_not_block_other_hosts_of_the_job(job_harness):
    job_harness.submit_job(make_urls(5000, "a") + make_urls(20, "b"))
    job_harness.finish_fetch(
        job_harness.claim_fetch(), CaptiondError(ErrorCode.HOST_BUSY, "Busy.", retry_after_s=600)
    )
    hosts = [item.host for lease in iter(job_harness.claim_fetch, None) for item in lease.items]
    assert hosts == ["b.example"] * 20


def test_host_backoff_is_per_owner_and_ends_with_its_job(job_harness):
    first_job_id = job_harness.submit_job(make_urls(1, "a"))
    job_harness.finish_fetch(
        job_harness.claim_fetch(), CaptiondError(ErrorCode.HOST_BUSY, "Busy.", retry_after_s=600)
    )
    second_job_id = job_harness.submit_job(make_urls(1, "a"))
    assert job_harness.get_job(second_job_id).waiting_reason.startswith("a.example is busy")

    job_harness.set_caller("other")
    other_owner_job_id = job_harness.submit_job(make_urls(1, "a"))
    assert [lease.job_ids for lease in iter(job_harness.claim_fetch, None)] == [
        [other_owner_job_id]
    ]
    job_harness.set_caller("owner")
    job_harness.apply_action("cancel", first_job_id)
    assert job_harness.claim_fetch().job_ids == [second_job_id]


@pytest.mark.parametrize("has_intervening_success", [False, True])
def test_host_items_fail_only_after_uninterrupted_failures(job_harness, has_intervening_success):
    job_id = job_harness.submit_job(make_urls(1000, "a"))
    timeout_error = CaptiondError(ErrorCode.TIMED_OUT, "Too slow.")
    for _ in range(2):
        job_harness.finish_fetch(job_harness.claim_fetch(), timeout_error)
    job_harness.backdate_host_failures(host_backoff.MAX_FAILURE_DURATION)
    if has_intervening_success:
        job_harness.finish_fetch(job_harness.claim_fetch())
    for _ in range(2 if has_intervening_success else 1):
        job_harness.finish_fetch(job_harness.claim_fetch(), timeout_error)

    assert job_harness.get_job(job_id).counts.failed == (0 if has_intervening_success else 1000)
    if not has_intervening_success:
        assert job_harness.get_job(job_id).status == "completed"
        assert "10 minutes. Too slow." in job_harness.list_items(job_id)[-1].error.message


def test_url_fails_after_staged_object_is_repeatedly_missing(job_harness):
    job_id = job_harness.submit_job(make_urls(1, "a"))
    for _ in range(1 + caption_stage.ReadFailure.MISSING.value):
        job_harness.advance_time()
        job_harness.finish_fetch(job_harness.claim_fetch())
        job_harness.record_read_failures(job_harness.claim_caption())
    assert "CAPTIOND_STORAGE_URL" in job_harness.list_items(job_id)[0].error.message


def test_unreadable_upload_is_retried_with_backoff(job_harness):
    job_id = job_harness.submit_job(["a"])
    for attempt_index in range(20):
        job_harness.record_read_failures(
            job_harness.claim_caption(), caption_stage.ReadFailure.UNREADABLE
        )
        if attempt_index > 5:  # the delay now exceeds the duration of the test
            assert "will be retried" in job_harness.get_job(job_id).waiting_reason
            assert job_harness.claim_caption() is None
        job_harness.advance_time()
    job_harness.finish_caption(job_harness.claim_caption())
    assert job_harness.get_job(job_id).counts.succeeded == 1


def test_late_commit_resets_crash_count(job_harness):
    job_id = job_harness.submit_job(["a"])
    for _ in range(2 * recovery.MAX_CRASHES):
        lease = job_harness.claim_caption()
        job_harness.advance_time()
        job_harness.finish_caption(lease)  # ignored, because the lease has expired
    job_harness.finish_caption(job_harness.claim_caption())
    assert job_harness.get_job(job_id).counts.succeeded == 1


def test_image_that_always_stalls_its_worker_fails_without_affecting_others(job_harness):
    job_id = job_harness.submit_job(["a", "slow", "b"])
    for lease in islice(iter(job_harness.claim_caption, None), 50):
        if any(item.source == "slow" for item in lease.items):
            job_harness.advance_time()
        job_harness.finish_caption(lease)
    assert [item.status for item in job_harness.list_items(job_id)] == [
        "succeeded",
        "failed",
        "succeeded",
    ]


def test_claim_and_poll_cost_is_independent_of_job_size(tmp_path):
    def count_vm_steps(item_count):
        progress_calls = []
        with closing(JobHarness(tmp_path / str(item_count))) as job_harness:
            job_id = job_harness.submit_job(make_urls(item_count, "a"))
            sa.event.listen(
                job_harness.backends.database.engine,
                "checkout",
                lambda connection, *_: connection.set_progress_handler(
                    lambda: progress_calls.append(1), 10
                ),
            )
            for lease in list(iter(job_harness.claim_fetch, None)):
                job_harness.finish_fetch(lease)
            job_harness.finish_caption(job_harness.claim_caption())
            sweep.run_sweep(job_harness.backends)
            assert job_harness.get_job(job_id).counts.succeeded == 16
        return len(progress_calls)

    assert count_vm_steps(20_000) == pytest.approx(count_vm_steps(200), rel=0.05)


@pytest.mark.heavy
def test_postgresql_claim_reads_few_rows_when_one_job_fills_the_table(tmp_path, servers):
    with closing(JobHarness(tmp_path, **servers.create_backend_settings())) as job_harness:
        job_harness.submit_job(make_urls(20_000, "a"))
        with job_harness.backends.begin_write() as tx:
            tx.execute(sa.text("ANALYZE items"))
        job_harness.close()  # reconnect: the statistics can include earlier transactions
        with job_harness.backends.begin_write() as tx:
            assert fetch_stage.claim_batch(tx, job_harness.settings)
            query = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables"
            assert tx.fetch_scalar(sa.text(f"{query} WHERE relname = 'items'")) < 500
