"""Backfills, the results of `verify`, the console's ended sessions, and the sinks at which a problem has arisen."""

import sqlalchemy as sa
from alembic import op

revision = "8"
down_revision = "7"


def upgrade() -> None:
    op.add_column("ismstream_ledger", sa.Column("backfill", sa.JSON))
    op.add_column("ismstream_problems", sa.Column("sinks", sa.JSON))
    op.add_column("ismstream_tasks", sa.Column("verify_began", sa.Double))
    op.add_column("ismstream_progress", sa.Column("lacks_history", sa.Boolean))
    op.execute(
        "update ismstream_progress set lacks_history = joined_after > "
        "(select min(joined_after) from ismstream_progress other where other.task = ismstream_progress.task)"
    )
    op.create_table(
        "ismstream_backfills",
        sa.Column("id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("task", "state")),
        *(sa.Column(name, sa.JSON) for name in ("plan", "cursor")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("part", "rows", "first_block", "last_block")),
        sa.Column("error", sa.Text),
        sa.Column("planned_at", sa.Double, nullable=False),
        *(sa.Column(name, sa.Double) for name in ("started_at", "ended_at")),
    )
    op.create_index("ismstream_backfills_state", "ismstream_backfills", ["task", "state"])
    op.create_table(
        "ismstream_backfill_keys",
        sa.Column("backfill", sa.Text, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("task", sa.Text, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "ismstream_verifications",
        sa.Column("task", sa.Text, primary_key=True),
        sa.Column("sink", sa.Text, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("outcome", "summary")),
        sa.Column("differences", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "ismstream_ended_sessions",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("expires", sa.Double, nullable=False),
    )
