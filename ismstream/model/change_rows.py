"""Changes from a log as plain rows, for a file, a history table or a preview."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.model.columns import OPERATION, SERIAL, columns_of, make_table
from ismstream.model.errors import Misconfigured
from ismstream.model.table_changes import (
    DELETE,
    INSERT,
    NUMBER,
    OLD,
    OPERATIONS,
    SCHEMA,
    TEXT,
    UNCHANGED,
    UPDATE,
    chosen,
    info_of,
    key_changes,
    operations_of,
    own_names,
    unchanged_in,
)

_SERIAL, _OPERATION, _UNCHANGED = "_serial", "_operation", "_unchanged"


def with_plain_keys(changes: pa.Table, *, keeps_old_rows: bool = False) -> pa.Table:
    """Without changes of schema. An update of a key is a delete and an insert, which share its serial.

    So is any update of a table without a key, unless the reader is told each old row in another way.
    """
    changes = chosen(changes, np.flatnonzero(operations_of(changes) != SCHEMA))
    operations = operations_of(changes)
    moves = key_changes(changes, operations) if info_of(changes).key or keeps_old_rows else operations == UPDATE
    if not moves.any():
        return changes
    rows = np.repeat(np.arange(len(moves)), 1 + moves)
    is_old = np.append(rows[:-1] == rows[1:], False)
    operations = np.where(is_old, DELETE, np.where(moves[rows], INSERT, operations[rows]))
    taken, own = changes.take(pa.array(rows)), set(own_names(changes))
    arrays = {name: array for name, _, array in columns_of(taken)}

    def values(name: str, array: pa.Array) -> pa.Array:
        if name in own:
            return pc.if_else(is_old, arrays.get(OLD + name, pa.scalar(None, array.type)), array)
        if name.startswith(UNCHANGED):
            return pc.and_not(array, is_old)
        return OPERATIONS.take(pa.array(operations)) if name == OPERATION else array

    split = make_table((name, type_, values(name, array)) for name, type_, array in columns_of(taken))
    return split.replace_schema_metadata(changes.schema.metadata)


def as_rows(changes: pa.Table) -> pa.Table:
    """The table's columns, then each change's serial, its operation, and the values that the log has left out."""
    names, count = own_names(changes), changes.num_rows
    if taken := {_SERIAL, _OPERATION, _UNCHANGED}.intersection(names):
        raise Misconfigured(f"{info_of(changes).label} has a column {min(taken)} of its own", "Rename it in `columns`.")
    marks = [pc.if_else(mask, name, pa.scalar(None, pa.string())) for name, mask in unchanged_in(changes).items()]
    listed = pa.nulls(count, pa.string())
    for mark in marks:
        listed = pc.coalesce(pc.binary_join_element_wise(listed, mark, ","), listed, mark)
    own = [(_SERIAL, NUMBER, changes[SERIAL].combine_chunks()), (_OPERATION, TEXT, changes[OPERATION].combine_chunks())]
    return make_table([*columns_of(changes.select(names)), *own, (_UNCHANGED, TEXT, listed)])
