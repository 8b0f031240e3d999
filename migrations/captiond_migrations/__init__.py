"""Schema version checks and migration."""

import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import sqlalchemy as sa

from captiond_core.db.connection import Database, Transaction
from captiond_core.db.tables import installation
from captiond_core.errors import CaptiondError, ErrorCode

if TYPE_CHECKING:
    from alembic.config import Config

_VERSION = sa.table("alembic_version", sa.column("version_num"))

SCHEMA_ERROR_MESSAGES = {
    "empty": "The database is empty. Start `captiond serve`, or run `captiond migrate`.",
    "older": "The database's schema is out of date. Run `captiond migrate`.",
    "newer": "The database's schema is from a newer captiond. Upgrade this installation.",
}


def list_revisions() -> list[str]:
    """Return revision ids, oldest first, from file names: importing Alembic is slow."""
    revision_paths = Path(__file__).with_name("versions").glob("*.py")
    return sorted(path.stem.partition("_")[0] for path in revision_paths)


def build_alembic_config(connection: sa.Connection) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def is_declared(_object: object, name: str | None, *_: object) -> bool:
    """Exclude the full-text index, which `tables.py` does not declare, from autogeneration."""
    return not (name or "").startswith(("results_words", "words"))


def get_schema_state(tx: Transaction) -> Literal["empty", "older", "current", "newer"]:
    has_version = sa.inspect(tx.connection).has_table(_VERSION.name)
    if not has_version or (revision := tx.fetch_scalar(sa.select(_VERSION))) is None:
        return "empty"
    *older_revisions, head_revision = list_revisions()
    if revision == head_revision:
        return "current"
    return "older" if revision in older_revisions else "newer"


def migrate_database(database: Database, *, upgrade: bool) -> None:
    """Initialize an empty database. An outdated schema is an error unless `upgrade` is true."""
    with database.begin_write() as tx:
        tx.acquire_advisory_lock("migrate")
        schema_state = get_schema_state(tx)
        if schema_state == "newer" or (schema_state == "older" and not upgrade):
            raise CaptiondError(ErrorCode.BAD_CONFIGURATION, SCHEMA_ERROR_MESSAGES[schema_state])
        if schema_state != "current":
            from alembic import command

            command.upgrade(build_alembic_config(tx.connection), "head")
        if schema_state == "empty":
            tx.execute(sa.insert(installation).values(id=secrets.token_hex(6)))
