"""Turns a batch of log messages into a block's tables of changes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.log.tables import LogColumn, LogTable
from ismstream.databases.postgresql.log import pgoutput
from ismstream.databases.postgresql.log.pgoutput import Batch, Decoded
from ismstream.databases.postgresql.log.snapshot import are_upto, type_of_column
from ismstream.databases.postgresql.log.stream import EPOCH
from ismstream.databases.postgresql.log.tables import read_tables
from ismstream.databases.postgresql.session import parse_text
from ismstream.databases.session import Session
from ismstream.model.table_changes import (
    DELETE,
    FLAG,
    INSERT,
    OLD,
    TRUNCATE,
    UNCHANGED,
    UPDATE,
    Columns,
    Mask,
    Numbers,
    make_changes,
    serials_by_place,
)
from ismstream.producers.sources.log.position import Known, Mark, Offset
from ismstream.producers.sources.log.postgresql.shapes import altered_between, as_sent, reads_as

_OPERATIONS = np.zeros(256, np.int64)
_OPERATIONS[[pgoutput.INSERT, pgoutput.UPDATE, pgoutput.DELETE]] = INSERT, UPDATE, DELETE


@dataclass
class _Gathered:
    """One table's changes, under the column names that it has after the last of them."""

    table: LogTable
    pieces: list[Decoded]
    truncations: list[int]
    former: dict[str, str | None]
    retyped: set[str]

    @property
    def places(self) -> Numbers:
        return np.concatenate([*(piece.places for piece in self.pieces), np.array(self.truncations, np.int64)])


class Decoder:
    """For one batch. `known` is what is known after it."""

    def __init__(self, known: Known, offset: Offset, session: Callable[[], Session]) -> None:
        self.known = known
        self.has_asked_catalog = False
        self._offset = offset
        self._session = session
        self._gathered: dict[int, _Gathered] = {}

    def _of(self, table: LogTable) -> _Gathered:
        return self._gathered.setdefault(table.oid, _Gathered(table, [], [], {}, set()))

    def _mark(self, table: LogTable, name: Mark) -> None:
        self.known = self.known.marking(table, name)

    def changes(self, batch: Batch, after: int) -> list[pa.Table]:
        """With the serials after `after`. The changes of tables that are not loaded yet are left out."""
        owners, partly = self.known.followed, None
        if self._offset.after and not (load := self.known.loads[0]).is_followed:
            owners, partly = {**owners, load.partition: self.known.by_oid[load.table]}, load.partition
        for piece in batch.rows(owners):
            own = self._of(owners[piece.table.oid])
            self._follow_shape(own, piece)
            own.pieces.append(self._loaded_part(own.table, piece) if piece.table.oid == partly else piece)
        for place, oids in batch.truncations():
            for table in {owners[oid].oid: owners[oid] for oid in oids if oid in owners}.values():
                if oids.issuperset(one.oid for one in table.partitions):
                    self._of(table).truncations.append(place)
                else:
                    self._mark(table, "to_replace")
        # A new shape counts only with a change that carries it to the sinks.
        now = {oid: own.table for oid, own in self._gathered.items() if len(own.places)}
        if any(table is not self.known.by_oid[oid] for oid, table in now.items()):
            self.known = replace(self.known, tables=tuple(now.get(one.oid, one) for one in self.known.tables))
        # Of tables that are truncated together, children come first.
        gathered = [self._gathered[one.oid] for one in self.known.tables[::-1] if one.oid in now]
        if not gathered:
            return []
        commits = np.array(batch.transactions, np.int64)
        split = serials_by_place([own.places for own in gathered], after)
        return [self._table(own, numbers, commits) for own, numbers in zip(gathered, split, strict=True)][::-1]

    def _catalog(self, table: LogTable) -> dict[str, LogColumn]:
        self.has_asked_catalog = True
        found = read_tables(self._session(), "", lambda *names: names == (table.schema, table.name))
        return {column.name: column for one in found if one.oid == table.oid for column in one.columns}

    def _follow_shape(self, own: _Gathered, piece: Decoded) -> None:
        old, sent = own.table, piece.table
        has_key = sent.is_full or not sent.identity or set(sent.identity) == set(old.key)
        if has_key and {(one.name, one.type, one.modifier) for one in old.columns} == set(sent.columns):
            return
        new, is_guess = as_sent(old, sent, lambda: self._catalog(old))
        own.table, altered = new, altered_between(old, new)
        if is_guess or altered.is_in_doubt:
            self._mark(old, "to_read_again")
        if self._offset.after and self.known.loads[0].table == old.oid and new.key != old.key:
            self._mark(old, "to_replace")  # The key up to which it is loaded means nothing now.
        types = {altered.renamed(column.name): column.type for column in old.columns}
        is_unreadable = any(
            one.name in altered.converted and not reads_as(types[one.name], one.type) for one in new.columns
        )
        is_unreadable |= set(new.key) != set(map(altered.renamed, old.key)) and any(map(_has_only_keys, own.pieces))
        if set(new.key).intersection(altered.converted) or (is_unreadable and own.pieces):
            self._mark(old, "to_replace")
        if is_unreadable:  # The earlier changes have values of the former type, or the former key.
            own.pieces = []

        def renamed(columns: dict[str, Any]) -> dict[str, Any]:
            return {new: values for name, values in columns.items() if (new := altered.renamed(name))}

        own.pieces = [
            replace(one, values=renamed(one.values), old=renamed(one.old), unchanged=renamed(one.unchanged))
            for one in own.pieces
        ]
        own.former = altered.former | {name: now and altered.renamed(now) for name, now in own.former.items()}
        own.retyped = {*filter(None, map(altered.renamed, own.retyped)), *altered.retyped}
        if reused := own.former.keys() & set(new.names):  # No sink can tell the old column from the new one.
            own.former = {name: now for name, now in own.former.items() if name not in reused}
            self._mark(old, "to_read_again")

    def _loaded_part(self, table: LogTable, piece: Decoded) -> Decoded:
        """The changes up to the last key that was loaded. A row whose key crosses it comes or goes."""
        if table.oid in self.known.to_replace:
            return replace(piece, **_kept(piece, np.zeros(len(piece.places), np.bool_)))

        def loaded(columns: dict[str, pa.Array]) -> Mask:
            keys = [columns[name] for name in table.key]
            return np.array(are_upto(self._session(), table, keys, self._offset.after or ()), np.bool_)

        is_in = loaded(piece.values)
        was_in = loaded(piece.old) if piece.old else is_in
        comes, goes = is_in & ~was_in, was_in & ~is_in
        if any((mask & comes).any() for mask in piece.unchanged.values()):
            self._mark(table, "to_replace")  # The log lacks one of its values.
            comes[:] = is_in[:] = was_in[:] = False
        values = {
            name: pc.if_else(goes, piece.old.get(name, pa.scalar(None, pa.string())), array)
            for name, array in piece.values.items()
        }
        kinds = np.select([comes, goes], [np.uint8(pgoutput.INSERT), np.uint8(pgoutput.DELETE)], piece.kinds)
        old = {name: pc.if_else(comes, values[name], array) for name, array in piece.old.items()}
        unchanged = {name: mask & ~goes for name, mask in piece.unchanged.items()}
        piece = replace(piece, kinds=kinds, values=values, old=old, unchanged=unchanged)
        return replace(piece, **_kept(piece, is_in | was_in))

    def _table(self, own: _Gathered, serials: Numbers, commits: Numbers) -> pa.Table:
        table, pieces, truncations = own.table, own.pieces, len(own.truncations)
        is_full = all(piece.table.is_full for piece in pieces if piece.table.identity) if pieces else table.is_full
        with_old = (table.names if is_full else table.key) if any(piece.old for piece in pieces) else ()
        order = np.argsort(serials) if len(pieces) + truncations > 1 else None
        columns: dict[str, Columns] = defaultdict(list)
        for column in table.columns:
            name, type_ = column.name, type_of_column(self._session(), column.type, column.modifier)
            filler = pa.scalar(column.default, pa.string())  # for changes from before the column
            new = [one.values[name] if name in one.values else pa.repeat(filler, len(one.places)) for one in pieces]
            texts = [*new, pa.nulls(truncations, pa.string())]
            if name in with_old:  # Both are parsed at once, so that both have the same form.
                texts += [*(one.old.get(name, same) for one, same in zip(pieces, new, strict=True)), texts[-1]]
            values = parse_text(pa.concat_arrays(texts), type_)
            columns[""].append((name, type_, values[: len(serials)]))
            columns[OLD] += [(OLD + name, type_, values[len(serials) :])] * (name in with_old)
            if any(name in one.unchanged for one in pieces):
                masks = [one.unchanged.get(name, np.zeros(len(one.places), np.bool_)) for one in pieces]
                flags = np.concatenate([*masks, np.zeros(truncations, np.bool_)])
                columns[UNCHANGED].append((UNCHANGED + name, FLAG, pa.array(flags)))
        operations = np.concatenate([*(_OPERATIONS[one.kinds] for one in pieces), np.full(truncations, TRUNCATE)])
        _, lsn, time, xid = commits[np.searchsorted(commits[:, 0], own.places, "right") - 1].T
        about = [pa.array(lsn), pa.array(xid), pa.array(time + EPOCH * 10**6, pa.timestamp("us", "UTC"))]
        info = replace(self.known.info(table), is_full=is_full, former=own.former, retyped=tuple(sorted(own.retyped)))
        changes = make_changes(info, serials, operations, about, [one for some in columns.values() for one in some])
        return changes if order is None else changes.take(pa.array(order))


def _has_only_keys(piece: Decoded) -> bool:
    """Whether it names old rows by their key alone."""
    return not piece.table.is_full and bool(piece.old or (piece.kinds == pgoutput.DELETE).any())


def _kept(piece: Decoded, mask: Mask) -> dict[str, Any]:
    return {
        "places": piece.places[mask],
        "kinds": piece.kinds[mask],
        "values": {name: array.filter(mask) for name, array in piece.values.items()},
        "old": {name: array.filter(mask) for name, array in piece.old.items()},
        "unchanged": {name: flags[mask] for name, flags in piece.unchanged.items()},
    }
