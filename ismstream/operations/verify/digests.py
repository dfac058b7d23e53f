"""Digests of rows by ranges of their key's hash, which tell where two sides differ without storing either."""

from collections import Counter
from collections.abc import Sequence

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.schema import Table
from ismstream.databases.values.canonical import canonical
from ismstream.model.columns import ColumnType, columns_of, from_text

RANGES = 4096


def _comparable(array: pa.Array, type_: ColumnType) -> pa.Array:
    """A form that two different values never share. Numbers and dates are spared the slow way through text."""
    if type_.kind in ("integer", "decimal", "date", "timestamp", "timestamptz") and not type_.is_loose:
        typed = from_text(array, type_) if array.type == pa.string() else array
        if pa.types.is_decimal128(typed.type) and pa.types.is_decimal128(type_.arrow):
            scaled = typed.cast(type_.arrow, safe=False)  # A value that this would change has been refused.
            return scaled.view(pa.binary(16))  # DuckDB gives the wide numbers 0 and -1 one hash.
        if pa.types.is_timestamp(typed.type):
            return typed.view(pa.int64())
        if typed.type in (pa.int64(), pa.date32()):
            return typed
    return canonical(array, type_)


class Digests:
    """Counts and sums the hashes of one side's rows. Those in the ranges `listed` it hands back instead."""

    def __init__(self, table: Table, columns: Sequence[str], key: Sequence[str], listed: set[int]) -> None:
        self.counts: Counter[int] = Counter()
        self.sums: Counter[int] = Counter()
        self._table = table
        self._columns = columns
        self._key = key or columns
        self._listed = listed
        self._sql: duckdb.DuckDBPyConnection | None = None

    def add(self, rows: pa.Table) -> pa.Array | None:
        """Returns a mask of the rows to be listed, or None for all of them."""
        if len(self._listed) == RANGES or not rows.num_rows:
            return None
        given, absent = {name: array for name, _, array in columns_of(rows)}, pa.nulls(rows.num_rows, pa.string())
        arrays = {name: (given.get(name, absent), self._table.columns[name].type) for name in self._columns}
        # Rows with one key must share a range, however each side's values happen to travel.
        keys = {f"k{at}": canonical(*arrays[name]) for at, name in enumerate(self._key)}
        values = {f"c{at}": _comparable(*column) for at, column in enumerate(arrays.values())}
        self._sql = self._sql or duckdb.connect(config={"threads": 1})
        # The outer hash mixes the columns, so that a sum cannot miss a value that has moved to another row.
        sql = f"(hash({', '.join(keys)}) % {RANGES})::bigint as range, hash(hash({', '.join(values)})) as hash"
        hashes = self._sql.from_arrow(pa.table(keys | values)).project(sql).to_arrow_table()
        totals = hashes.group_by("range", use_threads=False).aggregate([("hash", "count"), ("hash", "sum")])
        for at, count, total in zip(
            *(totals[name].to_pylist() for name in ("range", "hash_count", "hash_sum")), strict=True
        ):
            if at not in self._listed:
                self.counts[at] += count
                self.sums[at] = (self.sums[at] + total) % 2**64
        return pc.is_in(hashes["range"], pa.array(self._listed, pa.int64())).combine_chunks()

    def close(self) -> None:
        if self._sql is not None:
            self._sql.close()
        self._sql = None

    def differing(self, other: "Digests") -> set[int]:
        return {
            at
            for at in {*self.counts, *other.counts}
            if (self.counts[at], self.sums[at]) != (other.counts[at], other.sums[at])
        }
