"""What a task follows, where each sink writes, and how long its appended file is."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("ismstream_tasks", sa.Column("identity", sa.JSON))
    op.add_column("ismstream_progress", sa.Column("destination", sa.Text))
    op.add_column("ismstream_file_sinks", sa.Column("appended", sa.JSON))
