"""The contract that every kind of target fills."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from ismstream.config.service import is_sink
from ismstream.model.block import Block
from ismstream.model.errors import Superseded
from ismstream.model.handlers import Period
from ismstream.model.parameters import Parameters
from ismstream.model.routed import Routed
from ismstream.sinks.bad_rows import BadRows, DeadLetterNote, DeadLetterStore
from ismstream.state.records import Entry


class BlockMark(NamedTuple):
    """What a block leaves in a checkpoint."""

    serial: int | None  # None for a block that does not move the serial
    bounds: str


@dataclass(frozen=True)
class Checkpoint:
    """How far a sink's rows are in its target. It is stored in the transaction that writes them."""

    task: str
    block: int = 0  # This block and all before it are applied.
    serial: int | None = None
    bounds: str = ""
    epoch: int = 0  # Raised by each recovery, which shuts out whoever worked under the old one.
    decided_by: int = 0  # The epoch in which `block` was committed.
    ahead: Mapping[int, BlockMark] = field(default_factory=dict)  # Later blocks, applied without an order.
    letters: tuple[str, ...] = ()  # Tokens of dead letters that the state database may not have confirmed yet.

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Checkpoint":
        ahead = {int(number): BlockMark(*mark) for number, mark in stored["ahead"].items()}
        return cls(**{**stored, "ahead": ahead, "letters": tuple(stored["letters"])})

    def has(self, number: int) -> bool:
        return number <= self.block or number in self.ahead

    def adding(self, number: int, mark: BlockMark) -> "Checkpoint":
        ahead, moved = {**self.ahead, number: mark}, self
        while (next_mark := ahead.pop(moved.block + 1, None)) is not None:
            serial = moved.serial if next_mark.serial is None else next_mark.serial
            moved = replace(moved, block=moved.block + 1, serial=serial, bounds=next_mark.bounds)
        return replace(moved, ahead=ahead, decided_by=self.epoch)

    def noting(self, token: str) -> "Checkpoint":
        return replace(self, letters=(*self.letters, token))


Checkpoints = dict[str, Checkpoint]  # by sink


def tokens_in(checkpoints: Checkpoints) -> set[str]:
    return {token for checkpoint in checkpoints.values() for token in checkpoint.letters}


@dataclass(frozen=True)
class Delivery:
    """A block on its way to the sinks that lack it."""

    entry: Entry
    mark: BlockMark
    sinks: frozenset[str]  # with the checkpoints of post tasks
    block: Block | None  # None if it was given up
    routed: Routed
    bad_rows: BadRows
    confirmed: frozenset[str] = frozenset()  # tokens that the checkpoints need not keep
    job: Period | None = None
    earlier: tuple[tuple[int, BlockMark], ...] = ()  # the blocks before it whose rows it holds too

    @property
    def number(self) -> int:
        return self.entry.number

    @property
    def period(self) -> Period:
        assert self.block is not None
        return self.job or Period(self.block.service, self.block.date, self.block.period)

    def reject(self, sink: str, place: str, reasons: Mapping[int, object]) -> None:
        """Reject some of a sink's rows, by their index among that sink's."""
        positions = self.routed.positions(sink) if reasons else ()
        for row in sorted(reasons):
            self.bad_rows.add(positions[row], sink, str(reasons[row]), place)

    def count(self, sink: str) -> int:
        """How many rows the sink gets."""
        left_out = self.bad_rows.left_out_of(sink)
        if left_out and sink in self.routed.routes:
            return sum(position not in left_out for position in self.routed.positions(sink))
        return self.routed.count(sink)


def make_delivery(entry: Entry, block: Block | None, sinks: frozenset[str], dead_letters: DeadLetterStore) -> Delivery:
    routed = Routed.read(block.body if block else b"")
    mark = BlockMark(entry.last_serial if entry.is_move or (block and entry.late is None) else None, entry.bounds)
    bad_rows = BadRows(dead_letters, block, routed, frozenset(filter(is_sink, sinks)))
    return Delivery(entry, mark, sinks, block, routed, bad_rows, dead_letters.confirmed)


class Target(ABC):
    """One place that commits, with the sinks of one service that write to it.

    A transaction is `begin`, then `claim` and `stage` in either order, then `commit`, with `prepare`
    before it if `begin` was given an id. Any call may block for as long as the system's timeout. After
    an error only `abort` may follow, and an error from `commit` does not mean that nothing was committed.
    """

    follows: ClassVar[bool] = False  # It takes a block after the decision, and may be behind the others.
    holds_locks: ClassVar[bool] = True  # A transaction that has staged rows can hold up another.

    def __init__(self, name: str, sinks: Collection[str]) -> None:
        self.name = name
        self.sinks = tuple(sinks)

    @property
    def single_writer(self) -> bool:
        """Whether an open transaction keeps every other one out."""
        return False

    def check(self) -> None:  # noqa: B027
        """Raise Misconfigured for what would refuse every block."""

    def close(self) -> None:  # noqa: B027
        """Let go of what it keeps between transactions."""

    def complete_decided(self) -> None:  # noqa: B027
        """Complete a block that is committed but not yet whole. It shuts out no worker."""

    def preload(self, rendered: Any) -> None:  # noqa: B027
        """Do the slow part of `stage` that needs no transaction. `abort` undoes it."""

    def outputs(self, rendered: Any) -> dict[str, Parameters]:
        """For post tasks: the file or table to which each sink's rows are staged."""
        return {}

    def advanced(self, found: Checkpoints, delivery: Delivery, epoch: int, ordered: bool) -> Checkpoints:
        """What `claim` stores, given the checkpoints that it found."""
        claimed = {}
        for sink in (sink for sink in self.sinks if sink in delivery.sinks):
            checkpoint = found.get(sink)
            if checkpoint is None or checkpoint.epoch != epoch:
                raise Superseded(f"another worker has taken over the target {self.name}")
            for number, mark in (*delivery.earlier, (delivery.number, delivery.mark)):
                if checkpoint.has(number) or (ordered and checkpoint.block != number - 1):
                    raise Superseded(f"the target {self.name} is at block {checkpoint.block}", block=number)
                checkpoint = checkpoint.adding(number, mark)
            letters = tuple(token for token in checkpoint.letters if token not in delivery.confirmed)
            claimed[sink] = replace(checkpoint, letters=letters)
        return claimed

    @abstractmethod
    def cannot_prepare(self) -> str | None:
        """Why this target can only be the decider, or None."""

    @abstractmethod
    def checkpoints(self) -> Checkpoints:
        """The committed checkpoints of the service, former sinks' too. Waits for no lock."""

    @abstractmethod
    def join(self, sink: str, checkpoint: Checkpoint) -> None:
        """Store a sink's first checkpoint, unless it has one."""

    @abstractmethod
    def rename(self, former: str, sink: str) -> None:
        """Hand a checkpoint to another name, in place of any that this name had."""

    @abstractmethod
    def fence(self, at_least: int) -> Checkpoints:
        """Raise the epoch and read the checkpoints, after any transaction that holds them has ended."""

    @abstractmethod
    def render(self, delivery: Delivery) -> Any:
        """Bring the rows into the target's form, outside any transaction. Rejects those that do not fit."""

    @abstractmethod
    def begin(self, xid: str | None) -> None: ...

    @abstractmethod
    def claim(self, delivery: Delivery, epoch: int, *, ordered: bool = True) -> Checkpoints:
        """Add the block to the checkpoints. Raises Superseded for another epoch, or a block that is not due."""

    @abstractmethod
    def stage(self, rendered: Any, *, find_bad_rows: bool = True) -> None:
        """Write the rows that are not rejected. With `find_bad_rows`, reject those that fail."""

    @abstractmethod
    def restage(self, rendered: Any) -> bool:
        """Stage anew if a row that was written has been rejected since. Returns whether it did."""

    @abstractmethod
    def note(self, rendered: Any, letter_note: DeadLetterNote) -> Checkpoints:
        """Put the token of the block's dead letters into the claimed checkpoints."""

    @abstractmethod
    def prepare(self) -> None:
        """After this the transaction survives any crash, until `commit`, `abort` or `recover`."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Undo the transaction, prepared or not. Does nothing without one."""

    @abstractmethod
    def release(self) -> None:
        """Let go of the transaction as a crash would: if it is prepared, it stays in doubt."""

    @abstractmethod
    def in_doubt(self) -> list[str]:
        """The ids of the prepared transactions, which may include other programs'."""

    @abstractmethod
    def recover(self, xid: str, *, commit: bool) -> None:
        """Settle a transaction in doubt. It is settled only once `in_doubt` no longer lists it."""


def staged_outputs(delivery: Delivery, rendered: Mapping[Target, Any], sinks: Iterable[str]) -> dict[str, Parameters]:
    """Each sink's file or table, and how many rows it gets."""
    places = {sink: one for target, own in rendered.items() for sink, one in target.outputs(own).items()}
    return {sink: {**places.get(sink, {}), "DATA_COUNT": delivery.count(sink)} for sink in sinks}
