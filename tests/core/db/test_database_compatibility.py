"""PgBouncer, PostgreSQL's encodings and URL parameters, and SQLite's version."""

import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa

from captiond.context import open_backends
from captiond.diagnostics import Diagnostics
from captiond_core.backends import Backends
from captiond_core.db import connection
from captiond_core.errors import CaptiondError
from captiond_core.settings import Settings
from captiond_migrations import get_schema_state, migrate_database
from tests.support.processes import Process, find_free_ports, find_program
from tests.support.sample_images import make_noise_image
from tests.support.servers import POSTGRES_USER, wait_until_available

PGBOUNCER_CONFIG = """
[databases]
* = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
max_client_conn = 200
"""
SHOW_IDLE_TIMEOUT = "SHOW idle_in_transaction_session_timeout"


@pytest.fixture
def pooled_url(servers):
    """The URL of an empty database behind PgBouncer in transaction mode."""
    url = sa.make_url(servers.create_database())
    [port] = find_free_ports(1)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        directory.chmod(0o755)  # PgBouncer refuses to run as root
        config = PGBOUNCER_CONFIG.format(server_port=url.port, port=port)
        (directory / "pgbouncer.ini").write_text(config)
        (directory / "users.txt").write_text(f'"{url.username}" ""\n')
        command = [find_program("pgbouncer"), "pgbouncer.ini"]
        process = Process(command, log_file=directory / "log", cwd=directory, user=POSTGRES_USER)
        with closing(process.start()):
            pgbouncer_url = str(url.set(port=port))
            wait_until_available(
                lambda: psycopg.connect(pgbouncer_url).close(), psycopg.OperationalError
            )
            yield pgbouncer_url


@contextmanager
def open_database(url):
    database = connection.Database(Settings(database_url=url))
    try:
        yield database
    finally:
        database.close_connections()


def assert_start_and_doctor_fail(settings, expected_message):
    with (
        pytest.raises(CaptiondError, match=expected_message) as exception_info,
        open_backends(settings),
    ):
        pass
    check_result = next(Diagnostics(Backends(settings)).run_all_checks())
    assert (check_result.passed, check_result.message) == (False, exception_info.value.message)


@pytest.mark.heavy
def test_a_job_runs_through_pgbouncer(pooled_url, create_service, origin):
    service = create_service(faults="stub_inference", database_url=pooled_url).start()
    for job_index in range(7):  # psycopg prepares a statement on its sixth execution
        job, items = service.run_job(
            [origin.add_route(make_noise_image((job_index, index))) for index in range(4)]
        )
        assert job.counts.succeeded == 4
    assert service.client.correct(items[0].id, "Corrected.").caption == "Corrected."
    assert "Traceback" not in service.read_log()
    assert "unavailable" not in service.read_log()


@pytest.mark.heavy
def test_concurrent_migrations_through_pgbouncer_create_one_installation(pooled_url):
    def run_migration(_):
        with open_database(pooled_url) as database:
            migrate_database(database, upgrade=True)

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(run_migration, range(3)))
    with open_database(pooled_url) as database, database.begin_read() as tx:
        assert get_schema_state(tx) == "current"
        assert tx.fetch_scalar(sa.text("SELECT count(*) FROM installation")) == 1


@pytest.mark.heavy
def test_the_idle_timeout_applies_through_pgbouncer_and_does_not_leak(pooled_url):
    with open_database(pooled_url) as database:
        for _ in range(2):
            with database.begin_write() as write_tx, database.begin_read() as read_tx:
                timeouts = [
                    tx.fetch_scalar(sa.text(SHOW_IDLE_TIMEOUT)) for tx in (write_tx, read_tx)
                ]
                assert timeouts == ["20s", "20s"]
    with psycopg.connect(pooled_url) as pooled_connection:
        assert pooled_connection.execute(SHOW_IDLE_TIMEOUT).fetchone() == ("0",)


@pytest.mark.heavy
def test_only_a_direct_connection_prepares_statements(servers, pooled_url):
    def count_prepared_statements(url):
        with open_database(url) as database, database.begin_read() as tx:
            for _ in range(10):
                tx.fetch_scalar(sa.select(sa.literal(1)))
            return tx.fetch_scalar(sa.text("SELECT count(*) FROM pg_prepared_statements"))

    assert count_prepared_statements(servers.create_database()) > 0
    assert count_prepared_statements(pooled_url) == 0


@pytest.mark.heavy
@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_that_is_not_utf8_is_rejected_by_name(servers, tmp_path, encoding):
    url = servers.create_database(f"ENCODING {encoding} LOCALE 'C' TEMPLATE template0")
    settings = Settings(home=tmp_path, database_url=url)
    assert_start_and_doctor_fail(settings, f"encoding {encoding}, and captiond requires UTF8")


@pytest.mark.heavy
def test_the_client_encoding_is_always_utf8(servers, monkeypatch):
    monkeypatch.setenv("PGCLIENTENCODING", "SQL_ASCII")
    with open_database(servers.create_database()) as database, database.begin_read() as tx:
        assert tx.fetch_scalar(sa.select(sa.literal("猫"))) == "猫"


@pytest.mark.heavy
def test_postgres_url_parameters_override_the_defaults(servers, monkeypatch):
    def get_timeout_parameters(url):
        with open_database(url) as database, database.begin_read() as tx:
            parameters = tx.connection.connection.driver_connection.info.get_parameters()
            idle_timeout = tx.fetch_scalar(sa.text(SHOW_IDLE_TIMEOUT))
        return parameters.get("connect_timeout"), parameters["keepalives_idle"], idle_timeout

    url = servers.create_database()
    assert get_timeout_parameters(url) == ("5", "5", "20s")
    query_string = "connect_timeout=45&keepalives_idle=7"
    query_string += "&options=-c%20idle_in_transaction_session_timeout%3D33s"
    assert get_timeout_parameters(f"{url}?{query_string}") == ("45", "7", "33s")
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "50")
    assert get_timeout_parameters(url)[0] != "5"


@pytest.mark.parametrize(("query", "expected_ms"), [("", 30_000), ("?timeout=90", 90_000)])
def test_the_sqlite_url_overrides_the_busy_timeout(tmp_path, query, expected_ms):
    with (
        open_database(f"sqlite:///{tmp_path}/test.db{query}") as database,
        database.begin_read() as tx,
    ):
        assert tx.fetch_scalar(sa.text("PRAGMA busy_timeout")) == expected_ms


def test_an_old_sqlite_is_rejected_with_the_required_version(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    assert_start_and_doctor_fail(Settings(home=tmp_path), r"3\.34\.1 is too old.*SQLite 3\.35")
    assert not (tmp_path / "captiond.db").exists()


def test_a_sqlite_without_fts5_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_has_fts5", lambda: False)
    assert_start_and_doctor_fail(Settings(home=tmp_path), r"without FTS5.*SQLite 3\.35")
