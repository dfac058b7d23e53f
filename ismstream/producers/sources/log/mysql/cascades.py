"""Makes the cascades that a parent's changes have caused, since the log leaves their rows out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.log.tables import LogTable
from ismstream.model.cascades import Reference, Step, reached
from ismstream.model.table_changes import DELETE, UPDATE, Columns, Mask
from ismstream.producers.sources.log.loading import Draft
from ismstream.producers.sources.log.mysql.row_changes import RowChanges


def cascades_of(draft: Draft, parent: LogTable, changes: RowChanges, has_cascaded: Mask) -> Iterator[RowChanges]:
    """For each foreign key: changes to its table, whose key is the foreign key's columns."""
    tables = {table.place: table for table in draft.known.tables}
    references = [one for table in draft.known.tables for one in table.references]
    values = {name: (type_, array) for name, type_, array in changes.values}
    for reference in (one for one in references if one.parent == parent.place):
        child = tables[reference.table]
        if not values.keys() >= set(reference.parent_columns):  # Another table has taken the parent's name.
            draft.known = draft.known.marking(child, "to_replace")
            continue
        keys = [values[name] for name in reference.parent_columns]
        own = changes.kept(has_cascaded & _acting(reference, changes, [array for _, array in keys]))
        if not len(own.places):
            continue
        is_update = own.operations == UPDATE
        firsts = [reference.after(()) if not is_update.all() else None, is_update.any() and reference.after(values)]
        steps = reached([step for step in firsts if step], references)
        _mark_unreachable(draft, steps, references)
        if not draft.has_rows_of(child):
            continue
        sets_null = np.where(is_update, reference.on_update == "set null", reference.on_delete == "set null")
        count, chain = len(keys[0][1]), dict.fromkeys(step.reference for step in steps)
        with_null: Columns = [
            (name, type_, pa.concat_arrays([array, pa.nulls(1, array.type)]))
            for name, (type_, array) in zip(reference.columns, keys, strict=True)
        ]
        info = replace(draft.known.info(child), key=reference.columns, is_full=False, cascade=tuple(chain))
        operations = np.where(is_update | sets_null, UPDATE, DELETE)
        yield RowChanges(info, with_null, operations, np.where(sets_null, count, own.new), own.old, own.places + 1)


def _acting(reference: Reference, changes: RowChanges, keys: Sequence[pa.Array]) -> Mask:
    is_whole, has_moved = np.ones(len(changes.places), np.bool_), np.zeros(len(changes.places), np.bool_)
    for array in keys:
        old, new = array.take(pa.array(changes.old)), array.take(pa.array(changes.new))
        is_whole &= np.asarray(old.is_valid())
        has_moved |= np.asarray(pc.not_equal(old, new).fill_null(True))
    is_deleted = changes.operations == DELETE
    return is_whole & np.where(is_deleted, bool(reference.on_delete), has_moved & bool(reference.on_update))


def _mark_unreachable(draft: Draft, steps: Sequence[Step], references: Sequence[Reference]) -> None:
    """A mirror finds a cascade's rows through its own tables, which a load may not have finished."""
    tables = {table.place: table for table in draft.known.tables}
    for step in steps:
        table = tables[step.reference.table]
        if table.oid in draft.known.followed and draft.has_rows_of(table):
            continue
        beyond = [tables[one.reference.table] for one in reached(step.onward(references), references)]
        for other in (*beyond, *[table] * bool(set(step.sets) & set(table.key))):
            draft.known = draft.known.marking(other, "to_replace") if draft.has_rows_of(other) else draft.known
