"""What only the source understands moves into the position's `offset`, and the ledger keeps each block's offsets."""

import sqlalchemy as sa
from alembic import op

from ismstream.state.migrations.positions import with_offset

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.add_column("ismstream_ledger", sa.Column("offsets", sa.JSON))
    tasks = sa.table("ismstream_tasks", sa.column("id"), sa.column("position", sa.JSON), sa.column("move", sa.JSON))
    for task, position, move in op.get_bind().execute(sa.select(tasks)).all():
        own = sa.update(tasks).where(tasks.c.id == task)
        if position:
            op.execute(own.values(position=with_offset(position)))
        if move:
            op.execute(own.values(move=move | {"first": with_offset(move["first"])}))
