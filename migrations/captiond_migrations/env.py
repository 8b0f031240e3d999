"""Run by Alembic, inside the transaction that its caller opened."""

from typing import Literal

import sqlalchemy as sa
from alembic import context

from captiond_core.db.tables import metadata
from captiond_migrations import is_declared


def _render_plain_types(object_type: str, item: object, _context: object) -> str | Literal[False]:
    """Render a TypeDecorator as its base type, so that revisions import no captiond class."""
    if object_type == "type" and isinstance(item, sa.TypeDecorator):
        return f"sa.{item.impl!r}"
    return False


context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    include_object=is_declared,
    render_item=_render_plain_types,
)
context.run_migrations()
