"""What a backfill needs of each kind of source, and what those have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from ismstream.model.expressions import Evaluator
from ismstream.producers.source import Fetch, Source
from ismstream.state.backfills import Backfill, Part
from ismstream.state.records import Position

_FIRST_ROWS, _FIRST_KEYS = 1000, 16


@dataclass(frozen=True)
class Step:
    fetch: Fetch  # With `is_replay`, its block is the backfill's, and the fields below count.
    cursor: Any = None  # None once the part is read
    rows: int = 0  # that were read
    about: dict[str, Any] | None = None  # for the block's entry in the ledger


class PartReader(ABC):
    """Reads one part, in the producer's thread. No block of its may hold a value older than one that went before."""

    turn_seconds = 0.0  # for which it goes on before the source's new rows are read again
    holds = False  # No new rows may be read before its next step.

    def __init__(self, source: Source, backfill: Backfill) -> None:
        assert source.context.holder is not None
        self.source = source
        self.holder = source.context.holder
        self.backfill = backfill
        self.part: Part = backfill.plan.parts[backfill.part]
        self._fitting = _FIRST_KEYS if self.part.kind == "keys" else _FIRST_ROWS
        self._chunk: tuple[int, pa.Table] | None = None

    @abstractmethod
    def step(self, position: Position, cursor: Any, limit: int) -> Step:
        """`cursor` is None at first."""

    def close(self) -> None:  # noqa: B027
        """The part is read, or given up."""

    def fitting(self, limit: int) -> int:
        return min(limit, self._fitting)

    def note_size(self, rows: pa.Table) -> None:
        if rows.num_rows:
            self._fitting = max(1, len(rows) * self.source.context.budget // (2 * max(1, rows.nbytes)))
        else:
            self._fitting = min(self._fitting * 4, max(self._fitting, _FIRST_ROWS))

    def next_keys(self, cursor: list[int] | None, limit: int) -> tuple[pa.Table, list[int] | None]:
        """With the cursor after them."""
        number, start = cursor or (self.part.chunks[0], 0)
        if self._chunk is None or self._chunk[0] != number:
            self._chunk = number, self.holder.state.backfills.keys(self.backfill.id, number)
        keys, stop = self._chunk[1], start + self.fitting(limit)
        following = [number, stop] if stop < keys.num_rows else [number + 1, 0]
        return keys[start:stop], following if following[0] <= self.part.chunks[1] else None

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.source.context.service.source.timezone)

    def chosen(self, hidden: pa.Table) -> pa.Array | None:
        """The positions of the rows that `--where` takes, or None for all. It sees no private value."""
        if not ((where := self.backfill.plan.where) and hidden.num_rows):
            return None
        return self._evaluator.run(hidden, self._evaluator.parse("--where", where), {})[0]
