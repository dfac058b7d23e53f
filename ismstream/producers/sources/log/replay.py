"""Delivers dead letters from a log. What goes is the row as it is at a snapshot, so nothing newer is overwritten."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from ismstream.databases.log.snapshot import Snapshot
from ismstream.model.columns import columns_of, make_table
from ismstream.model.table_changes import DELETE, OLD, READ, SCHEMA, UPDATE, info_of, old_rows, operations_of, own_names
from ismstream.producers.privacy import Privacy
from ismstream.producers.sources.log.loading import Draft
from ismstream.state.dead_letter_rows import row_of
from ismstream.state.records import DeadLetter


def add_replays(draft: Draft, snapshot: Snapshot, letters: Sequence[DeadLetter], privacy: Privacy) -> str | None:
    """The letters are of one table, and have the same columns. Returns why their rows cannot be found, if so."""
    first = row_of(letters[0])
    was, names = info_of(first), own_names(first)
    table = next((one for one in draft.known.tables if draft.known.info(one).label == was.label), None)
    if table is None:
        return "its table is no longer followed under that name"
    is_full = was.is_full and set(names) == set(table.names)
    is_full = is_full and not any(privacy.hides(was, name) for name in names)
    if table.key and table.key != was.key:
        return "its table has another key now"
    if not (table.key or is_full):
        return "its table has no key, and the letter lacks a value for some of the table's present columns"
    info, blank = replace(draft.known.info(table), is_full=is_full), snapshot.reader.blank_row(table)
    key, known = table.key or table.names, table.names if is_full else table.key

    def add(operation: int, row: pa.Table, old: pa.Table) -> None:
        given = {name: array for name, _, array in columns_of(row)}
        own = [(name, type_, given.get(name, array)) for name, type_, array in columns_of(blank)]
        before = [(OLD + name, type_, array) for name, type_, array in columns_of(old.select(known))]
        draft.add(info, make_table([*own, *before]), operation)

    def find(image: pa.Table) -> pa.Table | None:
        return snapshot.find(table, dict(zip(key, snapshot.reader.key_texts(image, key, 0), strict=True)))

    add(SCHEMA, blank, blank)
    for change in map(row_of, letters):
        [operation], old = operations_of(change), old_rows(change, known)
        if has_old := operation in (UPDATE, DELETE):
            if (row := find(old)) is None:
                add(DELETE, old, old)
            elif table.key:  # Without a key, an equal row may be another one.
                add(UPDATE, row, old)
        is_other = not (has_old and table.key and old.select(key).to_pylist() == change.select(key).to_pylist())
        if operation != DELETE and is_other and (row := find(change)) is not None:
            add(READ, row, row)
    return None
