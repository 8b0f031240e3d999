"""For any order of operations, a job's counters equal its rows and the job can finish."""

from collections import Counter
from contextlib import closing

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    invariant,
    multiple,
    rule,
    run_state_machine_as_test,
)

from captiond_core.db import tables
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.jobs import queries as job_queries
from tests.support.job_harness import JobHarness, compute_sha256

SOURCES = ["a", "b", "http://one.example/a", "http://one.example/b", "http://two.example/", "bad:"]
FETCH_ERRORS = [
    CaptiondError(code, "Failed.")
    for code in (ErrorCode.HTTP_ERROR, ErrorCode.HOST_BUSY, ErrorCode.TIMED_OUT)
]


class JobStateMachine(RuleBasedStateMachine):
    job_ids = Bundle("job_ids")
    fetch_leases = Bundle("fetch_leases")
    caption_leases = Bundle("caption_leases")

    def __init__(self, harness):
        super().__init__()
        harness.restore_snapshot()
        self.harness = harness
        self.succeeded_items = {}  # by job id, as of the last invariant check

    @rule(target=job_ids, sources=st.lists(st.sampled_from(SOURCES), min_size=1, max_size=6))
    def submit_job(self, sources):
        job_id = self.harness.submit_job(sources)
        self.succeeded_items[job_id] = []
        return job_id

    @rule(target=fetch_leases)
    def claim_fetch(self):
        return self.harness.claim_fetch() or multiple()

    @rule(target=caption_leases, seconds_per_image=st.sampled_from([1, 8]))
    def claim_caption(self, seconds_per_image):
        return self.harness.claim_caption(seconds_per_image) or multiple()

    @rule(lease=fetch_leases, error=st.none() | st.sampled_from(FETCH_ERRORS))
    def finish_fetch(self, lease, error):
        self.harness.finish_fetch(lease, error)

    @rule(lease=consumes(fetch_leases))
    def crash_after_staging(self, lease):
        if self.harness.has_lease(lease):
            self.harness.store_staged_object(lease, index=len(lease.items) - 1)

    @rule()
    def run_cleanup(self):
        self.harness.run_cleanup()
        assert set(self.harness.list_staged_keys()) <= set(self.harness.list_object_keys())

    @rule(lease=caption_leases, should_fail=st.booleans())
    def finish_caption(self, lease, should_fail):
        self.harness.finish_caption(lease, fail=should_fail)

    @rule()
    def advance_time(self):
        self.harness.advance_time()

    @rule(job_id=job_ids, action=st.sampled_from(["cancel", "retry"]))
    def apply_action(self, job_id, action):
        self.harness.apply_action(action, job_id)

    @rule(job_id=consumes(job_ids))
    def delete_job(self, job_id):
        self.harness.apply_action("delete", job_id)
        del self.succeeded_items[job_id]

    @invariant()
    def check_counters_and_results(self):
        captions = set()
        finalized_ids = set()
        requests = [(self.harness.caller, job_id) for job_id in self.succeeded_items]
        # Use one transaction for all jobs, because this invariant runs after every rule.
        with self.harness.backends.begin_read() as tx:
            jobs = job_queries.get_jobs(tx, requests)
            items_by_job = {
                job_id: job_queries.get_items_by_position(tx, job_id, None)
                for job_id in self.succeeded_items
            }
        for job_id, previous_items in self.succeeded_items.items():
            job = jobs[self.harness.caller, job_id]
            items = items_by_job[job_id]
            row_counts = Counter(item.status for item in items) + Counter(total=len(items))
            assert row_counts == Counter(vars(job.counts))
            assert job.is_finished == (job.counts.pending == 0)
            succeeded_items = [item for item in items if item.status == "succeeded"]
            assert all(item in succeeded_items for item in previous_items)
            assert all(item.caption == compute_sha256(item.source) for item in succeeded_items)
            self.succeeded_items[job_id] = succeeded_items
            captions |= {item.caption for item in succeeded_items}
            finalized_ids |= {item.id for item in items if item.status in {"succeeded", "failed"}}
        assert sorted(item.id for item in self.harness.search_items()) == sorted(finalized_ids)
        assert self.harness.count_rows(tables.captions) == len(captions)
        assert self.harness.count_rows(tables.images) == len(captions)

    def teardown(self):
        self.harness.advance_time()
        for lease in iter(self.harness.claim_fetch, None):
            self.harness.finish_fetch(lease)
        for lease in iter(self.harness.claim_caption, None):
            self.harness.finish_caption(lease)
        assert all(self.harness.get_job(job_id).is_finished for job_id in self.succeeded_items)
        self.harness.run_cleanup()
        assert self.harness.list_object_keys() == []


def test_counters_match_rows_and_jobs_finish_for_any_operation_order(tmp_path):
    with closing(JobHarness(tmp_path)) as harness:
        harness.save_snapshot()
        run_state_machine_as_test(
            lambda: JobStateMachine(harness),
            settings=settings(max_examples=40, stateful_step_count=40),
        )
