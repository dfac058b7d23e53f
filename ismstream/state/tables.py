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
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

VERSION = "9"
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
    Column("replay_wanted", Boolean, nullable=False, default=False),
    Column("mode", Text, nullable=False, server_default="running"),
    Column("move", JSON(none_as_null=True)),
    Column("settled_block", BigInteger),
    Column("unread_since", Double),
    Column("unread_is_estimate", Boolean),
    Column("identity", JSON(none_as_null=True)),
    Column("log_report", JSON(none_as_null=True)),
    Column("verify_began", Double),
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
    Column("late", JSON(none_as_null=True)),
    Column("gaps", LargeBinary),
    Column("found", JSON),
    Column("recheck_at", Double),
    Column("replay_for", JSON(none_as_null=True)),
    _count("job_order"),
    Column("offsets", JSON(none_as_null=True)),
    Column("backfill", JSON(none_as_null=True)),
    Index("ismstream_ledger_recheck", "task", "recheck_at"),
    Index("ismstream_ledger_period", "task", "period", "number"),
)

schema_history = Table(
    "ismstream_schema_history",
    metadata,
    Column("task", Text, primary_key=True),
    Column("version", BigInteger, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

job_orders = Table(
    "ismstream_job_orders",
    metadata,
    Column("task", Text, primary_key=True),
    Column("date", Date, primary_key=True),
    _count("last"),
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
    _count("joined_after"),
    Column("rate", Double),
    Column("destination", Text),
    Column("lacks_history", Boolean),
)

removed_sinks = Table(
    "ismstream_removed_sinks",
    metadata,
    Column("task", Text, primary_key=True),
    Column("sink", Text, primary_key=True),
    Column("destination", Text),
    _count("block"),
    _count("joined_after"),
    Column("lacks_history", Boolean),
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
    Column("blames_rows", Boolean),
    Column("sinks", JSON(none_as_null=True)),
)

letters = Table(
    "ismstream_letters",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("task", Text, nullable=False),
    Column("token", Text, nullable=False),
    _count("block"),
    _count("period"),
    Column("date", Date, nullable=False),
    Column("table", Text),
    Column("serial_column", Text, nullable=False),
    Column("serial", Serial, nullable=False),
    Column("sink", Text, nullable=False),
    Column("sinks", JSON, nullable=False),
    Column("reason", Text, nullable=False),
    Column("row", LargeBinary, nullable=False),
    Column("failed_at", Double, nullable=False),
    Column("fate", Text, nullable=False),
    Column("replay", BigInteger),
    Index("ismstream_letters_fate", "task", "fate", "id"),
    Index("ismstream_letters_block", "task", "block"),
    Index("ismstream_letters_replay", "task", "replay"),
)

file_sinks = Table(
    "ismstream_file_sinks",
    metadata,
    Column("task", Text, primary_key=True),
    Column("sink", Text, primary_key=True),
    Column("checkpoint", JSON, nullable=False),
    Column("held", JSON(none_as_null=True)),
    Column("data", LargeBinary),
    Column("appended", JSON(none_as_null=True)),
)

temp_files = Table(
    "ismstream_temp_files",
    metadata,
    Column("task", Text, primary_key=True),
    Column("sink", Text, primary_key=True),
    Column("path", Text, primary_key=True),
    Column("server", Text, nullable=False),
    _count("block"),
)

outbox = Table(
    "ismstream_outbox",
    metadata,
    Column("task", Text, primary_key=True),
    Column("block", BigInteger, primary_key=True),
    Column("lane", Text, primary_key=True),
    Column("job", JSON, nullable=False),
    Column("done", JSON, nullable=False),
)

jobs = Table(
    "ismstream_jobs",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("project", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("service", Text, nullable=False),
    Column("task", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("outcome", Text),
    Column("error", Text),
    Column("request", JSON, nullable=False),
    Column("counts", JSON, nullable=False),
    Column("history", JSON, nullable=False),
    _count("attempts"),
    Column("accepts_changes", Boolean, nullable=False, default=False),
    Column("expired", Boolean, nullable=False, default=False),
    Column("requested_at", Double, nullable=False),
    Column("started_at", Double),
    Column("ended_at", Double),
    UniqueConstraint("project", "id"),
    Index("ismstream_jobs_state", "task", "state", "number"),
)

arrivals = Table(
    "ismstream_arrivals",
    metadata,
    Column("job", BigInteger, primary_key=True),
    Column("task", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("modified", Double),
    Column("marked", Double),
    Column("digest", Text),
    *(Column(name, Boolean, nullable=False) for name in ("is_present", "is_repeat", "is_dismissed")),
    Column("arrived_at", Double, nullable=False),
    *(Index(f"ismstream_arrivals_{column}", "task", column) for column in ("name", "is_present", "arrived_at")),
)

job_steps = Table(
    "ismstream_job_steps",
    metadata,
    Column("job", BigInteger, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", JSON),
)

job_blocks = Table(
    "ismstream_job_blocks",
    metadata,
    Column("task", Text, primary_key=True),
    Column("block", BigInteger, primary_key=True),
    _count("job"),
    _count("epoch"),
    Column("outputs", JSON, nullable=False),
    Index("ismstream_job_blocks_job", "job", "block"),
)

audit = Table(
    "ismstream_audit",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("project", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("caller", Text, nullable=False),
    Column("service", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("detail", Text, nullable=False),
    Index("ismstream_audit_project", "project", "id"),
)

backfills = Table(
    "ismstream_backfills",
    metadata,
    Column("id", Text, primary_key=True),
    Column("task", Text, nullable=False),
    Column("state", Text, nullable=False),
    *(Column(name, JSON(none_as_null=True)) for name in ("plan", "cursor")),
    *map(_count, ("part", "rows", "first_block", "last_block")),
    Column("error", Text),
    Column("planned_at", Double, nullable=False),
    Column("started_at", Double),
    Column("ended_at", Double),
    Index("ismstream_backfills_state", "task", "state"),
)

backfill_keys = Table(
    "ismstream_backfill_keys",
    metadata,
    Column("backfill", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("task", Text, nullable=False),
    Column("content", LargeBinary, nullable=False),
)

verifications = Table(
    "ismstream_verifications",
    metadata,
    Column("task", Text, primary_key=True),
    Column("sink", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("summary", Text, nullable=False),
    _count("differences"),
)

ended_sessions = Table(
    "ismstream_ended_sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("expires", Double, nullable=False),
)
