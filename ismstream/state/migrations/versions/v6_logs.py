"""A log source's schema history, and its report for `status`."""

import sqlalchemy as sa
from alembic import op

revision = "6"
down_revision = "5"


def upgrade() -> None:
    op.add_column("ismstream_tasks", sa.Column("log_report", sa.JSON))
    op.create_table(
        "ismstream_schema_history",
        sa.Column("task", sa.Text, primary_key=True),
        sa.Column("version", sa.BigInteger, primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
