"""What is remembered of a sink that was taken out of its service."""

import sqlalchemy as sa
from alembic import op

revision = "9"
down_revision = "8"


def upgrade() -> None:
    op.create_table(
        "ismstream_removed_sinks",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("task", "sink")),
        sa.Column("destination", sa.Text),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("block", "joined_after")),
        sa.Column("lacks_history", sa.Boolean),
    )
