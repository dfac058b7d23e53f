"""One sink's rows of one block, and how they are written around the bad ones."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import groupby

import pyarrow as pa

from ismstream.databases.session import Session, Ties
from ismstream.model.bisect_rows import failing_rows
from ismstream.model.columns import Operation
from ismstream.model.errors import BadRow, Duplicate
from ismstream.model.faults import Point, reach
from ismstream.sinks.bad_rows import BadRows

_SAVEPOINT, _PLAN = "ismstream_rows", "ismstream_sinks"


@dataclass
class Load:
    """Rows that are ready for one table. If the table refuses some, it finds them by halving."""

    sink: str
    place: str  # what messages call its destination
    rows: pa.Table
    operations: Sequence[Operation]
    positions: Sequence[int]  # among the block's rows, ascending
    write: Callable[[Session, pa.Table, Sequence[Operation]], None]
    duplicates_ignored_by: Collection[Operation] = ()
    repeats: Callable[[Session, pa.Table], bool] = lambda *_: True  # whether a row is the duplicate that was reported
    ties: Ties = "code"
    confirm: Callable[[Session], None] = lambda _: None  # once its rows are written
    prepare: Callable[[Session], None] = lambda _: None  # before any sink's rows are written
    as_replica: bool = False  # Its table's triggers and foreign keys are kept from acting.
    table: tuple[str, str] | None = None  # as the database names it, however the sink spells it
    _left_out: set[int] = field(default_factory=set)

    @property
    def ignores_duplicates(self) -> bool:
        return any(operation in self.operations for operation in self.duplicates_ignored_by)

    def _count(self, position: int) -> int:
        return bisect_right(self.positions, position) - bisect_left(self.positions, position)

    def is_stale(self, bad_rows: BadRows) -> bool:
        """Whether it has written a row that was rejected later."""
        return any(map(self._count, bad_rows.left_out_of(self.sink) - self._left_out))

    def stage(self, session: Session, bad_rows: BadRows, run: slice, *, find_bad_rows: bool) -> None:
        """Writes a run of its rows. Without `find_bad_rows` the first error is raised as it is."""
        left_out = bad_rows.left_out_of(self.sink)
        rows, operations, positions = self.rows[run], self.operations[run], self.positions[run]
        if not run.start:
            self._left_out = set()
        if left_out:
            self._left_out |= left_out.intersection(positions)
            kept = [row for row, position in enumerate(positions) if position not in left_out]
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

        if positions and not find_bad_rows:
            self.write(session, rows, operations)
            return
        for row, error in failing_rows(len(positions), attempt):
            ignorable = isinstance(error, Duplicate) and operations[row] in self.duplicates_ignored_by
            if not (ignorable and self.repeats(session, rows[row : row + 1])):
                bad_rows.add(positions[row], self.sink, error.cause, self.place)
                if self._count(positions[row]) == 1:
                    self._left_out.add(positions[row])


def stage_all(loads: Sequence[Load], session: Session, bad_rows: BadRows, *, find_bad_rows: bool) -> None:
    """With the outcome of writing the block's rows in their order, each to all of its sinks."""
    with session.as_replica() if any(load.as_replica for load in loads) else nullcontext():
        for load in loads:
            load.prepare(session)
        _stage_in_order(loads, session, bad_rows, find_bad_rows)


def _stage_in_order(loads: Sequence[Load], session: Session, bad_rows: BadRows, find_bad_rows: bool) -> None:
    plan, tied = [(load, slice(0, None)) for load in loads], [load for load in loads if load.ties != "none"]
    names = [name for load in loads for name in (load.place, load.table) if name]
    has_code = len(set(names)) < len(names) or any(load.ties == "code" for load in loads)
    if len(tied) > 1 or (has_code and len(loads) > 1):
        # Foreign keys alone let rows be added in any order that succeeds, but a deletion may cascade.
        is_free = not has_code and not any("delete" in load.operations for load in tied)
        plan = [] if _goes_through(plan if is_free else _runs(loads), session, bad_rows) else _runs(loads)
    elif len(loads) > 2 and not (bad_rows.lenient or any(load.ignores_duplicates for load in loads)):
        plan = [] if _goes_through(plan, session, bad_rows) else plan  # One savepoint will do for all.
    for load, run in plan:
        load.stage(session, bad_rows, run, find_bad_rows=find_bad_rows)
    for load in loads:
        load.confirm(session)


def _goes_through(plan: Sequence[tuple[Load, slice]], session: Session, bad_rows: BadRows) -> bool:
    session.savepoint(_PLAN)
    try:
        for load, run in plan:
            load.stage(session, bad_rows, run, find_bad_rows=False)
    except BadRow:
        session.rollback_to(_PLAN)
        return False
    return True


def _runs(loads: Sequence[Load]) -> list[tuple[Load, slice]]:
    order = sorted((position, at, row) for at, load in enumerate(loads) for row, position in enumerate(load.positions))
    groups = ((at, [row for _, _, row in group]) for at, group in groupby(order, lambda entry: entry[1]))
    return [(loads[at], slice(rows[0], rows[-1] + 1)) for at, rows in groups]
