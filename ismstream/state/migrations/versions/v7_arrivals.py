"""The files that have arrived in a watched directory, and whether a problem lies in the rows."""

import sqlalchemy as sa
from alembic import op

revision = "7"
down_revision = "6"


def upgrade() -> None:
    op.add_column("ismstream_problems", sa.Column("blames_rows", sa.Boolean))
    op.create_table(
        "ismstream_arrivals",
        sa.Column("job", sa.BigInteger, primary_key=True),
        sa.Column("task", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("modified", sa.Double),
        sa.Column("marked", sa.Double),
        sa.Column("digest", sa.Text),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("is_present", "is_repeat", "is_dismissed")),
        sa.Column("arrived_at", sa.Double, nullable=False),
    )
    for column in ("name", "is_present", "arrived_at"):
        op.create_index(f"ismstream_arrivals_{column}", "ismstream_arrivals", ["task", column])
