"""How far a log has been read, and what is known about its tables at that place."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ismstream.databases.log.positions import Timeline
from ismstream.databases.log.tables import LogTable
from ismstream.model.table_changes import TableInfo
from ismstream.producers.privacy import Privacy

Mark = Literal["to_replace", "to_read_again"]


@dataclass(frozen=True)
class Offset:
    """It is stored with every block."""

    version: int = 0  # of the schema history; 0 before the service is set up
    lsn: int = 0  # 0 until the log is followed
    change_lsn: int = 0  # how much is delivered of a transaction which is split
    splits: int = 0  # how many have been
    # PostgreSQL: the LSN, time and id of the last transaction on a followed table, or the LSN of a later snapshot.
    # A restored source has other transactions between that and `lsn`.
    last: list[int] | None = None
    gtids: str | None = None  # MySQL: those before `lsn`, which also hold on another server
    event: list[int] | None = None  # MySQL: the LSN, checksum and number of the last transaction's first event
    # How far the first of the loads is: after a key, or at a piece of a table that has been staged.
    after: list[Any] | None = None
    staged: list[Any] | None = None
    loaded: int = 0
    gaps: int = 0  # after which a backfill has taken a new position, whose LSNs may be lower

    @classmethod
    def of(cls, stored: dict[str, Any] | None, privacy: Privacy | None = None) -> "Offset":
        """Without `privacy`, `after` may stay sealed."""
        offset = cls(**stored or {})
        if privacy is not None and isinstance(sealed := (stored or {}).get("after"), str):
            return replace(offset, after=json.loads(privacy.unseal(sealed)))
        return offset

    def stored(self, privacy: Privacy) -> dict[str, Any]:
        return asdict(self) | ({"after": privacy.seal(json.dumps(self.after))} if privacy and self.after else {})

    @property
    def progress(self) -> "Offset":
        """Without what also moves while only other tables are written."""
        return replace(self, lsn=0, gtids=None, event=None)


class Load(NamedTuple):
    """A partition whose rows are still to be read."""

    table: int
    partition: int
    is_followed: bool = False  # The sinks have its rows, and get them again since their values have changed.


@dataclass(frozen=True)
class Known:
    """One version of the schema history."""

    system: str
    slot: str  # Only PostgreSQL has these two.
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
    is_altered: bool = False  # The log has shown DDL since the last snapshot.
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
        return bool(self.loads or self.to_replace or self.to_read_again or self.is_altered)

    def marking(self, table: LogTable, mark: Mark) -> "Known":
        marked = getattr(self, mark)
        return self if table.oid in marked else replace(self, **{mark: (*marked, table.oid)})  # type: ignore[arg-type]

    def info(self, table: LogTable) -> TableInfo:
        in_default = table.schema == self.default_schema
        return TableInfo(self.database, table.schema, table.name, in_default, table.key, table.is_full)
