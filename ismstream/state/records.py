"""What the state database holds, as values."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Literal

from ismstream.model.block import Block
from ismstream.state.migrations.positions import with_offset

# Where a problem arises. A lane of sinks has an origin of its own, `lane_origin`.
CONFIG, SOURCE, MAPPING, PAUSE = "config", "source", "mapping", "pause"
Mode = Literal["running", "pausing", "paused", "aborted"]
ResendMode = Literal["topic", "source", "accept"]
DeadLetterState = Literal["unconfirmed", "kept", "wanted", "replayed", "discarded"]
Gap = tuple[int, int | None]  # The lowest and highest missing serial; None is open-ended.
Plan = list[tuple[str, list[str]]]  # Each target's system and sinks, the decider first.


JobState = Literal["queued", "running", "stopping", "succeeded", "failed", "cancelled"]
ACTIVE = ("running", "stopping")
OPEN = ("queued", *ACTIVE)
DELIVERED = "delivered"  # a job's step, which has the time at which all rows had arrived
RETRYABLE = ("failed", "cancelled")


def lane_origin(sinks: Iterable[str]) -> str:
    return "sink " + ",".join(sorted(sinks))


def sinks_of(origin: str) -> list[str]:
    return origin.removeprefix("sink ").split(",") if origin.startswith("sink ") else []


@dataclass(frozen=True)
class Position:
    """How far a source has been read. Checkpoints, `status` and task control go by the first three fields."""

    period: int  # 1, and one more after each reset; for a job, its number
    date: date
    serial: int
    offset: Any = None  # Any JSON value that the source needs besides. Nothing else reads it.

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "date": self.date.isoformat()}

    def as_stored(self) -> "Position":
        """A copy that is equal to what is read back, and that no source can change in place."""
        return replace(self, offset=json.loads(json.dumps(self.offset)))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Position":
        if "offset" not in stored:  # The first release writes on after a migration, until it is stopped.
            stored = with_offset(stored)
        return cls(stored["period"], date.fromisoformat(stored["date"]), stored["serial"], stored["offset"])


@dataclass(frozen=True)
class Entry:
    """A block in the ledger: enough to read the same rows again."""

    number: int
    generation: int  # A copy of an earlier generation is out of date.
    period: int
    date: date
    table: str | None
    after: int
    upto: int
    first_serial: int | None
    last_serial: int | None
    row_count: int
    digest: str
    fetched_at: float
    end_reached: bool = False
    void: bool = False
    late: list[int] | None = None  # The serials of a block of rows that turned up behind the position.
    gaps: list[Gap] = field(default_factory=list)  # The serials that were missing when it was read.
    found: list[int] = field(default_factory=list)  # Those of them that a late block has delivered since.
    recheck_at: float | None = None
    replay_for: list[str] | None = None  # The sinks, if its rows are dead letters or of a backfill.
    job_order: int = 0  # Its number on its date, given by the ledger. 0 if it neither has rows nor ends a period.
    offsets: list[Any] | None = None  # The source's offsets before and after it, if the serials do not suffice.
    # For a backfill's block: its `id`. From a serial source also the destination at which it `covers` its range,
    # whether it `overwrites` rows, and the `keys` whose rows it puts right.
    backfill: dict[str, Any] | None = None

    @property
    def serials(self) -> str:
        if self.first_serial is None:
            return "no serials"
        one = self.first_serial == self.last_serial
        return f"serial {self.first_serial}" if one else f"serials {self.first_serial} to {self.last_serial}"

    @property
    def is_move(self) -> bool:
        """Whether it only records that an operator has moved the position."""
        return self.void and not self.row_count and not self.end_reached and self.last_serial is not None

    @property
    def bounds(self) -> str:
        """Kept in the checkpoint, where it shows up a ledger that was restored from a backup or copied."""
        return f"{self.period}:{self.after}:{self.upto}@{self.fetched_at!r}"

    def is_marked_by(self, bounds: str) -> bool:
        """A checkpoint of format 1 lacks the time."""
        return bounds in ("", self.bounds, self.bounds.partition("@")[0])


def content_of(block: Block | Entry) -> tuple[int, int, str]:
    """What a copy must share with its entry. Across a restore, two jobs can send the same rows under one number."""
    return block.number, block.period, block.digest


def is_current(block: Block, entry: Entry) -> bool:
    """Whether a sink may apply this copy: it holds what the ledger says, and no resend has outdated it."""
    return content_of(block) == content_of(entry) and block.generation >= entry.generation


@dataclass(frozen=True)
class Advance:
    """Where a backfill stands after a step. It is stored in one transaction with the step's block."""

    id: str
    part: int
    cursor: Any
    rows: int


@dataclass(frozen=True)
class Progress:
    """A sink's checkpoint as last reported. The target's own is the truth."""

    block: int
    serial: int | None
    rows: int = 0
    unmatched: int = 0
    seen_at: float | None = None  # None until it has found or made its checkpoint in the target.
    former: str | None = None  # The name that it had before.
    joined_after: int = 0  # The last block from before the sink was added.
    rate: float | None = None  # rows a second, lately
    destination: str | None = None  # by which it is known again under another name
    lacks_history: bool | None = None  # until a backfill has brought it


@dataclass(frozen=True)
class DeadLetter:
    block: int
    period: int
    date: date
    table: str | None
    serial_column: str
    serial: int
    sink: str  # The one that refused the row.
    sinks: list[str]  # All that were committed without it.
    reason: str
    row: bytes
    failed_at: float
    fate: DeadLetterState = "unconfirmed"
    replay: int | None = None  # The block that sends it again.
    id: int = 0


@dataclass(frozen=True)
class Problem:
    failed: bool  # Else it is being retried.
    message: str
    block: int | None
    since: float
    blames_rows: bool = False
    sinks: list[str] | None = None  # at which it has arisen, where that is known


@dataclass(frozen=True)
class Lease:
    """Which producer may add blocks to a task, and until when by the state database's clock."""

    owner: str | None
    until: float


@dataclass(frozen=True)
class Resend:
    """The latest request to send recorded blocks again."""

    generation: int
    first: int | None
    next: int | None  # None once it has passed the last block
    mode: ResendMode | None


@dataclass(frozen=True)
class TableLoad:
    """A table that is being loaded, or waits for that."""

    table: str
    rows: int  # read so far
    estimate: int | None = None  # of all, by the source's statistics


@dataclass(frozen=True)
class TableCount:
    table: str
    rows: int  # changes that were read, a load's rows among them
    under_way: int = 0  # those of them that some sink lacks
    read_at: int | None = None  # when the last was read


@dataclass(frozen=True)
class LogReport:
    """What a log source last measured."""

    slot: str
    held_bytes: int | None = None  # of the log, which the source keeps for this service
    margin_bytes: int | None = None  # that may be written before the source gives the slot up
    unread_bytes: int = 0
    behind_since: float | None = None  # when the last transaction that was read had committed, if more wait
    tables: int = 0
    loading: list[TableLoad] = field(default_factory=list)
    split_transactions: int = 0
    expires_at: int | None = None  # when the source may purge the oldest of its log that is still unread
    counts: list[TableCount] = field(default_factory=list)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "LogReport":
        counts = [TableCount(**count) for count in stored.get("counts", ())]
        return cls(**{**stored, "loading": [TableLoad(**load) for load in stored["loading"]], "counts": counts})


@dataclass(frozen=True)
class Backlog:
    """The rows that the source still holds."""

    rows: int | None = None  # None while unknown
    since: float | None = None  # when the oldest of them was first seen
    is_estimate: bool = False


@dataclass(frozen=True)
class SourceReport:
    """What the producer last said about the source."""

    idle_at: float | None  # when all that there was to deliver was in the ledger
    backlog: Backlog
    waiting: str | None
    waiting_since: float | None
    late_rows: int
    end_markers: int
    log: LogReport | None = None


@dataclass(frozen=True)
class Pause:
    move: dict[str, Any] | None  # the change of position that is made once no block is in doubt
    settled_block: int | None  # the last block that any sink has, while the task is paused

    @property
    def waiting_change(self) -> str | None:
        return (self.move and ("abort" if self.move["then"] == "aborted" else "reset")) or None


@dataclass(frozen=True)
class CommitPlan:
    """How the sinks last committed, which a recovery needs even if the configuration has changed since."""

    targets: Plan | None
    catch_up: bool  # Sinks that are behind the others may take their blocks alone.


@dataclass(frozen=True)
class Due:
    """Work that waits besides the source's new rows."""

    replay: bool  # of dead letters
    post_tasks_from: int | None  # the first block whose post tasks are still to run
    jobs: bool
    backfill: bool = False


@dataclass(frozen=True)
class Task:
    """A service's running state, as read from the state database at one moment. Any thread may share it."""

    id: str
    project: str
    service: str
    identity: dict[str, Any] | None  # see `identity.py`
    origin: str | None  # The settings from which the first position was taken.
    position: Position | None
    last_block: int
    published: int
    revision: int  # Raised by an operator's command; workers then read the configuration again.
    mode: Mode
    now: float  # by the state database's clock
    lease: Lease
    resend: Resend
    source: SourceReport
    pause: Pause
    plan: CommitPlan
    due: Due
    sinks: dict[str, Progress]
    problems: dict[str, Problem]

    @property
    def has_work(self) -> bool:
        """For its producer, besides the source's new rows."""
        return self.due.jobs or self.due.replay or self.due.backfill or self.resend.next is not None

    @property
    def stuck_block(self) -> int | None:
        """The one on which the service has stopped."""
        return min((one.block for one in self.problems.values() if one.failed and one.block), default=None)

    def has_failed(self, *origins: str) -> bool:
        return any(origin in self.problems and self.problems[origin].failed for origin in origins)

    def can_map(self, number: int) -> bool:
        """After a failed mapping, the processor drops that block and all later ones."""
        return not self.has_failed(MAPPING) or number < (self.problems[MAPPING].block or 0)

    def applied(self, sinks: Iterable[str]) -> list[int]:
        """The last block of each of these sinks; 0 for one that has not started."""
        return [self.sinks[sink].block if sink in self.sinks else 0 for sink in sinks]
