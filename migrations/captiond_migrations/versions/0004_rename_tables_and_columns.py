"""Rename tables and columns to standard terms. No data changes."""

from alembic import op

revision = "0004"
down_revision = "0003"

_TABLE_NAMES = {
    "activity": "item_counts_by_minute",
    "moments": "event_times",
    "tallies": "metric_deltas",
    "trash": "pending_deletions",
    "troubled_hosts": "host_backoffs",
    "written": "output_digests",
}
_COLUMN_NAMES = {
    "captions": {"asked": "prompt_digest", "recipe": "engine_build", "workings": "details"},
    "corrections": {"asked": "prompt_digest"},
    "event_times": {"at": "occurred_at"},
    "files": {
        "current": "is_result_current",
        "due": "needs_item",
        "gone": "is_missing",
        "model_chosen": "is_model_explicit",
        "stamp": "fingerprint",
    },
    "host_backoffs": {"rest_until": "backoff_until"},
    "items": {
        "copies_lost": "read_failure_count",
        "crashes": "crash_count",
        "former_caption_id": "previous_caption_id",
        "pardons": "crash_reset_count",
        "suspect": "run_isolated",
    },
    "jobs": {
        "caption_turn_at": "last_caption_claim_at",
        "fetch_turn_at": "last_fetch_claim_at",
        "plan": "spec",
        "unmetered": "quota_exempt",
        "window_turns_at": "window_transition_at",
        "written_to": "sidecar_cursor",
    },
    "originals": {"problem": "last_error"},
    "schedules": {"kind": "source_type"},
    "sources": {"machine": "hostname"},
    "webhook_deliveries": {
        "asked_by_job": "is_job_webhook",
        "host_lane": "host_key",
        "path_lane": "path_key",
    },
    "workers": {"recipe": "engine_build"},
}
_FOREIGN_KEY_COLUMNS = {"troubled_hosts": "job_id", "written": "owner_id"}


def upgrade() -> None:
    op.drop_index("ix_troubled_hosts_owner_id_rest_until")
    for old_name, new_name in _TABLE_NAMES.items():
        op.execute(f"ALTER TABLE {old_name} RENAME TO {new_name}")
    for table, column_names in _COLUMN_NAMES.items():
        for old_name, new_name in column_names.items():
            op.execute(f'ALTER TABLE {table} RENAME COLUMN "{old_name}" TO {new_name}')
    op.create_index(
        "ix_host_backoffs_owner_id_backoff_until", "host_backoffs", ["owner_id", "backoff_until"]
    )
    if op.get_bind().dialect.name == "postgresql":  # SQLite cannot rename a constraint
        _rename_constraints()


def _rename_constraints() -> None:
    for old_name, new_name in _TABLE_NAMES.items():
        rename_sql = f"ALTER TABLE {new_name} RENAME CONSTRAINT"
        op.execute(f"{rename_sql} pk_{old_name} TO pk_{new_name}")
        if column := _FOREIGN_KEY_COLUMNS.get(old_name):
            op.execute(f"{rename_sql} fk_{old_name}_{column} TO fk_{new_name}_{column}")
