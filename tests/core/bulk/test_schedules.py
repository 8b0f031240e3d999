"""Cron schedules, time windows, pausing and recovery from clock changes."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from captiond_core import cron
from captiond_core.bulk import schedules
from captiond_core.db import event_times, tables
from captiond_core.db.connection import Transaction
from captiond_core.errors import CaptiondError
from captiond_core.jobs import lifecycle
from captiond_core.maintenance import cleanup, clock_recovery, sweep
from captiond_core.schemas.bulk import ScheduleRequest
from captiond_core.workers import registry

DST_TRANSITIONS = st.sampled_from(
    [
        ("Europe/Berlin", datetime(2027, 3, 26, tzinfo=UTC)),
        ("Europe/Berlin", datetime(2027, 10, 29, tzinfo=UTC)),
        ("America/New_York", datetime(2027, 3, 12, tzinfo=UTC)),
        ("America/New_York", datetime(2027, 11, 5, tzinfo=UTC)),
        ("Australia/Lord_Howe", datetime(2027, 4, 1, tzinfo=UTC)),
    ]
)


@given(DST_TRANSITIONS, st.integers(1, 3), st.sampled_from([0, 30, 45]), st.integers(0, 7200))
def test_daily_cron_occurs_once_per_day_across_dst_transitions(
    dst_transition, hour, minute, delay_s
):
    timezone, timestamp = dst_transition
    day_ordinals = []
    for _ in range(5):
        start_time = timestamp + timedelta(seconds=delay_s)
        timestamp = cron.get_next_occurrence(f"{minute} {hour} * * *", timezone, after=start_time)
        day_ordinals.append(timestamp.astimezone(ZoneInfo(timezone)).toordinal())
    assert day_ordinals == list(range(day_ordinals[0], day_ordinals[0] + 5))


@given(
    DST_TRANSITIONS, st.sampled_from(["01:00-06:00", "22-2:30", "2:15-2:45"]), st.integers(0, 96)
)
def test_window_state_changes_exactly_at_the_next_transition(
    dst_transition, window_text, offset_hours
):
    timezone, start_time = dst_transition
    window = cron.TimeWindow.parse(window_text, timezone)
    timestamp = start_time + timedelta(hours=offset_hours, seconds=7)
    transition_time = window.get_next_transition(timestamp)
    assert window.is_open(transition_time - timedelta(seconds=1)) == window.is_open(timestamp)
    assert window.is_open(transition_time) != window.is_open(timestamp)


def test_window_uses_local_time_and_can_cross_midnight():
    window = cron.TimeWindow.parse("22:00-06:00", "Asia/Tokyo")
    open_hours = [
        hour for hour in range(24) if window.is_open(datetime(2027, 1, 1, hour, tzinfo=UTC))
    ]
    assert open_hours == list(range(13, 21))


@pytest.mark.parametrize(
    "fields",
    [
        {"cron": "0 2 * *"},
        {"cron": "0 25 * * *"},
        {"cron": "0 0 31 2 *"},
        {"timezone": "Mars/Olympus"},
        {"timezone": "../etc"},
        {"window": "1-1"},
        {"window": "25:00-03:00"},
        {"output": "/a.jpg"},
        {"source": "relative"},
    ],
    ids=str,
)
def test_invalid_schedule_is_rejected(fields):
    with pytest.raises(ValidationError):
        ScheduleRequest(**{"source": "/a", "cron": "@daily"} | fields)


def create_schedule(bulk_harness, **fields):
    bulk_harness.write_file("a.jpg")
    request = ScheduleRequest(source=str(bulk_harness.directory), cron="0 2 * * *", **fields)
    return schedules.create_schedule(
        bulk_harness.backends, bulk_harness.caller, request, base_url="http://x"
    ).id


def call_in_transaction(bulk_harness, function, *args, **kwargs):
    with bulk_harness.backends.begin_write() as tx:
        return function(tx, bulk_harness.caller, *args, **kwargs)


def get_schedule(bulk_harness, schedule_id):
    return call_in_transaction(bulk_harness, schedules.get_schedule, schedule_id)


def run_schedule_now(bulk_harness, schedule_id):
    return schedules.run_schedule_now(bulk_harness.backends, bulk_harness.caller, schedule_id)


def make_schedules_overdue(bulk_harness):
    with bulk_harness.backends.begin_write() as tx:
        update = sa.update(tables.schedules).where(tables.schedules.c.next_run_at.is_not(None))
        tx.execute(update.values(next_run_at=tx.now - timedelta(days=3)))


def test_missed_occurrences_create_one_job_with_concurrent_beats(bulk_harness):
    schedule_id = create_schedule(
        bulk_harness, sidecars={"prefix": "sks "}, webhook_url="https://h.example/hook"
    )
    schedules.run_due_schedules(bulk_harness.backends)
    assert bulk_harness.count_rows(tables.jobs) == 0
    make_schedules_overdue(bulk_harness)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(schedules.run_due_schedules, [bulk_harness.backends] * 4))
    schedule = get_schedule(bulk_harness, schedule_id)
    job = bulk_harness.run_until_idle(schedule.last_job_id)
    schedules.run_due_schedules(bulk_harness.backends)

    assert bulk_harness.count_rows(tables.jobs) == 1
    assert bulk_harness.count_rows(tables.webhook_deliveries) == 1
    assert (job.bulk.schedule_id, schedule.last_skipped_at) == (schedule_id, None)
    assert schedule.next_run_at > datetime.now(UTC)
    assert (bulk_harness.directory / "a.txt").read_text().startswith("sks ")


def test_occurrence_is_skipped_while_a_job_runs_or_the_schedule_is_paused(bulk_harness):
    schedule_id = create_schedule(bulk_harness)
    manual_job_id = bulk_harness.start_job()
    make_schedules_overdue(bulk_harness)
    schedules.run_due_schedules(bulk_harness.backends)
    assert get_schedule(bulk_harness, schedule_id).last_skipped_at is not None
    assert run_schedule_now(bulk_harness, schedule_id) == manual_job_id
    bulk_harness.run_until_idle(manual_job_id)

    make_schedules_overdue(bulk_harness)
    call_in_transaction(bulk_harness, schedules.set_schedule_paused, schedule_id, paused=True)
    schedules.run_due_schedules(bulk_harness.backends)
    call_in_transaction(bulk_harness, schedules.set_schedule_paused, schedule_id, paused=False)
    schedules.run_due_schedules(bulk_harness.backends)
    assert bulk_harness.count_rows(tables.jobs) == 1


def test_joining_a_scheduled_job_preserves_its_outputs(bulk_harness):
    output_path = bulk_harness.directory / "scheduled.csv"
    schedule_id = create_schedule(bulk_harness, output=str(output_path))
    job_id = run_schedule_now(bulk_harness, schedule_id)
    with pytest.raises(CaptiondError, match="other output"):
        bulk_harness.start_job(output=str(bulk_harness.directory / "manual.csv"))
    assert (bulk_harness.run_job().id, output_path.exists()) == (job_id, True)


def test_schedule_fails_with_forbidden_when_its_directory_is_no_longer_allowed(bulk_harness):
    schedule_id = create_schedule(bulk_harness, webhook_url="https://h.example/hook")
    bulk_harness.update_settings(folder_roots=[])
    job = bulk_harness.run_until_idle(run_schedule_now(bulk_harness, schedule_id))
    assert (job.error.code, bulk_harness.count_rows(tables.webhook_deliveries)) == ("forbidden", 1)


def test_paused_job_is_not_claimed_while_other_jobs_proceed(bulk_harness):
    job_id = bulk_harness.submit_job(["upload", "http://h.example/a"])
    assert call_in_transaction(bulk_harness, lifecycle.pause_job, job_id).status == "paused"
    unpaused_job_id = bulk_harness.submit_job(["second-upload"])
    assert bulk_harness.run_until_idle(unpaused_job_id).status == "completed"
    assert bulk_harness.get_job(job_id).counts.pending == 2
    assert bulk_harness.get_job(job_id).waiting_reason == "The job is paused until it is resumed."
    assert call_in_transaction(bulk_harness, lifecycle.resume_job, job_id).status == "queued"
    assert bulk_harness.run_until_idle(job_id).status == "completed"
    assert call_in_transaction(bulk_harness, lifecycle.pause_job, job_id).status == "completed"


def format_window_from_now(start_hours, end_hours):
    now = datetime.now(UTC)
    return "-".join(
        f"{now + timedelta(hours=offset_hours):%H:%M}" for offset_hours in (start_hours, end_hours)
    )


def test_window_pauses_and_resumes_a_job_without_clearing_a_manual_pause(bulk_harness):
    def apply_window(window):
        with bulk_harness.backends.begin_write() as tx:
            spec = tx.fetch_scalar(sa.select(tables.jobs.c.spec)) | {"window": window}
            tx.execute(sa.update(tables.jobs).values(spec=spec, window_transition_at=tx.now))
        bulk_harness.advance_time()
        return bulk_harness.get_job(job.id).status

    bulk_harness.write_file("a.jpg")
    closed_window = format_window_from_now(2, 3)
    open_window = format_window_from_now(-1, 1)
    job = bulk_harness.run_job(window=closed_window)
    assert (job.status, job.counts.pending, bulk_harness.inferred_names) == ("paused", 1, [])
    assert f"opens at {closed_window[:5]} UTC" in job.waiting_reason
    assert [apply_window(open_window), apply_window(closed_window)] == ["queued", "paused"]

    call_in_transaction(bulk_harness, lifecycle.pause_job, job.id)
    assert [apply_window(open_window), apply_window(closed_window)] == ["paused", "paused"]
    # The first resume clears the manual pause; the closed window still pauses the job.
    assert call_in_transaction(bulk_harness, lifecycle.resume_job, job.id).status == "paused"
    assert call_in_transaction(bulk_harness, lifecycle.resume_job, job.id).status == "queued"
    assert bulk_harness.run_until_idle(job.id).status == "completed"


def set_clock_offset(monkeypatch, offset):
    monkeypatch.setattr(Transaction, "now", property(lambda _: datetime.now(UTC) + offset))


def test_next_run_is_recomputed_after_the_clock_moves_back(bulk_harness, monkeypatch):
    schedule_id = create_schedule(bulk_harness)
    expected = get_schedule(bulk_harness, schedule_id).next_run_at
    with monkeypatch.context() as patch:
        set_clock_offset(patch, timedelta(days=30))
        schedules.run_due_schedules(bulk_harness.backends)
    assert get_schedule(bulk_harness, schedule_id).next_run_at > expected + timedelta(days=29)
    schedules.run_due_schedules(bulk_harness.backends)
    assert get_schedule(bulk_harness, schedule_id).next_run_at == expected


def test_small_backward_clock_step_does_not_repeat_an_occurrence(bulk_harness, monkeypatch):
    schedule_id = create_schedule(bulk_harness)
    next_run_at = get_schedule(bulk_harness, schedule_id).next_run_at
    for offset_s in (1, -30):
        set_clock_offset(monkeypatch, next_run_at - datetime.now(UTC) + timedelta(seconds=offset_s))
        schedules.run_due_schedules(bulk_harness.backends)
    assert get_schedule(bulk_harness, schedule_id).next_run_at == next_run_at + timedelta(days=1)


def test_leases_heartbeats_and_cleanup_recover_after_the_clock_moves_back(job_harness, monkeypatch):
    job_id = job_harness.submit_job(["upload"])
    with monkeypatch.context() as patch:
        set_clock_offset(patch, timedelta(days=30))
        with job_harness.backends.begin_write() as tx:
            registry.update_heartbeat(tx, job_harness.worker)
        assert job_harness.claim_caption() is not None
        sweep.run_sweep(job_harness.backends)
        cleanup.run_cleanup(job_harness.backends, lambda: False)

    clock_recovery.reset_future_timestamps(job_harness.backends)
    set_clock_offset(monkeypatch, timedelta(minutes=10))
    with job_harness.backends.begin_read() as tx:
        assert min(event_times.get_event_ages(tx).values()) > timedelta()
        assert cleanup.is_cleanup_due(tx)
        assert registry.WorkerRegistry(tx).get_live_workers("model") == []
    sweep.run_sweep(job_harness.backends)
    assert job_harness.claim_caption() is not None
    assert job_harness.get_job(job_id).counts.pending == 1


def test_running_a_schedule_does_not_resolve_the_webhook_host(bulk_harness, monkeypatch):
    queried_hosts = []

    def resolve_host(host, *args, getaddrinfo=socket.getaddrinfo, **kwargs):
        if host != "h.example":  # resolve the database and broker hosts normally
            return getaddrinfo(host, *args, **kwargs)
        queried_hosts.append(host)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    schedule_id = create_schedule(bulk_harness, webhook_url="https://h.example/hook")
    assert queried_hosts == ["h.example"]
    bulk_harness.run_until_idle(run_schedule_now(bulk_harness, schedule_id))
    make_schedules_overdue(bulk_harness)
    schedules.run_due_schedules(bulk_harness.backends)
    assert (bulk_harness.count_rows(tables.jobs), queried_hosts) == (2, ["h.example"])
