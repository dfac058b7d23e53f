"""One table's changes from a database's log: an Arrow table with a row for each change, in the source's order.

Beside the table's own columns it has those below. A delete has the row's key, or with whole old rows all values.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ismstream.model.cascades import Reference
from ismstream.model.columns import OPERATION, PROBLEM, SERIAL, ColumnType, columns_of, make_table
from ismstream.model.record_parts import READ_PARTS

# The commit's place in the log, its transaction and its time. A load has only the first.
LSN, TRANSACTION, COMMITTED_AT = "#lsn", "#transaction", "#committed_at"
ABOUT = (SERIAL, OPERATION, LSN, TRANSACTION, COMMITTED_AT)
# Before a column's name. Where a table has no OLD columns, no update has changed its key.
OLD = "#old."
UNCHANGED = "#unchanged."  # true where an update has left a large value alone, which is then NULL here

# `read` is a row of a load. `schema` says only that the table is there, with these columns.
READ, INSERT, UPDATE, DELETE, TRUNCATE, SCHEMA = range(6)
OPERATIONS = pa.array(["read", "insert", "update", "delete", "truncate", "schema"])

NUMBER, TEXT, FLAG = ColumnType("integer", 64), ColumnType("text"), ColumnType("boolean")
_TIME = ColumnType("timestamptz")
_KEY = b"ismstream.table"
_NOT_OWN = {*ABOUT, *READ_PARTS, PROBLEM}
Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]
Columns = list[tuple[str, ColumnType, pa.Array]]


@dataclass(frozen=True)
class TableInfo:
    """What a block says about one of its tables."""

    database: str
    schema: str
    name: str
    in_default_schema: bool
    key: tuple[str, ...]
    is_full: bool  # Updates and deletes come with the whole old row.
    # What has been altered since the table's last block. A dropped column has no new name.
    former: dict[str, str | None] = field(default_factory=dict, hash=False)
    retyped: tuple[str, ...] = ()
    is_polled: bool = False  # Its rows are read as they are, so an update may be an insert, and has no old row.
    # For a table of cascades: the foreign key that has acted, and all that its actions can lead to. Each change then
    # stands for all rows with its values in the first one's columns, which are `key`.
    cascade: tuple[Reference, ...] = ()

    @property
    def label(self) -> str:
        name = self.name if self.in_default_schema else f"{self.schema}.{self.name}"
        return f"{name} by {self.cascade[0].name}" if self.cascade else name


@lru_cache(maxsize=4096)
def _info(text: bytes) -> TableInfo:
    stored = json.loads(text)
    own = {"key": tuple(stored["key"]), "retyped": tuple(stored["retyped"])}
    return TableInfo(**stored | own | {"cascade": tuple(map(Reference.from_json, stored["cascade"]))})


def info_of(changes: pa.Table) -> TableInfo:
    return _info(changes.schema.metadata[_KEY])


def with_info(rows: pa.Table, info: TableInfo) -> pa.Table:
    return rows.replace_schema_metadata({_KEY: json.dumps(asdict(info))})


def make_changes(
    info: TableInfo, serials: Numbers, operations: Numbers, commits: Sequence[pa.Array], columns: Columns
) -> pa.Table:
    """`commits` are the columns LSN, TRANSACTION and COMMITTED_AT."""
    arrays = [pa.array(serials), OPERATIONS.take(pa.array(operations)), *commits]
    about = zip(ABOUT, (NUMBER, TEXT, NUMBER, NUMBER, _TIME), arrays, strict=True)
    return with_info(make_table([*about, *columns]), info)


def loaded(
    info: TableInfo,
    rows: pa.Table,
    after: int,
    lsn: int,
    operations: Numbers | int = READ,
    committed_at: int | None = None,
) -> pa.Table:
    """Rows that were read at a snapshot, as the changes after a serial. Only the source's own have a commit time."""
    count = rows.num_rows
    times = pa.nulls(count, _TIME.arrow) if committed_at is None else pa.array([committed_at] * count, _TIME.arrow)
    commits = [pa.array(np.full(count, lsn)), pa.nulls(count, NUMBER.arrow), times]
    serials = np.arange(after + 1, after + 1 + count)
    return make_changes(info, serials, np.full(count, operations), commits, columns_of(rows))


def serials_by_place(places: Sequence[Numbers], after: int) -> list[Numbers]:
    """Numbers several tables' changes in the order of their places in the log, from the serial after `after`."""
    serials = np.empty(sum(map(len, places)), np.int64)
    serials[np.argsort(np.concatenate(places), kind="stable")] = np.arange(after + 1, after + 1 + len(serials))
    return np.split(serials, np.cumsum([len(some) for some in places[:-1]]))


def own_names(changes: pa.Table) -> list[str]:
    return [name for name in changes.column_names if name not in _NOT_OWN and not name.startswith((OLD, UNCHANGED))]


def about_names(changes: pa.Table) -> list[str]:
    """ABOUT, and for a change from a topic the parts of its record."""
    return [*ABOUT, *(name for name in changes.column_names if name in READ_PARTS)]


def operations_of(changes: pa.Table) -> Numbers:
    return np.asarray(pc.index_in(changes[OPERATION].combine_chunks(), OPERATIONS), np.int64)


def serials_of(changes: pa.Table) -> Numbers:
    return np.asarray(changes[SERIAL].combine_chunks())


def unchanged_in(changes: pa.Table) -> dict[str, Mask]:
    names = (name for name in changes.column_names if name.startswith(UNCHANGED))
    return {name.removeprefix(UNCHANGED): np.asarray(changes[name].combine_chunks()) for name in names}


def old_rows(changes: pa.Table, names: Iterable[str]) -> pa.Table:
    """These columns as they were before each update or delete. They must be in the key, or the table full."""
    present = set(changes.column_names)
    names = list(names)
    rows = changes.select([OLD + name if OLD + name in present else name for name in names])
    return make_table((name, type_, array) for name, (_, type_, array) in zip(names, columns_of(rows), strict=True))


def key_changes(changes: pa.Table, operations: Numbers) -> Mask:
    """Which updates change the key."""
    found, present = np.zeros(changes.num_rows, np.bool_), set(changes.column_names)
    for name in (name for name in info_of(changes).key if OLD + name in present):
        found |= np.asarray(pc.not_equal(changes[name], changes[OLD + name]).combine_chunks().fill_null(False))
    found[operations != UPDATE] = False
    return found


def chosen(rows: pa.Table, places: Numbers) -> pa.Table:
    """`places` ascend."""
    is_run = len(places) and places[-1] - places[0] == len(places) - 1
    return rows.slice(int(places[0]), len(places)) if is_run else rows.take(pa.array(places, pa.int64()))


def joined(arrays: Sequence[pa.Array]) -> pa.Array:
    """Pieces of a column, of which some may have kept the database's text where the others have parsed it."""
    types = {array.type for array in arrays if array.null_count < len(array)} or {arrays[0].type}
    common = types.pop() if len(types) == 1 else pa.string()
    same = (pa.nulls(len(one), common) if one.null_count == len(one) else one.cast(common) for one in arrays)
    return pa.concat_arrays(list(same))


def stacked(tables: Sequence[pa.Table]) -> pa.Table:
    """Tables with the same columns, one below the other."""
    if len(tables) == 1:
        return tables[0]
    pieces = zip(*map(columns_of, tables), strict=True)
    rows = make_table((own[0][0], own[0][1], joined([array for _, _, array in own])) for own in pieces)
    return rows.replace_schema_metadata(tables[0].schema.metadata)
