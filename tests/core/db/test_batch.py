"""Multi-row statements round-trip every column type on both databases."""

import sqlalchemy as sa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from captiond_core.db import batch as db_batch
from captiond_core.db.tables import AnyText, Serial

TEXTS = st.text() | st.sampled_from(["NULL", "{a,b}", '"\\', "\0", "\uffff0"])
COLUMNS = {
    "text": (AnyText, TEXTS),
    "number": (sa.BigInteger, st.integers(-(2**63), 2**63 - 1)),
    "ratio": (sa.Double, st.floats(allow_nan=False)),
    "flag": (sa.Boolean, st.booleans()),
    "data": (sa.LargeBinary, st.binary()),
    "document": (sa.JSON(none_as_null=True), st.dictionaries(st.text("ab"), st.lists(st.none()))),
}
ROWS = st.lists(
    st.fixed_dictionaries({name: st.none() | values for name, (_, values) in COLUMNS.items()}),
    max_size=4,
)
TABLE = sa.Table(
    "samples",
    sa.MetaData(),
    sa.Column("id", Serial, primary_key=True),
    sa.Column("common_text", AnyText),
    *(sa.Column(name, column_type) for name, (column_type, _) in COLUMNS.items()),
)


def read_rows(tx):
    rows = tx.fetch_all(sa.select(*TABLE.c["common_text", *COLUMNS]).order_by(TABLE.c.id))
    return [row._asdict() for row in rows]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(initial_rows=ROWS, updated_rows=ROWS, common_text=TEXTS)
def test_insert_preserves_order_and_update_changes_only_listed_ids(
    job_harness, initial_rows, updated_rows, common_text
):
    common_values = {"common_text": common_text}
    with job_harness.backends.begin_write() as tx:
        TABLE.drop(tx.connection, checkfirst=True)
        TABLE.create(tx.connection)
        db_batch.insert_rows(tx, TABLE, initial_rows, common_values=common_values)
        assert read_rows(tx) == [row | common_values for row in initial_rows]

        db_batch.update_rows(tx, TABLE, dict(enumerate(updated_rows, start=1)))
        expected_rows = (updated_rows + initial_rows[len(updated_rows) :])[: len(initial_rows)]
        assert read_rows(tx) == [row | common_values for row in expected_rows]

        texts = {row["text"] for row in updated_rows} - {None}
        query = sa.select(TABLE.c.id).where(db_batch.build_in_filter(tx, TABLE.c.text, texts))
        assert len(tx.fetch_all(query)) == sum(row["text"] in texts for row in expected_rows)
