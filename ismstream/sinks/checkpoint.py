"""A sink's checkpoint: how far its rows are in its target."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

FORMAT = 2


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
