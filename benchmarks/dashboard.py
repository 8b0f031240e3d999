"""Every page, and the worst-case searches, with a million results on SQLite and on PostgreSQL."""

import argparse
import random
import tempfile
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import psutil
import sqlalchemy as sa

from benchmarks.report import compute_p95, print_hardware, print_target
from captiond_core.accounts import keys
from captiond_core.db import tables
from captiond_core.settings import Settings
from captiond_core.telemetry.logs import configure_logging
from tests.support.job_harness import JobHarness
from tests.support.servers import run_servers
from tests.support.service import Service

_ITEMS_PER_JOB = 1000
_SENTENCE_COUNT = 10_007
_SMALL_OWNER_ITEM_COUNT = 20  # the oldest results belong to a second owner

_INSERT_NUMBERS = """INSERT INTO numbers WITH RECURSIVE counted(n) AS
    (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < {count}) SELECT n FROM counted"""
_OWNER_ID = f"CASE WHEN n <= {_SMALL_OWNER_ITEM_COUNT} THEN 2 ELSE 1 END"
_INSERT_RESULTS = [
    f"""INSERT INTO images (id, owner_id, sha256, width, height, thumbnail)
        SELECT n, {_OWNER_ID}, 'hash ' || n, 1, 1, '' FROM numbers""",
    f"""INSERT INTO captions
            (id, image_id, revision, engine_build, options, prompt_digest, text, confidence,
            created_at)
        SELECT n, n, 'r', 'c', '', '',
            words || CASE WHEN n % 2 = 0 THEN ' by daylight' ELSE ' by moonlight' END
            || CASE WHEN n % 50000 = 0 THEN ' with a zebra' ELSE '' END
            || CASE WHEN n <= 50000 THEN ' on a steamboat' ELSE '' END,
            (n % 10000 * 7919 % 10000) / 10000.0, CURRENT_TIMESTAMP
        FROM numbers JOIN sentences ON number = n % {_SENTENCE_COUNT}""",
    f"""INSERT INTO items (id, job_id, position, source, host, model, options, state, queued_at,
            caption_id, queue_ms, fetch_ms, decode_ms, inference_ms, total_ms)
        SELECT n, job, n % {_ITEMS_PER_JOB},
            'https://images.example.com/catalogue/' || n || '.jpg',
            'h', 'm', '', 'succeeded', at, n, n % 900, n % 70, n % 20, 200 + n % 90, 400 + n % 999
        FROM numbers JOIN batches
            ON number = CASE WHEN n <= {_SMALL_OWNER_ITEM_COUNT} THEN -1
                ELSE n / {_ITEMS_PER_JOB} END""",
    """INSERT INTO results
            (id, owner_id, job_id, item_id, caption_id, model, confidence, settled_at, text)
        SELECT items.id, owner_id, job_id, items.id, caption_id, model, confidence,
            items.queued_at, text
        FROM items JOIN captions ON captions.id = caption_id JOIN jobs ON jobs.id = job_id
        ORDER BY items.id""",
]


def populate_database(job_harness, result_count):
    """Insert with SQL, as the API would take an hour. Return a recent job id and an old date."""
    rng = random.Random(0)
    words = [f"word{index}" for index in range(5000)]
    weights = [1 / (rank + 1) for rank in range(len(words))]
    sentences = [
        {"number": index, "words": " ".join(["A man", *rng.choices(words, weights, k=7)])}
        for index in range(_SENTENCE_COUNT)
    ]
    template_job_id = job_harness.submit_job(["bad:"])
    job_harness.set_caller("small")
    with job_harness.backends.begin_write() as tx:
        keys.add_key(tx, "admin", owner="admin", admin=True)
        job_row = tx.fetch_one(sa.select(tables.jobs).filter_by(id=template_job_id))._asdict()
        for table in (tables.results, tables.jobs):
            tx.execute(sa.delete(table))
        batches, jobs, item_counts = [], [], []
        for index in range(-1, result_count // _ITEMS_PER_JOB + 1):
            timestamp = tx.now - timedelta(minutes=5 * (result_count // _ITEMS_PER_JOB - index))
            id_columns = {"id": f"job_{index + 1:028x}", "owner_id": 2 if index < 0 else 1}
            batches.append({"number": index, "job": id_columns["id"], "at": timestamp})
            jobs.append(
                job_row
                | id_columns
                | {"total": _ITEMS_PER_JOB, "succeeded": _ITEMS_PER_JOB, "failed": 0}
            )
            minute_row = {
                "minute": int(timestamp.timestamp() // 60),
                "error_code": "",
                "count": _ITEMS_PER_JOB,
            }
            item_counts.append(
                minute_row | {"job_id": id_columns["id"], "owner_id": id_columns["owner_id"]}
            )
        tx.execute(sa.insert(tables.jobs), jobs)
        tx.execute(sa.insert(tables.item_counts_by_minute), item_counts)
        metadata = sa.MetaData()
        for table_name, rows, *columns in [
            ("sentences", sentences, sa.Column("words", sa.Text)),
            ("batches", batches, sa.Column("job", sa.Text), sa.Column("at", tables.Timestamp)),
        ]:
            key_column = sa.Column("number", sa.Integer, primary_key=True, autoincrement=False)
            table = sa.Table(table_name, metadata, key_column, *columns)
            table.create(tx.connection)
            tx.execute(sa.insert(table), rows)
        for statement in (
            "CREATE TABLE numbers (n integer)",
            _INSERT_NUMBERS.format(count=result_count),
            *_INSERT_RESULTS,
        ):
            tx.execute(sa.text(statement))
    if not tx.is_sqlite:  # simulate autovacuum, which runs during gradual inserts
        with job_harness.backends.database.engine.connect() as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql(
                "VACUUM ANALYZE"
            )
    return jobs[-2]["id"], batches[len(batches) // 3]["at"].date()


def generate_requests(job_id, filter_date):
    """Yield (API key, label, path)."""
    pages = ["", "?hours=24", "results", "results?view=rows", "review", "jobs", f"jobs/{job_id}"]
    pages += ["webhooks", "schedules", "keys", "try"]
    searches = {
        "a common word": "q=man",
        "a rare word": "q=zebra",
        "a word only in old rows": "q=steamboat",
        "two common words that never co-occur": "q=daylight+moonlight",
        "a common word in one job": f"q=man&job_id={job_id}",
        "a common word on an old day": f"q=man&since={filter_date}&until={filter_date}",
        "a status with no matches": "status=failed",
        "a model with no matches": "model=other",
        "the least confident": "max_confidence=0.0001",
        "the last page": "cursor=60",
        "the last page of a search": "q=man&cursor=60",
    }
    for api_key in ("admin", "owner", "small"):
        visible_pages = [page for page in pages if api_key != "small" or job_id not in page]
        yield from ((api_key, f"/{page.partition('_')[0]}", f"/{page}") for page in visible_pages)
        yield from ((api_key, label, f"/results?{query}") for label, query in searches.items())
        yield api_key, "GET /v1/items?q=", "/v1/items?q=man"


def measure_p95_ms(service, api_key, path):
    latencies_ms = []
    for _ in range(20):
        started_at = time.perf_counter()
        service.http.get(path, headers={"Authorization": f"Bearer {api_key}"}).raise_for_status()
        latencies_ms.append((time.perf_counter() - started_at) * 1000)
    return compute_p95(latencies_ms)


def measure_export(service):
    """Return the row count, elapsed seconds, and the API's RSS in MB at 10% and at its peak."""
    process = psutil.Process(service.process.pid)
    started_at = time.perf_counter()
    row_count = 0
    rss_samples_mb = []
    with service.http.stream("GET", "/v1/items/export") as response:
        for chunk in response.iter_bytes(2**22):
            row_count += chunk.count(b"\n")
            rss_samples_mb.append(process.memory_info().rss / 1e6)
    return (
        row_count,
        time.perf_counter() - started_at,
        rss_samples_mb[len(rss_samples_mb) // 10],
        max(rss_samples_mb),
    )


def measure_database(database_name, result_count, settings):
    with tempfile.TemporaryDirectory() as directory:
        with closing(
            JobHarness(Path(directory, "home"), lease_seconds=3600, **settings)
        ) as job_harness:
            cases = list(generate_requests(*populate_database(job_harness, result_count)))
        with closing(
            Service(Path(directory), subcommand="api", api_key="admin", **settings)
        ) as service:
            service.start(warm=False)
            p95_by_label = {}
            for api_key, label, path in cases:
                p95_by_label.setdefault(label, {})[api_key] = measure_p95_ms(service, api_key, path)
            row_count, elapsed_s, initial_mb, peak_mb = measure_export(service)
    print(f"{database_name}: p95 in ms for an admin, the largest owner and the smallest owner")
    for label, p95_by_key in p95_by_label.items():
        print(f"  {label:36}", *(f"{p95_ms:6.0f}" for p95_ms in p95_by_key.values()))
    max_p95_ms = max(max(p95_by_key.values()) for p95_by_key in p95_by_label.values())
    print_target("slowest p95 in ms", f"{max_p95_ms:.0f}", 200, is_met=max_p95_ms < 200)
    measured_text = f"{initial_mb:.0f} to {peak_mb:.0f} MB, {row_count:,} rows in {elapsed_s:.0f} s"
    print_target(
        "memory of an export",
        measured_text,
        "flat",
        is_met=row_count == result_count and peak_mb < 1.1 * initial_mb,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=1_000_000)
    result_count = parser.parse_args().results
    configure_logging(Settings(log_level="error"))
    print_hardware()
    measure_database("SQLite", result_count, {})
    with run_servers() as servers:
        measure_database("PostgreSQL", result_count, servers.create_backend_settings())


if __name__ == "__main__":
    main()
