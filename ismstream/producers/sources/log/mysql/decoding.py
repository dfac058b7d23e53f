"""Turns a batch of transactions into a block's tables of changes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ismstream.databases.log.tables import LogColumn, LogTable
from ismstream.databases.mysql.log.charsets import Charsets
from ismstream.databases.mysql.log.column_types import as_logged, is_logged_as
from ismstream.databases.mysql.log.events import Rows
from ismstream.databases.mysql.log.images import Images
from ismstream.databases.mysql.log.server import BinaryLog
from ismstream.databases.mysql.log.snapshot import MySqlReader
from ismstream.databases.mysql.log.stream import Transaction
from ismstream.databases.mysql.log.table_map import SentTable
from ismstream.databases.mysql.log.tables import read_tables
from ismstream.databases.mysql.log.values import values_of
from ismstream.model.cascades import Name
from ismstream.model.errors import Misconfigured
from ismstream.model.table_changes import DELETE, INSERT, UPDATE, Columns, Mask, make_changes, serials_by_place
from ismstream.producers.sources.log.alterations import between
from ismstream.producers.sources.log.loading import Draft
from ismstream.producers.sources.log.mysql.cascades import cascades_of
from ismstream.producers.sources.log.mysql.ddl import converts, follow_statement, loading_anew, named_in
from ismstream.producers.sources.log.mysql.row_changes import RowChanges
from ismstream.producers.sources.log.selection import Selection

_INTERNAL = ("DB_ROW_HASH_", "!hidden!")  # columns behind an index, which no SELECT shows


class Decoder:
    """For one batch. It leaves the draft with the changes, and with what is known after them."""

    def __init__(self, draft: Draft, selection: Selection, log: BinaryLog, charsets: Charsets) -> None:
        self._draft = draft
        self._selection = selection
        self._log = log
        self._charsets = charsets
        self._reader = MySqlReader(log.session)

    def _wanted(self, tables: Sequence[LogTable]) -> list[LogTable]:
        """A table that the config has dropped is passed over, and would be loaded anew if it came back."""
        found = []
        for table in tables:
            if self._selection.is_wanted(*table.place):
                found.append(table)
            else:
                self._draft.known = self._draft.known.marking(table, "to_replace")
        return found

    def add(self, batch: Sequence[Transaction]) -> None:
        draft, fold = self._draft, self._log.folded
        for transaction in batch:
            for statement in transaction.statements:
                tables = self._wanted(named_in(statement, draft.known.tables, fold))
                follow_statement(draft, statement, tables, self._reader, transaction.begin.committed_at)
        events = [rows for transaction in batch for rows in transaction.rows]
        places: dict[Name, list[int]] = defaultdict(list)
        for place, rows in enumerate(events):
            places[rows.table.name].append(place)
        places, found = {fold(name): own for name, own in places.items()}, list[RowChanges]()
        for table in self._wanted([one for one in draft.known.tables if fold(one.place) in places]):
            try:
                found += self._changes(table, events, places[fold(table.place)])
            except Misconfigured as error:
                raise Misconfigured(f"{table.sql}: {error.cause}", error.remedy or loading_anew(table)) from None
        if found := [changes for changes in found if len(changes.places)]:
            self._number(found, batch)

    def _changes(self, table: LogTable, events: Sequence[Rows], places: list[int]) -> list[RowChanges]:
        """The table's own, and the cascades that they cause."""
        draft, own = self._draft, [events[place] for place in places]
        is_parent = any(one.parent == table.place for other in draft.known.tables for one in other.references)
        if any(rows.table is not own[0].table and rows.table != own[0].table for rows in own):
            draft.known = draft.known.marking(table, "to_replace")  # DDL that was not logged has come between.
            places = [place for place in places if events[place].table == own[-1].table]
            own = [events[place] for place in places]
        if not (draft.has_rows_of(table) or is_parent):
            return []
        if any(rows.images is None for rows in own):
            raise Misconfigured(
                "a change was logged without all values: see binlog_row_image and binlog_row_value_options"
            )
        new = self._as_sent(table, own[0].table)
        images = Images(own[0].table.columns, [rows.images or b"" for rows in own])
        types = {column.name: self._reader.column_type(column) for column in new.columns}
        columns: Columns = [
            (name, types[name], values_of(cells, types[name], self._charsets))
            for cells in images
            if (name := cells.column.name) in types
        ]
        operations = np.array([rows.operation for rows in own])[images.events]
        firsts = np.flatnonzero((operations != UPDATE) | (images.ordinals % 2 == 0))
        operations, of_event = operations[firsts], images.events[firsts]
        order = np.array(places)[of_event] << 32 | images.ordinals[firsts] << 1
        changes = RowChanges(
            draft.known.info(table), columns, operations, firsts + (operations == UPDATE), firsts, order
        )
        has_cascaded = np.array([rows.has_cascaded for rows in own])[of_event]
        cascades = list(cascades_of(draft, table, changes, has_cascaded)) if is_parent else []
        if not draft.has_rows_of(table):
            return cascades
        changes = changes if table.oid in draft.known.followed else self._loaded_part(new, changes)
        # A new shape counts only with a change that carries it to the sinks.
        if new is not table and len(changes.places):
            altered = between(table, new, converts)
            changes = replace(changes, info=replace(changes.info, former=altered.former, retyped=altered.retyped))
            tables = (replace(one, columns=new.columns) if one.oid == new.oid else one for one in draft.known.tables)
            draft.known = replace(draft.known, tables=tuple(tables))
        return [changes, *cascades]

    def _as_sent(self, table: LogTable, sent: SentTable) -> LogTable:
        draft, known = self._draft, {column.name: column for column in table.columns}
        names = [one.name for one in sent.columns if one.name in known or not one.name.startswith(_INTERNAL)]
        logged = [as_logged(one, self._charsets) for one in sent.columns if one.name in names]
        changed = {one.name for one in logged if one.name not in known or not is_logged_as(known[one.name], one)}
        if not changed and set(names) == known.keys():
            return table
        draft.is_of_log = False  # The catalog may give another answer next time.
        found = read_tables(self._log, lambda *name: name == table.place)
        now = {column.name: column for one in found for column in one.columns}

        def typed(column: LogColumn) -> LogColumn:
            if column.name not in changed:
                return known[column.name]
            later = now[column.name] if column.name in now and is_logged_as(now[column.name], column) else column
            before = known.get(column.name, column)  # The catalog may be ahead of the log in these two.
            return later._replace(nullable=before.nullable, version=before.version)

        new = replace(table, columns=tuple(map(typed, logged)))
        altered = between(table, new, converts)
        if {*altered.former, *altered.converted}.intersection(table.key):
            draft.known = draft.known.marking(table, "to_replace")
        elif altered.former or altered.converted or not draft.known.is_altered:
            draft.known = draft.known.marking(table, "to_read_again")
        return new

    def _loaded_part(self, table: LogTable, changes: RowChanges) -> RowChanges:
        """The changes up to the last key that was loaded. A row whose key crosses it comes or goes."""
        keys = [changes.images(name) for name in table.key]
        is_loaded: Mask = np.array(self._reader.are_upto(table, keys, self._draft.offset.after or ()), np.bool_)
        is_in, was_in = is_loaded[changes.new], is_loaded[changes.old]
        return replace(
            changes,
            operations=np.select([~was_in, ~is_in], [INSERT, DELETE], changes.operations),
            new=np.where(is_in, changes.new, changes.old),
            old=np.where(was_in, changes.old, changes.new),
        ).kept(is_in | was_in)

    def _number(self, found: Sequence[RowChanges], batch: Sequence[Transaction]) -> None:
        draft = self._draft
        serials = serials_by_place([changes.places for changes in found], draft.serial)
        begins = [transaction.begin for transaction in batch]
        commits = np.array([(one.lsn, one.gtid[1] if one.gtid else -1, one.committed_at) for one in begins], np.int64)
        of_event = np.repeat(np.arange(len(batch)), [len(transaction.rows) for transaction in batch])
        for changes, own in zip(found, serials, strict=True):
            lsn, number, time = commits[of_event[changes.places >> 32]].T
            about = [pa.array(lsn), pa.array(number, mask=number < 0), pa.array(time, pa.timestamp("us", "UTC"))]
            draft.put(make_changes(changes.info, own, changes.operations, about, changes.columns()))
        draft.serial += sum(map(len, serials))
