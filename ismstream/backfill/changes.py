"""A backfill or a repair from a log or a timestamp source. Each row goes as it is at that place in the order."""

import json
from collections.abc import Generator
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pyarrow as pa

from ismstream.backfill.reader import PartReader, Step
from ismstream.config.timestamp import TimestampSource
from ismstream.databases.keyset import with_keys
from ismstream.databases.log.snapshot import Snapshot
from ismstream.databases.log.tables import LogTable
from ismstream.databases.values.canonical import keys_not_in
from ismstream.model.block import pack_as_text, unpack_text
from ismstream.model.columns import columns_of, make_table, tighten
from ismstream.model.errors import Diverged
from ismstream.model.table_changes import DELETE, READ, TRUNCATE, UPDATE, Numbers, TableInfo, loaded, stacked
from ismstream.producers.source import Fetch
from ismstream.producers.sources.log.loading import Draft
from ismstream.producers.sources.log.position import Offset
from ismstream.producers.sources.log.source import LogReader
from ismstream.producers.sources.timestamp.deletions import Deletions
from ismstream.producers.sources.timestamp.reader import TIME
from ismstream.producers.sources.timestamp.source import TimestampReader, with_block
from ismstream.state.records import Position


class _ChangePart(PartReader):
    def corrections(self, info: TableInfo, keys: pa.Table, found: pa.Table) -> tuple[TableInfo, pa.Table, Numbers]:
        """A delete for each key that the source lacks, and then the rows that it has."""
        if tuple(keys.column_names) != info.key:
            raise Diverged(f"the key of {info.label} has changed meanwhile")
        self.note_size(found)
        gone = keys_not_in(keys, found.select(info.key))
        gone = gone[:0] if self.part.found == "read" else gone  # It has gone since the plan, as the log will tell.
        given = {name: array for name, _, array in columns_of(gone)}
        nulls = ((name, type_, pa.nulls(len(gone), array.type)) for name, type_, array in columns_of(found))
        deleted = make_table((name, type_, given.get(name, array)) for name, type_, array in nulls)
        found = found if self.part.found else found[:0]
        operations = np.repeat([DELETE, UPDATE if self.part.found == "update" else READ], [len(gone), len(found)])
        # Without an old row, an update that the sink's `where` does not take deletes.
        is_full = info.is_full and self.part.found == "read"
        return replace(info, is_full=is_full), tighten(stacked([deleted, found])), operations

    def wanted(self, info: TableInfo, rows: pa.Table) -> pa.Table:
        chosen = self.chosen(self.source.privacy.hide(rows, info)) if self.backfill.plan.where else None
        return tighten(rows if chosen is None else rows.take(chosen))


class TimestampPart(_ChangePart):
    def step(self, position: Position, cursor: Any, limit: int) -> Step:
        source = cast(TimestampReader, self.source)
        deletions = Deletions(cast(TimestampSource, source.context.service.source))
        with source.rows() as timed:
            info, operations = timed.info, np.array([TRUNCATE])
            if self.part.kind == "keys":
                keys, cursor = self.next_keys(cursor, limit)
                found = with_keys(timed.session, timed.relation, keys).drop_columns(TIME)
                info, rows, operations = self.corrections(info, keys, found.filter(pa.array(~deletions.among(found))))
                count = len(keys)
            elif self.part.kind == "replace" and cursor is None:
                rows, cursor, count = timed.blank().drop_columns(TIME).take(pa.nulls(1, pa.int64())), "", 0
            else:
                after, limit = unpack_text(source.privacy.unseal(cursor)) if cursor else None, self.fitting(limit)
                read, is_cut = timed.in_key_order(after, limit, source.context.budget)
                self.note_size(read)
                count, has_more = len(read), is_cut or len(read) == limit
                cursor = (
                    source.privacy.seal(pack_as_text(read.select(info.key).take([count - 1]))) if has_more else None
                )
                rows = self.wanted(info, read.filter(pa.array(~deletions.among(read))).drop_columns(TIME))
                operations = np.full(len(rows), READ)
        fetch = with_block(position, loaded(info, rows, position.serial, 0, operations))
        return Step(replace(fetch, is_replay=True), cursor, count)


class LogPart(_ChangePart):
    """It reads at snapshots that meet the log, and between two of them the log is played.

    A table that is emptied first may have no key. It is read at one snapshot, and begun again if that is lost.
    """

    turn_seconds = 5.0
    _pieces: Generator[tuple[pa.Table, bool]] | None = None
    _rest: tuple[pa.Table, bool] | None = None  # of a piece that did not fit into a block
    _is_whole_at_snapshot = False

    def close(self) -> None:
        self._end_read()
        self.holds = self._is_whole_at_snapshot = False

    def _end_read(self) -> None:
        if self._pieces is not None:
            self._pieces.close()
        self._pieces = self._rest = None

    def step(self, position: Position, cursor: Any, limit: int) -> Step:
        source, offset, outcome = cast(LogReader, self.source), Offset.of(position.offset), list[tuple[Any, int]]()
        if self.part.kind == "position":
            self.holds = True
            fetch = source.renew(position) if offset.gaps == self.part.after else None
            fetch = fetch or (None if offset.lsn else source.fetch(position))
            return Step(fetch or Fetch(position, is_replay=True))

        def fill(draft: Draft, snapshot: Snapshot) -> None:
            table = next((one for one in draft.known.tables if draft.known.info(one).label == self.part.table), None)
            if table is None:
                raise Diverged(f"{self.part.table} is no longer followed")
            read = self._keys if self.part.kind == "keys" else self._scan
            outcome.append(read(draft, snapshot, table, cursor, limit))

        source.leave_snapshot = self.close
        fetch = source.advance(position, fill, keeps_snapshot=True)
        return Step(fetch, *outcome[0]) if outcome else Step(fetch)

    def _keys(self, draft: Draft, snapshot: Snapshot, table: LogTable, cursor: Any, limit: int) -> tuple[Any, int]:
        keys, cursor = self.next_keys(cursor, limit)
        found = stacked([snapshot.reader.blank_row(table)[:0], *snapshot.among(table, keys)])
        info, rows, operations = self.corrections(draft.known.info(table), keys, found)
        if rows.num_rows:
            draft.add(info, rows, operations)
        return cursor, len(keys)

    def _scan(self, draft: Draft, snapshot: Snapshot, table: LogTable, cursor: Any, limit: int) -> tuple[Any, int]:
        info, privacy, shape = draft.known.info(table), self.source.privacy, [table.oid, *table.key]
        if not table.key and self.part.kind != "replace":
            raise Diverged(f"{info.label} has lost its key meanwhile")
        if cursor is None or cursor["of"] != shape or (self.part.kind == "replace" and not self._is_whole_at_snapshot):
            self._end_read()
            cursor = {"of": shape, "partition": 0, "after": None}
            self.holds = self._is_whole_at_snapshot = self.part.kind == "replace"
            if self.part.kind == "replace":
                draft.add(info, snapshot.reader.blank_row(table), TRUNCATE)
                return cursor, 0
        left = sorted(one for one in table.partitions if one.oid >= cursor["partition"])
        if not left:
            return None, 0
        if self._pieces is None:
            is_begun = cursor["after"] and left[0].oid == cursor["partition"]
            after = json.loads(privacy.unseal(cursor["after"])) if is_begun else None
            self._pieces = snapshot.rows(table, left[0], after, self.source.context.budget // 2)
        (rows, has_more), self._rest = self._rest or next(self._pieces), None
        if rows.num_rows > limit:
            rows, has_more, self._rest = rows[:limit], True, (rows[limit:], has_more)
        if (wanted := self.wanted(info, rows)).num_rows:
            draft.add(info, wanted, READ)
        if not has_more:
            self._end_read()
            return cursor | {"partition": left[1].oid, "after": None} if left[1:] else None, len(rows)
        if rows.num_rows:
            last = privacy.seal(json.dumps(snapshot.reader.key_texts(rows, table.key, len(rows) - 1)))
            cursor = cursor | {"partition": left[0].oid, "after": last}
        return cursor, len(rows)
