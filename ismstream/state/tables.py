"""The state database's tables. A change here needs a migration and a new `VERSION`."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Date,
    Dialect,
    Double,
    Index,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

VERSION = "1"
VERSION_TABLE = "ismstream_version"


class Serial(TypeDecorator[int]):
    """Kept as text, because a serial may exceed 64 bits."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: int | None, dialect: Dialect) -> str | None:
        return None if value is None else str(value)

    def process_result_value(self, value: Any, dialect: Dialect) -> int | None:
        return None if value is None else int(value)


def _count(name: str) -> Column[int]:
    return Column(name, BigInteger, nullable=False, default=0)


metadata = MetaData()

tasks = Table(
    "ismstream_tasks",
    metadata,
    Column("id", Text, primary_key=True),
    Column("project", Text, nullable=False),
    Column("service", Text, nullable=False),
    Column("origin", Text),
    Column("position", JSON),
    _count("last_block"),
    _count("published"),
    _count("generation"),
    Column("resend_from", BigInteger),
    Column("resend_next", BigInteger),
    Column("resend_mode", Text),
    Column("owner", Text),
    Column("lease_until", Double, nullable=False, default=0),
    Column("plan", JSON),
    Column("catch_up", Boolean, nullable=False, default=False),
    _count("revision"),
    Column("idle_at", Double),
    Column("unread", BigInteger),
    Column("waiting", Text),
    Column("waiting_since", Double),
    _count("late_rows"),
    _count("end_markers"),
    UniqueConstraint("project", "service"),
)

ledger = Table(
    "ismstream_ledger",
    metadata,
    Column("task", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    _count("generation"),
    _count("period"),
    Column("date", Date, nullable=False),
    Column("table", Text),
    Column("after", Serial, nullable=False),
    Column("upto", Serial, nullable=False),
    Column("first_serial", Serial),
    Column("last_serial", Serial),
    _count("row_count"),
    Column("digest", Text, nullable=False),
    Column("fetched_at", Double, nullable=False),
    Column("end_reached", Boolean, nullable=False),
    Column("void", Boolean, nullable=False),
    Column("late", JSON),
    Column("gaps", LargeBinary),
    Column("found", JSON),
    Column("recheck_at", Double),
    Index("ismstream_ledger_recheck", "task", "recheck_at"),
)

progress = Table(
    "ismstream_progress",
    metadata,
    Column("task", Text, primary_key=True),
    Column("sink", Text, primary_key=True),
    _count("block"),
    Column("serial", Serial),
    _count("rows"),
    _count("unmatched"),
    Column("seen_at", Double),
    Column("former", Text),
)

problems = Table(
    "ismstream_problems",
    metadata,
    Column("task", Text, primary_key=True),
    Column("origin", Text, primary_key=True),
    Column("failed", Boolean, nullable=False),
    Column("message", Text, nullable=False),
    Column("block", BigInteger),
    Column("since", Double, nullable=False),
)
