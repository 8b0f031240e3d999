"""The search index, which each database makes in its own way."""

from alembic import op

revision = "0002"
down_revision = "0001"

_COLUMNS = "text, owner_id, job_id"
_ADD = f"""INSERT INTO results_words(rowid, {_COLUMNS})
    VALUES (new.id, new.text, new.owner_id, new.job_id);"""
_DROP = f"""INSERT INTO results_words(results_words, rowid, {_COLUMNS})
    VALUES ('delete', old.id, old.text, old.owner_id, old.job_id);"""
_SQLITE = [
    f"""CREATE VIRTUAL TABLE results_words USING fts5({_COLUMNS}, content=results,
        content_rowid=id, columnsize=0, tokenize='porter unicode61 remove_diacritics 2')""",
    f"CREATE TRIGGER results_added AFTER INSERT ON results BEGIN {_ADD} END",
    f"CREATE TRIGGER results_dropped AFTER DELETE ON results BEGIN {_DROP} END",
    f"CREATE TRIGGER results_changed AFTER UPDATE OF text ON results BEGIN {_DROP} {_ADD} END",
]
_POSTGRESQL = [
    # As 'english', but "on" and "under" are words too: in a caption they matter.
    "CREATE TEXT SEARCH DICTIONARY captiond_stem (TEMPLATE = snowball, LANGUAGE = english)",
    "CREATE TEXT SEARCH CONFIGURATION captiond (COPY = english)",
    """ALTER TEXT SEARCH CONFIGURATION captiond
        ALTER MAPPING REPLACE english_stem WITH captiond_stem""",
    # With punctuation left in, it would take black/white for a path and <STOP> for a tag.
    """ALTER TABLE results ADD COLUMN words tsvector GENERATED ALWAYS AS
        (to_tsvector('captiond', regexp_replace(text, '[!-/:-@[-`{-~]', ' ', 'g'))) STORED""",
    "CREATE INDEX results_words ON results USING gin (words)",
]


def upgrade() -> None:
    for statement in _SQLITE if op.get_bind().dialect.name == "sqlite" else _POSTGRESQL:
        op.execute(statement)
