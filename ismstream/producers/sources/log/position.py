"""How far a log has been read, and what is known about its tables at that place."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ismstream.databases.postgresql.log.slot import Timeline
from ismstream.databases.postgresql.log.stream import Place
from ismstream.databases.postgresql.log.tables import LogTable
from ismstream.model.table_changes import TableInfo


@dataclass(frozen=True)
class Offset:
    """It is stored with every block."""

    version: int = 0  # of the schema history; 0 before the service is set up
    lsn: int = 0  # 0 until there is a slot
    change_lsn: int = 0  # of the last change that is delivered of a transaction which is split
    splits: int = 0  # how many have been
    # The LSN, time and id of the last transaction on a followed table, or the LSN of a later snapshot. A restored
    # source has other transactions between that and `lsn`.
    last: list[int] | None = None
    # How far the first of the loads is: after a key, or at a piece of a table that has been staged.
    after: list[Any] | None = None
    staged: list[Any] | None = None
    loaded: int = 0

    @classmethod
    def of(cls, stored: dict[str, Any] | None) -> "Offset":
        return cls(**stored or {})

    @property
    def place(self) -> Place:
        return Place(self.lsn, self.change_lsn)


class Load(NamedTuple):
    """A partition whose rows are still to be read."""

    table: int
    partition: int
    is_followed: bool = False  # The sinks have its rows, and get them again since their values have changed.


@dataclass(frozen=True)
class Known:
    """One version of the schema history."""

    system: str
    slot: str
    publication: str
    database: str
    default_schema: str
    timeline: Timeline
    made: tuple[str, ...]  # of "slot" and "publication", those that ismstream has made
    tables: tuple[LogTable, ...] = ()  # that are followed, each after those that it refers to
    loads: tuple[Load, ...] = ()
    # Tables that have changed in ways which the log does not hold: rows may be gone, or only values differ.
    to_replace: tuple[int, ...] = ()
    to_read_again: tuple[int, ...] = ()
    left: tuple[str, ...] = ()  # the tables that were followed once, and whose mirrors have rows
    gap: str | None = None  # why the log cannot be followed on, which a source that writes on would come to hide

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Known":
        own = {name: tuple(stored[name]) for name in ("made", "to_replace", "to_read_again", "left")}
        tables, loads = tuple(map(LogTable.from_json, stored["tables"])), tuple(Load(*one) for one in stored["loads"])
        return cls(**{**stored, **own, "timeline": Timeline(*stored["timeline"]), "tables": tables, "loads": loads})

    @cached_property
    def by_oid(self) -> dict[int, LogTable]:
        return {table.oid: table for table in self.tables}

    @cached_property
    def followed(self) -> dict[int, LogTable]:
        """For each partition that is loaded, its table."""
        waiting = {load.partition for load in self.loads if not load.is_followed}
        return {one.oid: table for table in self.tables for one in table.partitions if one.oid not in waiting}

    @property
    def needs_snapshot(self) -> bool:
        return bool(self.loads or self.to_replace or self.to_read_again)

    def info(self, table: LogTable) -> TableInfo:
        in_default = table.schema == self.default_schema
        return TableInfo(self.database, table.schema, table.name, in_default, table.key, table.is_full)
