"""Filtering and full-text search of results, with FTS5 on SQLite and tsvector on PostgreSQL."""

import operator
import re
from datetime import datetime, timedelta
from functools import reduce
from typing import Any

import sqlalchemy as sa

from captiond_core.accounts.keys import Caller
from captiond_core.db.connection import Transaction
from captiond_core.db.tables import IS_REVIEWED, results
from captiond_core.schemas.search import ItemFilter

_Conditions = list[Any]

# A migration creates these, because they are specific to SQLite and PostgreSQL respectively.
_FTS_TABLE = sa.table("results_words", sa.column("rowid"), sa.column("results_words"))
_TSVECTOR = sa.literal_column("results.words")  # type: ignore[var-annotated]
_TEXT_SEARCH_CONFIG = sa.literal_column("'captiond'::regconfig")  # type: ignore[var-annotated]

_PUNCTUATION = re.compile(r"[\0-/:-@\[-`{-\x7f\u2019]+")  # separates tokens in both indexes
_MAX_CANDIDATE_IDS = 2000
_RECENT_ROW_COUNT = 20_000
# A result's id and timestamp are assigned separately, so their orders can differ by this much.
_MAX_TIMESTAMP_SKEW = timedelta(minutes=10)
_HAS_FAILED = results.c.caption_id.is_(None)


def find_result_ids(
    tx: Transaction, caller: Caller, filters: ItemFilter, *, limit: int, before_id: int | None
) -> list[int]:
    """Return up to `limit` matching ids that are less than `before_id`, in descending order."""
    if not tx.is_sqlite:  # a generic plan is slow for both common and rare parameter values
        tx.execute(sa.text("SET LOCAL plan_cache_mode = force_custom_plan"))
    min_id, max_id = _get_id_range(tx, filters, before_id)
    conditions = _build_conditions(caller, filters)
    search_text = (filters.q or "").strip()
    phrases = _parse_phrases(search_text)
    if search_text and (not phrases or filters.status == "failed"):
        return []
    candidate_ids = _find_candidate_ids(tx, filters)
    if candidate_ids is not None:
        candidate_ids = [result_id for result_id in candidate_ids if min_id <= result_id <= max_id]
        if not candidate_ids:
            return []
        min_id, max_id = min(candidate_ids), max(candidate_ids)
        conditions.append(results.c.id.in_(candidate_ids))
    if not phrases:
        query = _select_newest_ids(results.c.id, *conditions, results.c.id.between(min_id, max_id))
        return list(tx.execute(query.limit(limit)).scalars())
    if tx.is_sqlite:
        expression = _build_fts5_expression(caller, filters, phrases)
        return _search_fts5(tx, expression, conditions, (min_id, max_id), limit)
    return _search_tsvector(tx, phrases, conditions, (min_id, max_id), limit)


def _build_conditions(caller: Caller, filters: ItemFilter) -> _Conditions:
    """Return the SQL conditions for every field of `filters` except `q`."""
    conditions: _Conditions = [caller.build_owner_filter(results.c.owner_id), ~results.c.hidden]
    if filters.status is not None:
        conditions.append(_HAS_FAILED if filters.status == "failed" else ~_HAS_FAILED)
    if filters.reviewed is not None:
        conditions.append(IS_REVIEWED if filters.reviewed else ~results.c.reviewed)
    comparisons: list[tuple[Any, Any, Any]] = [
        (results.c.job_id, operator.eq, filters.job_id),
        (results.c.model, operator.eq, filters.model),
        (results.c.settled_at, operator.ge, filters.since),
        (results.c.settled_at, operator.lt, filters.until),
        (results.c.confidence, operator.ge, filters.min_confidence),
        (results.c.confidence, operator.le, filters.max_confidence),
    ]
    conditions += (
        compare(column, value) for column, compare, value in comparisons if value is not None
    )
    return conditions


def _find_candidate_ids(tx: Transaction, filters: ItemFilter) -> list[int] | None:
    """Return the ids that match the first selective indexed filter, or None if there is none.

    A filter is selective if at most `_MAX_CANDIDATE_IDS` rows match. Its ids avoid a table scan.
    """
    probes: list[tuple[Any, Any]] = []
    if filters.status == "failed":
        probes.append((results.c.caption_id, _HAS_FAILED))
    if filters.model is not None:
        probes.append((results.c.model, results.c.model == filters.model))
    if filters.min_confidence is not None or filters.max_confidence is not None:
        max_confidence = 1 if filters.max_confidence is None else filters.max_confidence
        is_in_range = results.c.confidence.between(filters.min_confidence or 0, max_confidence)
        probes.append((results.c.confidence, is_in_range))
    for indexed_column, condition in probes:
        query = sa.select(results.c.id).where(condition).order_by(indexed_column)
        result_ids = tx.execute(query.limit(_MAX_CANDIDATE_IDS + 1)).scalars().all()
        if len(result_ids) <= _MAX_CANDIDATE_IDS:
            return list(result_ids)
    return None


def _get_id_range(tx: Transaction, filters: ItemFilter, before_id: int | None) -> tuple[int, int]:
    """Convert `since`, `until` and `before_id` to an inclusive id range that bounds the scan."""
    last_id = tx.fetch_scalar(sa.select(sa.func.max(results.c.id))) or 0
    min_id = 0
    max_id = min(last_id, before_id - 1) if before_id else last_id
    if filters.since and filters.since.year > 1:
        min_id = _bisect_ids(tx, filters.since - _MAX_TIMESTAMP_SKEW, last_id) or max_id + 1
    if filters.until and filters.until < tx.now:
        end_id = _bisect_ids(tx, filters.until + _MAX_TIMESTAMP_SKEW, last_id)
        max_id = min(max_id, end_id or max_id)
    return min_id, max_id


def _bisect_ids(tx: Transaction, timestamp: datetime, last_id: int) -> int | None:
    """Return the id of the first result that finished at or after `timestamp`, or None.

    `settled_at` has no index, because query planners would prefer it to a scan in id order.
    """
    low_id, high_id = 0, last_id + 1
    first_id = None
    while low_id < high_id:
        middle_id = (low_id + high_id) // 2
        query = sa.select(results.c.id, results.c.settled_at).where(results.c.id >= middle_id)
        row = tx.fetch_one(query.order_by(results.c.id).limit(1))
        if row is not None and row.settled_at < timestamp:
            low_id = row.id + 1
        else:
            high_id = middle_id
            if row is not None:
                first_id = row.id
    return first_id


def _parse_phrases(text: str) -> list[str]:
    """Split `text` into distinct quoted phrases and words, without punctuation."""
    matches = re.findall(r'["“]([^"”]*)["”]|(\S+)', text)
    phrases = (
        _PUNCTUATION.sub(" ", quoted_phrase or word).strip() for quoted_phrase, word in matches
    )
    return list(dict.fromkeys(phrase for phrase in phrases if any(map(str.isalnum, phrase))))


def _build_fts5_expression(caller: Caller, filters: ItemFilter, phrases: list[str]) -> str:
    """Match `phrases`, and also the indexed owner and job, which narrows the index scan."""
    terms = [f'text : "{phrase}"' for phrase in phrases]
    if not caller.admin:
        terms.append(f'owner_id : "{caller.owner_id}"')
    if filters.job_id:
        terms.append(f'job_id : "{filters.job_id.partition("_")[2]}"')
    return " AND ".join(terms)


def _search_fts5(
    tx: Transaction, expression: str, conditions: _Conditions, id_range: tuple[int, int], limit: int
) -> list[int]:
    rowid = _FTS_TABLE.c.rowid
    # EXISTS preserves the index's rowid order, which a join would lose.
    matches_filters = sa.exists().where(results.c.id == rowid, *conditions)
    matches_text = _FTS_TABLE.c.results_words.op("MATCH")(expression)
    query = _select_newest_ids(rowid, matches_text, matches_filters, rowid.between(*id_range))
    return list(tx.execute(query.limit(limit)).scalars())


def _search_tsvector(
    tx: Transaction,
    phrases: list[str],
    conditions: _Conditions,
    id_range: tuple[int, int],
    limit: int,
) -> list[int]:
    """Scan the newest rows, which is fast for a common word, then use GIN for the older rows."""
    phrase_queries: list[Any] = [
        sa.func.phraseto_tsquery(_TEXT_SEARCH_CONFIG, phrase) for phrase in phrases
    ]
    tsquery = reduce(lambda left, right: left.op("&&")(right), phrase_queries)
    min_id, max_id = id_range
    split_id = max(min_id, max_id - _RECENT_ROW_COUNT)
    recent_query = _select_newest_ids(
        results.c.id,
        *conditions,
        results.c.id.between(split_id, max_id),
        sa.func.ts_match_vq(_TSVECTOR, tsquery),  # unlike `@@`, the function cannot use GIN
    )
    result_ids = list(tx.execute(recent_query.limit(limit)).scalars())
    if len(result_ids) < limit and min_id < split_id:
        is_older = (results.c.id + 0).between(min_id, split_id - 1)  # `+ 0` avoids the id index
        match_query = sa.select(results.c.id).where(
            *conditions, _TSVECTOR.op("@@")(tsquery), is_older
        )
        matches = match_query.cte().prefix_with("MATERIALIZED")
        older_query = _select_newest_ids(matches.c.id).limit(limit - len(result_ids))
        result_ids += tx.execute(older_query).scalars()
    return result_ids


def _select_newest_ids(
    id_column: sa.ColumnElement[int], *conditions: sa.ColumnElement[bool]
) -> sa.Select[int]:
    return sa.select(id_column).where(*conditions).order_by(id_column.desc())
