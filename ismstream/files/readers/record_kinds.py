"""Records of several kinds as one table, in the file's order. A row has values only in the columns of its kind."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.fields import FileField, RecordKind, ancestors
from ismstream.files.readers.reader import Damaged
from ismstream.files.readers.values import TEXT
from ismstream.model.columns import KIND, PROBLEM, ColumnType, columns_of, make_table, match_name, shown

Positions = npt.NDArray[np.intp]


def unknown_kind(record: str | bytes, kinds: Mapping[str, RecordKind], row: int = 0) -> Damaged:
    cause = f"{shown(record[:100])} is of no known kind. The kinds are {', '.join(kinds)}"
    return Damaged(cause, "Correct the file, or add its kind to the format's `records`.", row=row)


class RecordKinds:
    """For one pass over one file. It keeps the latest record of each kind, whose details may be still to come."""

    def __init__(
        self,
        kinds: dict[str, RecordKind],
        matches: Callable[[pa.Array, Sequence[FileField]], pa.Array],
        read: Callable[[pa.Array, Sequence[FileField]], pa.Table],
        count: Callable[[pa.Table, str, Sequence[str]], None],
    ) -> None:
        self._kinds = kinds
        self._matches = matches
        self._read = read
        self._count = count
        self._latest: dict[str, pa.Table] = {}
        self._previous = len(kinds)  # the kind of the last record so far; this is none
        lines = [[name, *ancestors(kinds, name)] for name in kinds] + [[]]
        self._may_follow = np.array([[kind.parent in (None, *line) for kind in kinds.values()] for line in lines])

    def rows(self, records: pa.Array) -> pa.Table:
        found, tables, errors = self._kind_of_each(records), dict[str, pa.Table](), list[Damaged]()
        positions = {name: np.flatnonzero(found == at) for at, name in enumerate(self._kinds)}
        for name, kind in self._kinds.items():
            try:
                tables[name] = self._read(records.take(positions[name]), kind.fields)
            except Damaged as error:
                error.row, error.cause = int(positions[name][error.row]), f"as {name}, {error.cause}"
                errors.append(error)
        if errors:
            raise min(errors, key=lambda error: error.row)
        for name, kind in self._kinds.items():
            if kind.parent:
                tables[name] = self._inheriting(kind, tables[name], tables[kind.parent], positions, positions[name])
            self._count(tables[name], name, kind.inherit)
        self._latest |= {name: rows[-1:] for name, rows in tables.items() if rows.num_rows}
        return self._merged(found, tables)

    def _kind_of_each(self, records: pa.Array) -> Positions:
        found = np.full(len(records), -1)
        for at, kind in enumerate(self._kinds.values()):
            found[(found < 0) & self._matches(records, kind.fields).to_numpy(zero_copy_only=False)] = at
        before = np.concatenate([[self._previous], found])
        for row in np.flatnonzero((found < 0) | ~self._may_follow[before[:-1], found])[:1].tolist():
            if found[row] < 0:
                raise unknown_kind(records[row].as_py(), self._kinds, row)
            name, kind = list(self._kinds.items())[found[row]]
            raise Damaged(f"this record of the kind {name} follows no {kind.parent} that it could belong to", row=row)
        self._previous = int(before[-1])
        return found

    def _inheriting(
        self, kind: RecordKind, rows: pa.Table, parents: pa.Table, positions: Mapping[str, Positions], own: Positions
    ) -> pa.Table:
        earlier = self._latest.get(str(kind.parent), parents[:0])
        above = np.searchsorted(positions[str(kind.parent)], own) - 1 + earlier.num_rows
        parents = pa.concat_tables([earlier, parents])

        def of_parent(name: str) -> tuple[ColumnType, pa.Array]:
            _, type_, array = columns_of(parents.select([match_name(name, parents.column_names)]))[0]
            return type_, array.take(above)

        columns = {name: of_parent(name) for name in kind.inherit}
        columns |= {name: (type_, array) for name, type_, array in columns_of(rows)}
        if PROBLEM in parents.column_names:  # Else a detail would be loaded without its master.
            passed = pc.binary_join_element_wise(f"in its {kind.parent}, ", of_parent(PROBLEM)[1], "")
            columns[PROBLEM] = (TEXT, pc.coalesce(columns[PROBLEM][1], passed) if PROBLEM in columns else passed)
        return make_table((name, *column) for name, column in columns.items())

    def _merged(self, found: Positions, tables: Mapping[str, pa.Table]) -> pa.Table:
        columns, problems = [(KIND, ColumnType("text"), pa.array(list(tables)).take(found))], []
        for at, (kind, rows) in enumerate(tables.items()):
            spread = pa.array(np.cumsum(found == at) - 1, mask=found != at)
            for name, type_, array in columns_of(rows.take(spread)):
                problems.append(array) if name == PROBLEM else columns.append((f"{kind}.{name}", type_, array))
        return make_table([*columns, (PROBLEM, TEXT, pc.coalesce(*problems))] if problems else columns)
