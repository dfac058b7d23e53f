"""Batch jobs, the steps that they have taken, and their blocks that may commit."""

import sqlalchemy as sa
from alembic import op

from ismstream.state.migrations.columns import columns

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_index("ismstream_ledger_period", "ismstream_ledger", ["task", "period", "number"])
    op.create_table(
        "ismstream_jobs",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *columns(sa.Text, "project id service task state", nullable=False),
        *columns(sa.Text, "outcome error"),
        *columns(sa.JSON, "request counts history", nullable=False),
        sa.Column("attempts", sa.BigInteger, nullable=False),
        *columns(sa.Boolean, "accepts_changes expired", nullable=False),
        sa.Column("requested_at", sa.Double, nullable=False),
        *columns(sa.Double, "started_at ended_at"),
        sa.UniqueConstraint("project", "id"),
    )
    op.create_index("ismstream_jobs_state", "ismstream_jobs", ["task", "state", "number"])
    op.create_table(
        "ismstream_job_steps",
        sa.Column("job", sa.BigInteger, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("value", sa.JSON),
    )
    op.create_table(
        "ismstream_job_blocks",
        sa.Column("task", sa.Text, primary_key=True),
        sa.Column("block", sa.BigInteger, primary_key=True),
        *columns(sa.BigInteger, "job epoch", nullable=False),
        sa.Column("outputs", sa.JSON, nullable=False),
    )
    op.create_index("ismstream_job_blocks_job", "ismstream_job_blocks", ["job", "block"])
