"""Full-text search, result filters and owner isolation."""

from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from captiond_core.accounts.keys import Caller
from captiond_core.db import tables
from captiond_core.monitoring import overview
from captiond_core.schemas.search import ItemFilter
from captiond_core.search import fulltext
from captiond_core.search import queries as search_queries

CAPTIONS = [
    "Two dogs running on a beach.",
    "A red car under a black/white <STOP> sign.",
    "A dog's bowl near a car that is red.",
    "A café sign, NEAR the sea <b>.",
]


def create_job_with_captions(bulk_harness, texts):
    job_id = bulk_harness.submit_job(
        [f"{text} {bulk_harness.count_rows(tables.jobs)}" for text in texts]
    )
    bulk_harness.run_until_idle(job_id)
    for index, text in enumerate(texts):
        bulk_harness.correct_caption(f"{job_id}.{index}", text)
    return job_id


@pytest.mark.parametrize("recent_row_count", [1, 20_000])
def test_search_stems_words_and_accepts_any_query_text(bulk_harness, monkeypatch, recent_row_count):
    monkeypatch.setattr(fulltext, "_RECENT_ROW_COUNT", recent_row_count)
    create_job_with_captions(bulk_harness, CAPTIONS)
    for query, expected in {
        "DOG": [2, 0],
        "runs beaches": [0],
        "red car": [2, 1],
        '"red car"': [1],
        "under": [1],
        "stop white": [1],
        '"black-white"': [1],
        "café": [3],
        "near": [3, 2],
        'dog" OR "sign': [],
        "dog* (car) \0 -": [2],
        "owner_id : 1": [],
        "&|!": [],
        "  ": [3, 2, 1, 0],
    }.items():
        assert [item.index for item in bulk_harness.search_items(query)] == expected, query


@pytest.mark.parametrize("max_candidate_ids", [0, 2000])
def test_filters_combine_and_pagination_neither_repeats_nor_skips(
    bulk_harness, monkeypatch, max_candidate_ids
):
    monkeypatch.setattr(fulltext, "_MAX_CANDIDATE_IDS", max_candidate_ids)
    monkeypatch.setattr(fulltext, "_RECENT_ROW_COUNT", 3)
    monkeypatch.setattr(search_queries, "_EXPORT_PAGE_SIZE", 2)
    captions = ["A cat.", "A cow.", "A big cat."] * 2
    old_job_id = create_job_with_captions(bulk_harness, captions)
    new_job_id = create_job_with_captions(bulk_harness, captions)
    unreviewed_job_id = bulk_harness.submit_job(["unreviewed", "bad:"])
    bulk_harness.run_until_idle(unreviewed_job_id)
    with bulk_harness.backends.begin_write() as tx:
        update_statement = sa.update(tables.results).filter_by(job_id=old_job_id)
        tx.execute(update_statement.values(settled_at=tx.now - timedelta(days=2), confidence=0.25))
    yesterday = datetime.now(UTC) - timedelta(days=1)

    def search_ids(query=None, **filters):
        return [item.id for item in bulk_harness.search_items(query, **filters)]

    old_cat_ids = [f"{old_job_id}.{index}" for index in (5, 3, 2, 0)]
    new_cat_ids = [f"{new_job_id}.{index}" for index in (5, 3, 2, 0)]
    assert search_ids("cat") == new_cat_ids + old_cat_ids
    assert search_ids("cat", job_id=old_job_id) == search_ids("cat", until=yesterday) == old_cat_ids
    assert (
        search_ids("cat", since=yesterday) == search_ids("cat", min_confidence=0.5) == new_cat_ids
    )
    assert search_ids("cat", max_confidence=0.25, model="m") == old_cat_ids
    assert search_ids(model="other") == search_ids(since=datetime.max.replace(tzinfo=UTC)) == []
    assert search_ids(status="failed") == [f"{unreviewed_job_id}.1"]
    assert search_ids(status="succeeded", reviewed=False) == [f"{unreviewed_job_id}.0"]
    bulk_harness.set_caller("another")
    assert search_ids() == search_ids("cat") == search_ids("cat", job_id=old_job_id) == []


def test_overview_and_results_are_limited_to_the_callers_owner(bulk_harness):
    bulk_harness.run_until_idle(bulk_harness.submit_job(["a", "b", "bad:"]))
    admin_caller = bulk_harness.caller
    for caller, expected in (
        (admin_caller, (2, {"invalid_url": 1})),
        (Caller(0, admin=False), (0, {})),
    ):
        with bulk_harness.backends.begin_read() as tx:
            periods, failure_counts = overview.get_throughput(tx, caller, window_hours=24)
            latencies = overview.get_stage_latencies_ms(tx, caller)
            items = search_queries.list_results(
                tx, caller, ItemFilter(), limit=9, before_id=None
            ).items
        assert (sum(period.succeeded for period in periods), failure_counts) == expected
        assert bool(latencies) == bool(items) == (caller is admin_caller)
