"""Rows in serial order, before they become a block."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.model.block import digest
from ismstream.model.columns import MIXED, RECORD, SERIAL, make_table, serials_in, tighten
from ismstream.model.table_changes import LSN, NUMBER, info_of
from ismstream.state.records import Gap


@dataclass(frozen=True)
class RowSet:
    rows: pa.Table
    column: str  # the serial's
    serials: Sequence[int]
    more: bool = False  # whether the source had further rows
    by_table: Mapping[str, pa.Table] = field(default_factory=dict)  # the same rows, of a block of changes

    @classmethod
    def of(cls, rows: pa.Table, column: str) -> "RowSet":
        values = rows[column]
        if values.type == pa.int64() and len(values) > 1 and not values.null_count:
            first, last = values[0].as_py(), values[-1].as_py()
            if last - first == len(values) - 1 and pc.all(pc.less(values[:-1], values[1:])).as_py():
                return cls(rows, column, range(first, last + 1))  # which spares an object for each row
        return cls(rows, column, serials_in(rows, column))

    @cached_property
    def _distinct(self) -> int:
        return len(self.serials if isinstance(self.serials, range) else set(self.serials))

    def __len__(self) -> int:
        return len(self.serials)

    def _slice(self, start: int, stop: int) -> "RowSet":
        return RowSet(self.rows[start:stop], self.column, self.serials[start:stop], self.more or stop < len(self))

    def upto(self, serial: int) -> "RowSet":
        return self._slice(0, bisect_right(self.serials, serial))

    def only(self, serial: int) -> "RowSet":
        return self._slice(bisect_left(self.serials, serial), bisect_right(self.serials, serial))

    def keep(self, wanted: list[bool]) -> "RowSet":
        serials = [serial for serial, kept in zip(self.serials, wanted, strict=True) if kept]
        return RowSet(self.rows.filter(pa.array(wanted, pa.bool_())), self.column, serials, self.more)

    def gaps(self, after: int) -> list[Gap]:
        if not self.serials or self.serials[-1] - after == self._distinct:
            return []
        return [(low + 1, high - 1) for low, high in pairwise([after, *self.serials]) if high - low > 1]

    def table(self) -> pa.Table:
        return tighten(self.rows)

    def digest(self) -> str:
        return digest(self.table(), ties=self.column != RECORD and self._distinct < len(self))

    def first_larger_than(self, size: int) -> tuple[int, int] | None:
        """The serial and the size of the first row that has more than `size` bytes."""
        if self.rows.nbytes <= size:
            return None
        total = pa.repeat(pa.scalar(0, pa.int64()), len(self))
        for column in self.rows.columns:
            if column.type in (pa.string(), pa.binary(), MIXED):
                total = pc.add(total, pc.binary_length(column).fill_null(0))
        return next(((serial, n) for serial, n in zip(self.serials, total.to_pylist(), strict=True) if n > size), None)


class ChangeSet(RowSet):
    """Changes from a log. `rows` has only their serials, since their tables may have nothing in common."""

    @classmethod
    def of_tables(cls, tables: Mapping[str, pa.Table], after: int, upto: int) -> "ChangeSet":
        serials = make_table([(SERIAL, NUMBER, pa.arange(after + 1, upto + 1))])
        return cls(serials, SERIAL, range(after + 1, upto + 1), by_table=tables)

    def digest(self) -> str:
        """Without the LSNs, which are others on a promoted replica of MySQL."""
        hashed = hashlib.sha256()
        for table in self.by_table.values():
            hashed.update(repr((info_of(table), table.column_names, digest(table.drop_columns(LSN)))).encode())
        return hashed.hexdigest()[:32]


def in_gaps(gaps: list[Gap]) -> Callable[[int], bool]:
    starts = [low for low, _ in gaps]

    def contains(serial: int) -> bool:
        at = bisect_right(starts, serial) - 1
        return at >= 0 and ((high := gaps[at][1]) is None or serial <= high)

    return contains
