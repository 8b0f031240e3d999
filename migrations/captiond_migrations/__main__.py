"""`python -m captiond_migrations "Add a column"` drafts the revision for a change to the tables."""

import sys
import tempfile
from pathlib import Path

from alembic import command

from captiond_core.db.connection import Database
from captiond_core.settings import Settings
from captiond_migrations import build_alembic_config, list_revisions

if __name__ == "__main__":
    revision_number = len(list_revisions()) + 1
    with (
        tempfile.TemporaryDirectory() as home,
        Database(Settings(home=Path(home), database_url=None)).begin_write() as tx,
    ):
        config = build_alembic_config(tx.connection)
        command.upgrade(config, "head")
        command.revision(config, sys.argv[1], autogenerate=True, rev_id=f"{revision_number:04}")
