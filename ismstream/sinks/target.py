"""The contract that every kind of target fills."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ismstream.block import Block, Routed


class Mark(NamedTuple):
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
    ahead: Mapping[int, Mark] = field(default_factory=dict)  # Later blocks, applied without an order.

    def has(self, number: int) -> bool:
        return number <= self.block or number in self.ahead

    def adding(self, number: int, mark: Mark) -> "Checkpoint":
        ahead, moved = {**self.ahead, number: mark}, self
        while (next_mark := ahead.pop(moved.block + 1, None)) is not None:
            serial = moved.serial if next_mark.serial is None else next_mark.serial
            moved = replace(moved, block=moved.block + 1, serial=serial, bounds=next_mark.bounds)
        return replace(moved, ahead=ahead, decided_by=self.epoch)


Checkpoints = dict[str, Checkpoint]  # by sink


@dataclass(frozen=True)
class Parcel:
    """A block on its way to the sinks that lack it."""

    number: int
    mark: Mark
    sinks: frozenset[str]
    block: Block | None  # None if it was given up
    routed: Routed


class Target(ABC):
    """One place that commits, with the sinks of one service that write to it.

    A transaction is `begin`, then `claim` and `stage` in either order, then `commit`, with `prepare`
    before it if `begin` was given an id. Any call may block for as long as the system's timeout. After
    an error only `abort` may follow, and an error from `commit` does not mean that nothing was committed.
    """

    def __init__(self, name: str, sinks: Collection[str]) -> None:
        self.name = name
        self.sinks = tuple(sinks)

    @property
    def single_writer(self) -> bool:
        """Whether an open transaction keeps every other one out."""
        return False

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
    def render(self, parcel: Parcel) -> Any:
        """Bring the rows into the target's form, outside any transaction."""

    @abstractmethod
    def begin(self, xid: str | None) -> None: ...

    @abstractmethod
    def claim(self, parcel: Parcel, epoch: int, *, ordered: bool = True) -> Checkpoints:
        """Add the block to the checkpoints. Raises Superseded for another epoch, or a block that is not due."""

    @abstractmethod
    def stage(self, rendered: Any) -> None:
        """Write the rows, unseen until the commit."""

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
