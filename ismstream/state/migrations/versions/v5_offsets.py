"""What only the source understands moves into the position's `offset`, and the ledger keeps each block's offsets."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"
_SHARED = ("period", "date", "serial")


def _with_offset(position: dict[str, Any]) -> dict[str, Any]:
    own = {
        "last_rows" if name == "witnesses" else name: value for name, value in position.items() if name not in _SHARED
    }
    return {name: position[name] for name in _SHARED} | {"offset": own | {"at": [position[name] for name in _SHARED]}}


def upgrade() -> None:
    op.add_column("ismstream_ledger", sa.Column("offsets", sa.JSON))
    tasks = sa.table("ismstream_tasks", sa.column("id"), sa.column("position", sa.JSON), sa.column("move", sa.JSON))
    for task, position, move in op.get_bind().execute(sa.select(tasks)).all():
        own = sa.update(tasks).where(tasks.c.id == task)
        if position:
            op.execute(own.values(position=_with_offset(position)))
        if move:
            op.execute(own.values(move=move | {"first": _with_offset(move["first"])}))
