"""The contract that every kind of target fills. `simple.py` has a smaller one on top of it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.config.service import Service
from ismstream.databases.pool import Databases
from ismstream.kafka.cluster import Cluster
from ismstream.model.columns import Operation
from ismstream.model.errors import Misconfigured, Superseded
from ismstream.model.findings import Notes
from ismstream.model.handlers import Period
from ismstream.model.parameters import Parameters
from ismstream.model.routed import Routed
from ismstream.sinks.bad_rows import DeadLetterNote
from ismstream.sinks.checkpoint import Checkpoint, Checkpoints
from ismstream.sinks.delivery import Delivery
from ismstream.state.records import Task
from ismstream.state.store import State


@dataclass(frozen=True)
class TargetContext:
    """What a target is made with. `check` and `preview` have no cluster or state, and perhaps no task."""

    project: Project
    name: str  # of the service
    databases: Databases
    task: Task | None = None
    state: State | None = None
    cluster: Cluster | None = None

    @property
    def service(self) -> Service:
        return self.project.services[self.name]


@dataclass(frozen=True)
class Sample:
    """Source rows for `check` and `preview`. All is None where the source could not be read."""

    period: Period | None = None
    table: str | None = None  # of the source
    source: pa.Table | None = None
    mapped: pa.Table | None = None  # None also for a handler without rows to give it
    operations: Sequence[Operation] = ()


Previewed = tuple[str, pa.Table, Mapping[int, object]]  # the destination, the rows as written, and why some are not


class Target(ABC):
    """One place that commits, with the sinks of one service that write to it. One thread at a time calls it.

    A transaction is `begin`, then `claim` and `stage` in either order, then `commit`, with `prepare`
    before it if `begin` was given an id. Any call may block for as long as the system's timeout. After
    an error only `abort` may follow, and an error from `commit` does not mean that nothing was committed.
    """

    follows: ClassVar[bool] = False  # It takes a block after the decision, and may be behind the others.
    holds_locks: ClassVar[bool] = True  # A transaction that has staged rows can hold up another.

    def __init__(self, name: str, sinks: Collection[str]) -> None:
        self.name = name
        self.sinks = tuple(sinks)
        self._claimed: Checkpoints = {}

    # What every target writes

    @classmethod
    @abstractmethod
    def for_sinks(cls, context: TargetContext, sinks: Sequence[str]) -> "Sequence[Target]":
        """The targets of these sinks, which are all of this kind. It connects to nothing."""

    @abstractmethod
    def checkpoints(self) -> Checkpoints:
        """The committed checkpoints of the service, former sinks' too. Waits for no lock."""

    @abstractmethod
    def begin(self, xid: str | None) -> None: ...

    @abstractmethod
    def store_checkpoints(self, checkpoints: Checkpoints, forget: str | None = None) -> None:
        """In the open transaction. The commit must fail if another worker has stored one since `lock_checkpoints`."""

    @abstractmethod
    def stage(self, rendered: Any, *, find_bad_rows: bool = True) -> None:
        """Write the rows that are not rejected, unseen until the commit. It may reject more, if it is asked to."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Undo the transaction, prepared or not. Does nothing without one."""

    # What a target may refine

    def lock_checkpoints(self, sinks: Collection[str]) -> Checkpoints:
        """In the open transaction, after any other that holds them has ended."""
        return {sink: checkpoint for sink, checkpoint in self.checkpoints().items() if sink in sinks}

    def render(self, delivery: Delivery) -> Any:
        """Bring the rows into the target's form, outside any transaction. Rejects those that do not fit."""
        return delivery

    def convert_ahead(self, routed: Routed) -> None:  # noqa: B027
        """Do for the next block what would save `render` time, and keep it in `routed.converted`.

        This alone is called in a second thread, while the block before commits. It must change nothing in the target.
        """

    def preload(self, rendered: Any) -> None:  # noqa: B027
        """Do the slow part of `stage` that needs no transaction. `abort` undoes it."""

    def restage(self, rendered: Any) -> bool:
        """Stage anew if a row that was written has been rejected since. Returns whether it did."""
        return False

    def outputs(self, rendered: Any) -> dict[str, Parameters]:
        """For post tasks: the file or table to which each sink's rows are staged."""
        return {}

    @property
    def single_writer(self) -> bool:
        """Whether an open transaction keeps every other one out."""
        return False

    def check(self) -> None:  # noqa: B027
        """Raise Misconfigured for what would refuse every block."""

    def complete_decided(self) -> None:  # noqa: B027
        """Complete a block that is committed but not yet whole. It shuts out no worker."""

    def close(self) -> None:  # noqa: B027
        """Let go of what it keeps between transactions."""

    @classmethod
    def findings(cls, context: TargetContext, sink: str, sample: Sample) -> Notes:
        """For `ismstream check`. It changes nothing."""
        [target] = cls.for_sinks(context, [sink])
        target.checkpoints()
        yield "ok", f"{target.name} answers"

    @classmethod
    def preview(cls, context: TargetContext, sink: str, sample: Sample) -> Previewed:
        """For `ismstream preview`. It changes nothing."""
        return cls.for_sinks(context, [sink])[0].name, sample.mapped, {}

    # Two-phase commit. Without these, a target can only be the decider.

    def cannot_prepare(self) -> str | None:
        """Why this target can only be the decider, or None."""
        return f"{self.name} cannot prepare a transaction"

    def prepare(self) -> None:
        """After this the transaction survives any crash, until `commit`, `abort` or `recover`."""
        raise Misconfigured(str(self.cannot_prepare()))

    def release(self) -> None:
        """Let go of the transaction as a crash would: if it is prepared, it stays in doubt."""
        self.abort()

    def in_doubt(self) -> list[str]:
        """The ids of the prepared transactions, which may include other programs'."""
        return []

    def recover(self, xid: str, *, commit: bool) -> None:
        """Settle a transaction in doubt. It is settled only once `in_doubt` no longer lists it."""
        raise Misconfigured(str(self.cannot_prepare()))

    # The protocol's steps on checkpoints, which follow from the methods above

    @contextmanager
    def _own_transaction(self) -> Iterator[None]:
        try:
            self.begin(None)
            yield
            self.commit()
        finally:
            self.abort()

    def join(self, sink: str, checkpoint: Checkpoint) -> None:
        """Store a sink's first checkpoint, unless it has one."""
        with self._own_transaction():
            if not self.lock_checkpoints([sink]):
                self.store_checkpoints({sink: checkpoint})

    def rename(self, former: str, sink: str) -> None:
        """Hand a checkpoint to another name, in place of any that this name had."""
        with self._own_transaction():
            if checkpoint := self.lock_checkpoints([former, sink]).get(former):
                self.store_checkpoints({sink: checkpoint}, forget=former)

    def hand_over(self, renamed: Self, task: str) -> None:
        """Give the checkpoints to the same target as it is under the service's new name. It may be repeated."""
        for sink, checkpoint in self.fence(0).items():
            renamed.join(sink, checkpoint)

    def fence(self, at_least: int) -> Checkpoints:
        """Raise the epoch and read the checkpoints, after any transaction that holds them has ended."""
        with self._own_transaction():
            found = self.lock_checkpoints(self.sinks)
            epoch = max([at_least, *(checkpoint.epoch + 1 for checkpoint in found.values())])
            fenced = {sink: replace(checkpoint, epoch=epoch) for sink, checkpoint in found.items()}
            if fenced:
                self.store_checkpoints(fenced)
        return fenced

    def claim(self, delivery: Delivery, epoch: int, *, ordered: bool = True) -> Checkpoints:
        """Add the block to the checkpoints. Raises Superseded for another epoch, or a block that is not due."""
        found = self.lock_checkpoints([sink for sink in self.sinks if sink in delivery.sinks])
        self._claimed = self.advanced(found, delivery, epoch, ordered)
        self.store_checkpoints(self._claimed)
        return self._claimed

    def note(self, rendered: Any, letter_note: DeadLetterNote) -> Checkpoints:
        """Put the token of the block's dead letters into the claimed checkpoints."""
        self._claimed = {sink: checkpoint.noting(letter_note.token) for sink, checkpoint in self._claimed.items()}
        self.store_checkpoints(self._claimed)
        return self._claimed

    def advanced(self, found: Checkpoints, delivery: Delivery, epoch: int, ordered: bool) -> Checkpoints:
        """What `claim` stores, given the checkpoints that it found."""
        claimed = {}
        for sink in (sink for sink in self.sinks if sink in delivery.sinks):
            checkpoint = found.get(sink)
            if checkpoint is None or checkpoint.epoch != epoch:
                raise Superseded(f"another worker has taken over the target {self.name}")
            if checkpoint.has(delivery.number) or (ordered and checkpoint.block != delivery.number - 1):
                raise Superseded(f"the target {self.name} is at block {checkpoint.block}", block=delivery.number)
            checkpoint = checkpoint.adding(delivery.number, delivery.mark)
            letters = tuple(token for token in checkpoint.letters if token not in delivery.confirmed)
            claimed[sink] = replace(checkpoint, letters=letters)
        return claimed


def staged_outputs(delivery: Delivery, rendered: Mapping[Target, Any], sinks: Iterable[str]) -> dict[str, Parameters]:
    """Each sink's file or table, and how many rows it gets."""
    places = {sink: one for target, own in rendered.items() for sink, one in target.outputs(own).items()}
    return {sink: {**places.get(sink, {}), "DATA_COUNT": delivery.count(sink)} for sink in sinks}
