"""The contract that every kind of source fills. The producer loop does the rest: ledger, Kafka and resends."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.config.service import Service
from ismstream.databases.pool import Databases
from ismstream.kafka.cluster import Cluster
from ismstream.model.changes import in_order
from ismstream.model.clock import Clock, wall_clock
from ismstream.model.errors import Diverged, IsmError, Superseded
from ismstream.model.findings import Notes
from ismstream.producers.privacy import Privacy
from ismstream.producers.row_set import ChangeSet, RowSet
from ismstream.state.records import DeadLetter, Entry, Gap, LogReport, Position, Task
from ismstream.state.store import State

BLOCK_BUDGET = 8 * 2**20  # bytes of rows


@dataclass(frozen=True)
class LeaseHolder:
    """The producer that has a task's lease."""

    state: State
    task: Task
    owner: str

    def check(self, position: Position) -> None:
        """Raises Superseded unless the task is still this producer's, and still at this position."""
        task = self.state.tasks.get(self.task.service)
        if task.lease.owner != self.owner or task.position != position:
            raise Superseded("another producer has taken the service")


@dataclass(frozen=True)
class SourceContext:
    """What a source is made with."""

    project: Project
    name: str  # of the service
    databases: Databases
    holder: LeaseHolder | None = None  # None for `check` and `preview`, under which a source must change nothing
    clock: Clock = wall_clock
    cluster: Cluster | None = None  # the project's, which a command may not know while it is local

    @property
    def service(self) -> Service:
        return self.project.services[self.name]

    @property
    def today(self) -> date:
        zone = self.service.source.timezone
        return datetime.fromtimestamp(self.clock(), ZoneInfo(zone) if zone else None).date()

    @property
    def budget(self) -> int:
        """The bytes of rows at which a block should end."""
        return min(BLOCK_BUDGET, self.service.message_limit // 5)


@dataclass(frozen=True)
class SourceTable:
    name: str | None
    columns: pa.Table  # without rows
    key: tuple[str, ...] = ()


@dataclass(frozen=True)
class NewBlock:
    """Rows for the next block, with the bounds to read them again by: the serials above `after` up to `upto`."""

    rows: RowSet | None
    period: int
    date: date
    table: str | None
    after: int
    upto: int
    offsets: list[object] | None = None  # before and after it, where the serials do not suffice
    gaps: Sequence[Gap] = ()  # serials within the bounds that had no row
    is_watched: bool = False  # The source will look into those gaps again.
    found_in: Entry | None = None  # the block in whose gaps these rows have turned up
    late: list[int] | None = None  # their serials
    withheld: int = 0  # end markers that were read and are not among the rows
    end_reached: bool = False
    can_reread: bool = True  # Else it counts only once Kafka has it.
    sinks: list[str] | None = None  # if it is not for all
    backfill: dict[str, Any] | None = None  # as in `Entry`


@dataclass(frozen=True)
class Fetch:
    """The answer to one poll. The position is stored with the block, or alone if there is none."""

    position: Position
    block: NewBlock | None = None
    again: bool = False  # There is more to do at once.
    waiting: str | None = None  # what the source waits for, for `status`
    held: bool = False  # Rows are held up by that, so the service is not idle.
    restarts: bool = False  # The serials of this period will come again, so its gaps mean nothing.
    is_replay: bool = False  # The block has what was asked for: dead letters, or a backfill's rows.
    kept: Mapping[int, str] = field(default_factory=dict)  # why each of these dead letters, by id, cannot be replayed
    refusal: IsmError | None = None  # why a part of the source is not read, while the rest is


@dataclass(frozen=True)
class Remaining:
    rows: int
    newest: tuple[int, int] | None = None  # the period and the serial of the last of them
    is_estimate: bool = False


class Source(ABC):
    """One service's way to read its source. One thread calls it, and makes a new one after any error.

    Raise `Unavailable` to be retried, and another `IsmError` to stop the service. No call may wait for ever.
    """

    def __init__(self, context: SourceContext) -> None:
        self.context = context
        self.privacy = Privacy(context.service.source)
        self.limit = context.service.source.fetch_count  # the rows wanted of the next fetch, which the loop sets
        self.is_awaited = False  # The run ends once all that the source has by now is delivered.

    def hidden(self, rows: RowSet, table: str | None) -> RowSet:
        """Without the plain values of private columns. Every block passes here, whether or not that is done by then."""
        if not self.privacy:
            return rows
        if isinstance(rows, ChangeSet):
            return replace(rows, by_table=self.privacy.hide_each(rows.by_table))
        if not rows.by_table:
            return replace(rows, rows=self.privacy.hide(rows.rows, table))
        tables = {name: self.privacy.hide(own, name) for name, own in rows.by_table.items()}
        return replace(rows, rows=in_order(list(tables), list(tables.values())), by_table=tables)

    @abstractmethod
    def tables(self) -> list[SourceTable]:
        """Which tables, columns and keys it has."""

    @abstractmethod
    def start(self) -> Position:
        """Where a new task begins."""

    @abstractmethod
    def fetch(self, position: Position) -> Fetch:
        """What comes after a position. If the producer dies before it has stored the answer, it asks again."""

    def reread(self, entry: Entry) -> RowSet | None:
        """The rows of a block that Kafka has lost. The loop compares them with the block's digest."""
        raise Diverged(
            "a sink lacks it, Kafka no longer has it, and the source cannot read it again",
            f"Give it up with `ismstream task skip {self.context.name} {entry.number}`, and then read the "
            f"rows anew with `ismstream backfill {self.context.name}`."
            if self.context.service.source.has_changes and self.context.service.source.reads_database
            else f"Give it up with `ismstream task skip {self.context.name} {entry.number}`.",
            block=entry.number,
        )

    def release(self, entry: Entry) -> None:  # noqa: B027
        """Every sink has committed all blocks up to this one, so the source may forget them. It may be told twice."""

    def release_all(self, position: Position) -> None:  # noqa: B027
        """Every sink has committed every block, and this position is stored. It may be beyond the last block."""

    def replay(self, position: Position, letters: Sequence[DeadLetter]) -> Fetch | None:
        """A step towards delivering dead letters. None leaves it to the loop, which sends their rows as they are."""
        return None

    def report(self, position: Position) -> LogReport | None:
        """What `status` shows of a log. It is asked for just before `remaining`."""
        return None

    def remaining(self, position: Position) -> Remaining | None:
        """How much is left after a position, if that can be told cheaply."""
        return None

    @property
    def start_settings(self) -> str:
        """While no block has been read, a task takes `start` again whenever this changes."""
        return ""

    def check(self, position: Position | None) -> list[tuple[str, Notes]]:
        """Findings for `ismstream check` beyond that `tables` works, each under its subject."""
        return []

    def close(self) -> None:  # noqa: B027
        """Let go of connections and files."""
