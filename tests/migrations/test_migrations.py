"""The migrations, from an empty database."""

from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from captiond_core.db.connection import Database
from captiond_core.db.tables import metadata
from captiond_core.settings import Settings
from captiond_migrations import is_declared
from tests.support.service import run_command


def test_concurrent_migrations_create_declared_schema_and_newer_schema_is_rejected(
    tmp_path, create_backends
):
    setting_values = {"home": tmp_path, **create_backends()}
    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(run_command, "migrate", **setting_values) for _ in range(3)]
    assert [future.result().returncode for future in futures] == [0] * 3

    database = Database(Settings(**setting_values))
    with database.begin_write() as tx:
        assert (
            compare_metadata(
                MigrationContext.configure(tx.connection, opts={"include_object": is_declared}),
                metadata,
            )
            == []
        )
        tx.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    database.engine.dispose()
    process = run_command("api", "--port", "0", **setting_values)
    assert (process.returncode, "newer captiond" in process.stderr) == (1, True)
