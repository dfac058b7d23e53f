"""Task control, the audit trail, and what lag and rate are told by."""

import sqlalchemy as sa
from alembic import op

from ismstream.state.migrations.columns import columns

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.add_column("ismstream_tasks", sa.Column("mode", sa.Text, nullable=False, server_default="running"))
    op.add_column("ismstream_tasks", sa.Column("move", sa.JSON))
    op.add_column("ismstream_tasks", sa.Column("settled_block", sa.BigInteger))
    op.add_column("ismstream_tasks", sa.Column("unread_since", sa.Double))
    op.add_column("ismstream_tasks", sa.Column("unread_is_estimate", sa.Boolean))
    op.add_column("ismstream_progress", sa.Column("rate", sa.Double))
    op.create_table(
        "ismstream_audit",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        *columns(sa.Text, "project caller service action detail", nullable=False),
    )
    op.create_index("ismstream_audit_project", "ismstream_audit", ["project", "id"])
