"""One sink's rows of one block, and how they are written around the bad ones."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from ismstream.columns import Operation
from ismstream.databases.session import Session
from ismstream.errors import BadRow, Duplicate
from ismstream.faults import Point, reach
from ismstream.halving import bad_rows
from ismstream.sinks.rejects import Rejects

_SAVEPOINT = "ismstream_rows"


@dataclass
class Load:
    sink: str
    place: str  # what messages call its destination
    rows: pa.Table
    operations: Sequence[Operation]
    positions: Sequence[int]  # among the block's rows, ascending
    write: Callable[[Session, pa.Table, Sequence[Operation]], None]
    duplicates_ignored_by: Collection[Operation] = ()
    repeats: Callable[[Session, pa.Table], bool] = lambda *_: True  # whether a row is the duplicate that was reported
    _left_out: set[int] = field(default_factory=set)

    @property
    def ignores_duplicates(self) -> bool:
        return any(operation in self.operations for operation in self.duplicates_ignored_by)

    def _count(self, position: int) -> int:
        return bisect_right(self.positions, position) - bisect_left(self.positions, position)

    def is_stale(self, rejects: Rejects) -> bool:
        """Whether it has written a row that was rejected later."""
        return any(map(self._count, rejects.left_out_of(self.sink) - self._left_out))

    def stage(self, session: Session, rejects: Rejects, *, sift: bool) -> None:
        """Without `sift` the first error is raised as it is."""
        self._left_out = set(rejects.left_out_of(self.sink))
        rows, operations, positions = self.rows, self.operations, self.positions
        if self._left_out:
            kept = [row for row, position in enumerate(positions) if position not in self._left_out]
            rows = rows.take(pa.array(kept, pa.int64()))
            operations, positions = [operations[row] for row in kept], [positions[row] for row in kept]

        def attempt(start: int, stop: int) -> None:
            session.savepoint(_SAVEPOINT)
            try:
                self.write(session, rows[start:stop], operations[start:stop])
            except BadRow:
                session.rollback_to(_SAVEPOINT)
                session.release(_SAVEPOINT)
                reach(Point.HALVING)
                raise
            if stop - start < len(positions):  # Savepoints that pile up slow every later statement.
                session.release(_SAVEPOINT)

        if positions and not sift:
            self.write(session, rows, operations)
            return
        for row, error in bad_rows(len(positions), attempt):
            ignorable = isinstance(error, Duplicate) and operations[row] in self.duplicates_ignored_by
            if not (ignorable and self.repeats(session, rows[row : row + 1])):
                rejects.add(positions[row], self.sink, error.cause, self.place)
                if self._count(positions[row]) == 1:
                    self._left_out.add(positions[row])
