"""Give corrections an id that items and files refer to, and keep results across failures."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op
from pydantic_core import to_json

revision = "0003"
down_revision = "0002"

_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_CORRECTED_CAPTIONS = """captions JOIN corrections
    ON corrections.image_id = captions.image_id AND corrections.asked = captions.asked"""


def upgrade() -> None:
    _add_columns()
    _replace_corrections_table()
    _restore_results_hidden_by_failures()
    _invalidate_decode_failures()
    _link_corrections()
    _backfill_correction_tasks()
    _restore_detached_corrections()
    op.execute(
        """UPDATE results SET reviewed = TRUE,
            text = (SELECT text FROM corrections WHERE corrections.id = results.correction_id)
        WHERE correction_id IS NOT NULL AND NOT reviewed"""
    )


def _add_columns() -> None:
    columns: list[tuple[str, sa.Column[Any]]] = [
        ("sources", sa.Column("former_locations", sa.JSON(), server_default="[]", nullable=False)),
        ("jobs", sa.Column("step_crash_count", sa.Integer(), server_default="0", nullable=False)),
        ("images", sa.Column("pixel_digest", sa.Text())),
        ("files", sa.Column("row_options", sa.Text())),
        ("files", sa.Column("is_caption_stale", sa.Boolean(), server_default="0", nullable=False)),
        ("files", sa.Column("final_url", sa.Text())),
        ("items", sa.Column("final_url", sa.Text())),
    ]
    for table, column in columns:
        op.add_column(table, column)
    op.create_index("ix_images_pixel_digest", "images", ["pixel_digest"])


def _replace_corrections_table() -> None:
    op.execute("CREATE TABLE old_corrections AS SELECT * FROM corrections")
    op.drop_table("corrections")
    op.create_table(
        "corrections",
        sa.Column("id", _SERIAL, nullable=False),
        sa.Column("image_id", _SERIAL, nullable=False),
        sa.Column("pixel_digest", sa.Text()),
        sa.Column("asked", sa.Text(), nullable=False),
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("file_id", _SERIAL),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("reviewed_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["image_id"], ["images.id"], name="fk_corrections_image_id"),
        sa.PrimaryKeyConstraint("id", name="pk_corrections"),
    )
    op.execute(
        """INSERT INTO corrections (image_id, asked, task, text, reviewed_at)
        SELECT image_id, asked, '', text, reviewed_at FROM old_corrections ORDER BY reviewed_at"""
    )
    op.drop_table("old_corrections")
    for name in ("image_id", "pixel_digest", "file_id"):
        op.create_index(f"ix_corrections_{name}", "corrections", [name])


def _restore_results_hidden_by_failures() -> None:
    # A failed file may have changed after its caption, so mark the caption stale. URL-list rows
    # have an empty fingerprint (`stamp`) and never change.
    op.execute(
        "UPDATE files SET is_caption_stale = TRUE WHERE error_code IS NOT NULL AND stamp <> ''"
    )
    caption_from_sql = """FROM files JOIN captions ON captions.id = files.caption_id
        WHERE files.id = results.file_id"""
    op.execute(
        f"""UPDATE results SET item_id = NULL, (caption_id, model, confidence, text) =
            (SELECT captions.id, files.model, captions.confidence, captions.text {caption_from_sql})
        WHERE caption_id IS NULL AND EXISTS (SELECT 1 {caption_from_sql})"""
    )


def _invalidate_decode_failures() -> None:
    """Change the fingerprint (`stamp`), so that the next scan retries with the new decoders."""
    op.execute(
        """UPDATE files SET stamp = 'retry'
        WHERE error_code IN ('undecodable_image', 'unsupported_format') AND stamp <> ''"""
    )


def _link_corrections() -> None:
    is_corrected = sa.text("correction_id IS NOT NULL")
    for table in ("items", "files", "results"):
        # Inline, because SQLite cannot add a constraint to an existing table.
        op.execute(
            f"""ALTER TABLE {table} ADD COLUMN correction_id
            {_SERIAL.compile(dialect=op.get_bind().dialect)}
            CONSTRAINT fk_{table}_correction_id REFERENCES corrections (id)"""
        )
        op.execute(
            f"""UPDATE {table} SET correction_id =
                (SELECT corrections.id FROM {_CORRECTED_CAPTIONS}
                WHERE captions.id = {table}.caption_id)
            WHERE caption_id IN (SELECT captions.id FROM {_CORRECTED_CAPTIONS})"""
        )
        op.create_index(
            f"ix_{table}_correction",
            table,
            ["correction_id"],
            sqlite_where=is_corrected,
            postgresql_where=is_corrected,
        )
    op.execute(
        """UPDATE corrections SET file_id = coalesce(
            (SELECT min(files.id) FROM files WHERE files.correction_id = corrections.id),
            (SELECT min(items.file_id) FROM items WHERE items.correction_id = corrections.id))"""
    )


def _backfill_correction_tasks() -> None:
    """Set `task` from a referring file or item. Without one, only the prompt digest can match."""
    connection = op.get_bind()
    rows = connection.exec_driver_sql(
        """SELECT id, coalesce(
            (SELECT options FROM files WHERE files.correction_id = corrections.id LIMIT 1),
            (SELECT options FROM items WHERE items.correction_id = corrections.id LIMIT 1))
        FROM corrections"""
    ).all()
    task_rows = [
        {"id": correction_id, "task": _build_task_key(options)}
        for correction_id, options in rows
        if options is not None
    ]
    if task_rows:
        connection.execute(sa.text("UPDATE corrections SET task = :task WHERE id = :id"), task_rows)


def _restore_detached_corrections() -> None:
    """Reattach the corrections that a metadata edit or a new context detached from a file."""
    connection = op.get_bind()
    rows = connection.exec_driver_sql(
        """SELECT corrections.id, corrections.task, files.id, files.options, files.caption_id
        FROM corrections JOIN files ON files.id = corrections.file_id
        JOIN captions ON captions.id = files.caption_id
        JOIN images ON images.id = captions.image_id
        JOIN images reviewed ON reviewed.id = corrections.image_id
        WHERE files.correction_id IS NULL AND reviewed.thumbnail = images.thumbnail
            AND reviewed.width = images.width AND reviewed.height = images.height
        ORDER BY corrections.reviewed_at"""
    ).all()
    link_rows = [
        {"correction_id": correction_id, "file_id": file_id, "caption_id": caption_id}
        for correction_id, task, file_id, options, caption_id in rows
        if task == _build_task_key(options)
    ]
    if not link_rows:
        return
    for table, file_column in {"files": "id", "items": "file_id", "results": "file_id"}.items():
        update = f"""UPDATE {table} SET correction_id = :correction_id
            WHERE {file_column} = :file_id AND caption_id = :caption_id"""
        connection.execute(sa.text(update), link_rows)


def _build_task_key(options_json: str) -> str:
    options = json.loads(options_json)
    task = {name: options[name] for name in ("style", "prompt", "language") if name in options}
    return to_json(task).decode()
