"""The base for a source without serials, such as a log or a queue. The producer counts its changes instead."""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import date, datetime
from functools import cached_property
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa

from ismstream.model.arrow_types import typed_array
from ismstream.model.changes import Changes, by_table, in_order
from ismstream.model.columns import SERIAL, make_table
from ismstream.model.errors import BadRow, Misconfigured
from ismstream.producers.row_set import RowSet
from ismstream.producers.source import Fetch, NewBlock, Remaining, Source, SourceContext, SourceTable
from ismstream.state.records import Entry, Position


def _typed(table: str, rows: pa.Table) -> pa.Table:
    try:
        return make_table((name, *typed_array(rows[name].combine_chunks())) for name in rows.column_names)
    except (TypeError, ValueError) as error:
        raise BadRow(f"the source's table {table}: {error}", "Correct the source.") from None


class OffsetSource(Source):
    """A subclass writes `schemas` and `read`. An offset is any JSON value of its own, and None at the start."""

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self.folder = context.project.folder
        self._fitting = self.limit  # changes, by the bytes that the last ones had
        given = getattr(context.service.source, "options", {})
        self.options: dict[str, str] = {name: value.get_secret_value() for name, value in given.items()}

    @abstractmethod
    def schemas(self) -> dict[str, pa.Schema]:
        """The columns of each table, by its name."""

    @abstractmethod
    def read(self, after: Any) -> tuple[Sequence[Changes], Any]:
        """About `self.limit` changes after an offset, in their order, and the offset after them. It changes nothing."""

    def read_between(self, after: Any, upto: Any) -> Sequence[Changes] | None:
        """The changes that `read` gave between two offsets. None if the source no longer has them."""
        return None

    def release_upto(self, offset: Any) -> None:
        """Every sink has committed the changes up to this offset."""

    def count_after(self, offset: Any) -> int | None:
        """How many changes are left, for `status`."""
        return None

    @cached_property
    def _empty(self) -> list[Changes]:
        return [Changes(table, _typed(table, schema.empty_table())) for table, schema in self.schemas().items()]

    def _row_set(self, runs: Sequence[Changes], after: int) -> RowSet:
        """Every block has every table, so that a sink's mapping finds its columns in each."""
        if unknown := {run.table for run in runs} - {one.table for one in self._empty}:
            raise Misconfigured(f"the source gave rows of {min(unknown)}, which is not among its schemas")
        if odd := {str(run.operation) for run in runs} - {"insert", "update", "delete"}:
            raise BadRow(f"the source gave the operation {min(odd)}", "Use insert, update or delete.")
        typed = (Changes(run.table, _typed(run.table, run.rows), run.operation) for run in runs)
        tables = by_table([*self._empty, *typed], after)
        rows = in_order(list(tables), list(tables.values()))
        return RowSet(rows, SERIAL, range(after + 1, after + 1 + rows.num_rows), by_table=tables)

    def tables(self) -> list[SourceTable]:
        return [SourceTable(table, rows) for table, rows in self._row_set([], 0).by_table.items()]

    def _today(self) -> date:
        zone = self.context.service.source.timezone
        return datetime.fromtimestamp(self.context.clock(), ZoneInfo(zone) if zone else None).date()

    def start(self) -> Position:
        return Position(1, self._today(), 0)

    def fetch(self, position: Position) -> Fetch:
        budget, wanted = self.context.budget, self.limit
        while True:
            self.limit = asked = min(wanted, self._fitting)
            runs, offset = self.read(position.offset)
            rows = self._row_set(runs, position.serial)
            self._fitting = max(1, len(rows) * budget // rows.rows.nbytes) if rows else self._fitting
            if rows.rows.nbytes <= 2 * budget or self._fitting >= asked:
                break
        self.limit = wanted
        moved = Position(position.period, position.date, position.serial + len(rows), offset)
        if not rows:
            return Fetch(moved, again=moved != position)
        table = self._empty[0].table if len(self._empty) == 1 else None
        block = NewBlock(
            rows, moved.period, moved.date, table, position.serial, moved.serial, [position.offset, offset]
        )
        return Fetch(moved, block, again=True)

    def reread(self, entry: Entry) -> RowSet | None:
        runs = self.read_between(*entry.offsets) if entry.offsets else None
        rows = None if runs is None else self._row_set(runs, entry.after)
        # With another count, two changes would share a serial.
        return rows if rows is not None and len(rows) <= entry.upto - entry.after else super().reread(entry)

    def release(self, entry: Entry) -> None:
        if entry.offsets:
            self.release_upto(entry.offsets[1])

    def remaining(self, position: Position) -> Remaining | None:
        count = self.count_after(position.offset)
        return (
            None if count is None else Remaining(count, (position.period, position.serial + count) if count else None)
        )
