"""The base for a target from another package, which writes two methods and no commit protocol."""

import json
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict

import pyarrow as pa

from ismstream.model.columns import Operation
from ismstream.model.errors import Misconfigured
from ismstream.sinks.checkpoint import FORMAT, Checkpoint, Checkpoints
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.target import Target, TargetContext


class SimpleTarget(Target):
    """A place that can store rows together with a short text, its checkpoint, or else neither.

    It cannot prepare, so it is the decider of its service, which can have only one such target.
    """

    holds_locks = False

    def __init__(self, context: TargetContext, sink: str) -> None:
        self.config = context.service.sinks[sink]
        super().__init__(f"the {self.config.target} target", [sink])
        self.folder = context.project.folder
        self.options = {name: value.get_secret_value() for name, value in self.config.options.items()}
        self.key = f"{context.project.settings.prefix}.{context.name}"  # under which to keep the checkpoint
        # Mangled, so that a subclass is free to use these names.
        self.__locked: str | None = None
        self.__stored: Checkpoints | None = None
        self.__delivery: Delivery | None = None

    @abstractmethod
    def read_checkpoint(self) -> str | None:
        """The text that was last written under `self.key`, or None."""

    @abstractmethod
    def write(self, rows: pa.Table, operations: Sequence[Operation], checkpoint: str, expected: str | None) -> None:
        """Store the rows and the checkpoint, durably, and both or neither. There may be no rows.

        If the stored checkpoint is not `expected`, store nothing and raise `ismstream.errors.Superseded`.
        """

    def refused(self, rows: pa.Table) -> Mapping[int, str]:
        """The rows that it could not store exactly, by their index, each with the reason."""
        return {}

    @classmethod
    def for_sinks(cls, context: TargetContext, sinks: Sequence[str]) -> "Sequence[Target]":
        return [cls(context, sink) for sink in sinks]

    def __parsed(self, text: str | None) -> Checkpoints:
        stored = json.loads(text or f'{{"format": {FORMAT}, "sinks": {{}}}}')
        if stored["format"] > FORMAT:
            raise Misconfigured(f"{self.name} has a checkpoint in format {stored['format']}", "Upgrade ismstream.")
        return {sink: Checkpoint.from_json(checkpoint) for sink, checkpoint in stored["sinks"].items()}

    def checkpoints(self) -> Checkpoints:
        return self.__parsed(self.read_checkpoint())

    def lock_checkpoints(self, sinks: Collection[str]) -> Checkpoints:
        self.__locked = self.read_checkpoint()
        return {sink: checkpoint for sink, checkpoint in self.__parsed(self.__locked).items() if sink in sinks}

    def store_checkpoints(self, checkpoints: Checkpoints, forget: str | None = None) -> None:
        self.__stored = {
            sink: one for sink, one in self.__parsed(self.__locked).items() if sink != forget
        } | checkpoints

    def render(self, delivery: Delivery) -> Delivery:
        if delivery.routed.count(sink := self.sinks[0]):
            delivery.reject(sink, self.name, self.refused(delivery.routed.rows(sink)))
        return delivery

    def begin(self, xid: str | None) -> None:
        self.abort()

    def stage(self, rendered: Delivery, *, find_bad_rows: bool = True) -> None:
        self.__delivery = rendered

    def commit(self) -> None:
        delivery, stored, sink = self.__delivery, self.__stored, self.sinks[0]
        self.abort()
        if stored is None:
            return
        rows, operations = pa.table({}), list[Operation]()
        if delivery and delivery.routed.count(sink):
            left_out = delivery.bad_rows.left_out_of(sink)
            kept = [row for row, position in enumerate(delivery.routed.positions(sink)) if position not in left_out]
            every = delivery.routed.operations(sink, self.config.operation.name)
            rows, operations = delivery.routed.rows(sink).take(pa.array(kept, pa.int64())), [every[row] for row in kept]
        text = json.dumps({"format": FORMAT, "sinks": {name: asdict(one) for name, one in stored.items()}})
        self.write(rows, operations, text, self.__locked)

    def abort(self) -> None:
        self.__delivery = self.__stored = None
