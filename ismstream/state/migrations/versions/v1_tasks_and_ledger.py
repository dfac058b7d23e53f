"""Tasks, the ledger, sinks' progress, problems, dead letters, file sinks and the outbox of post tasks."""

import sqlalchemy as sa
from alembic import op

from ismstream.state.migrations.columns import columns

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "ismstream_tasks",
        sa.Column("id", sa.Text, primary_key=True),
        *columns(sa.Text, "project service", nullable=False),
        *columns(sa.Text, "origin resend_mode owner waiting"),
        *columns(sa.JSON, "position plan"),
        *columns(sa.BigInteger, "last_block published generation revision late_rows end_markers", nullable=False),
        *columns(sa.BigInteger, "resend_from resend_next unread"),
        *columns(sa.Double, "idle_at waiting_since"),
        sa.Column("lease_until", sa.Double, nullable=False),
        *columns(sa.Boolean, "catch_up replay_wanted", nullable=False),
        sa.UniqueConstraint("project", "service"),
    )
    op.create_table(
        "ismstream_ledger",
        sa.Column("task", sa.Text, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        *columns(sa.BigInteger, "generation period row_count job_order", nullable=False),
        sa.Column("date", sa.Date, nullable=False),
        *columns(sa.Text, "after upto digest", nullable=False),
        *columns(sa.Text, "table first_serial last_serial"),
        sa.Column("fetched_at", sa.Double, nullable=False),
        *columns(sa.Boolean, "end_reached void", nullable=False),
        *columns(sa.JSON, "late found replay_for"),
        sa.Column("gaps", sa.LargeBinary),
        sa.Column("recheck_at", sa.Double),
    )
    op.create_index("ismstream_ledger_recheck", "ismstream_ledger", ["task", "recheck_at"])
    op.create_table(
        "ismstream_progress",
        *columns(sa.Text, "task sink", primary_key=True),
        *columns(sa.BigInteger, "block rows unmatched joined_after", nullable=False),
        *columns(sa.Text, "serial former"),
        sa.Column("seen_at", sa.Double),
    )
    op.create_table(
        "ismstream_problems",
        *columns(sa.Text, "task origin", primary_key=True),
        sa.Column("failed", sa.Boolean, nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.Column("block", sa.BigInteger),
        sa.Column("since", sa.Double, nullable=False),
    )
    op.create_table(
        "ismstream_letters",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *columns(sa.Text, "task token serial_column serial sink reason fate", nullable=False),
        *columns(sa.BigInteger, "block period", nullable=False),
        sa.Column("date", sa.Date, nullable=False),
        sa.Column("table", sa.Text),
        sa.Column("sinks", sa.JSON, nullable=False),
        sa.Column("row", sa.LargeBinary, nullable=False),
        sa.Column("failed_at", sa.Double, nullable=False),
        sa.Column("replay", sa.BigInteger),
    )
    op.create_index("ismstream_letters_fate", "ismstream_letters", ["task", "fate", "id"])
    op.create_index("ismstream_letters_block", "ismstream_letters", ["task", "block"])
    op.create_index("ismstream_letters_replay", "ismstream_letters", ["task", "replay"])
    op.create_table(
        "ismstream_job_orders",
        sa.Column("task", sa.Text, primary_key=True),
        sa.Column("date", sa.Date, primary_key=True),
        sa.Column("last", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "ismstream_file_sinks",
        *columns(sa.Text, "task sink", primary_key=True),
        sa.Column("checkpoint", sa.JSON, nullable=False),
        sa.Column("held", sa.JSON),
        sa.Column("data", sa.LargeBinary),
    )
    op.create_table(
        "ismstream_temp_files",
        *columns(sa.Text, "task sink path", primary_key=True),
        sa.Column("server", sa.Text, nullable=False),
        sa.Column("block", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "ismstream_outbox",
        sa.Column("task", sa.Text, primary_key=True),
        sa.Column("block", sa.BigInteger, primary_key=True),
        sa.Column("lane", sa.Text, primary_key=True),
        *columns(sa.JSON, "job done", nullable=False),
    )
