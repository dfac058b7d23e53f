"""A backfill or a repair from a serial source. Its blocks can be read again, as the source's own can."""

from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any, cast

import pyarrow as pa

from ismstream.backfill.later_keys import LaterKeys
from ismstream.backfill.reader import PartReader, Step
from ismstream.model.block import pack_as_text
from ismstream.model.columns import SERIAL, read_serial
from ismstream.model.errors import Diverged
from ismstream.producers.row_set import RowSet, in_gaps
from ismstream.producers.source import Fetch, NewBlock
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import PeriodView
from ismstream.producers.sources.serial.source import SerialSource
from ismstream.state.records import Position

_SERIALS_AT_ONCE = 1000


class SerialPart(PartReader):
    _late: set[int]  # the serials that have turned up late for its sinks, up to the block `_looked_at`
    _looked_at: int | None = None

    @property
    def _source(self) -> SerialSource:
        return cast(SerialSource, self.source)

    @cached_property
    def _view(self) -> PeriodView:
        return PeriodView(self.part.period, date.fromisoformat(self.part.date), self.part.table)

    @cached_property
    def _later(self) -> LaterKeys:
        since = self.part.after if self.part.kind == "keys" else self.part.upto
        joined = self.holder.state.tasks.get(self.holder.task.service).sinks[sink := self.part.sinks[0]].joined_after
        block = self.backfill.first_block - 1 if self.part.kind == "keys" else joined
        return LaterKeys(self._source, sink, self.part.key, since, block)

    def step(self, position: Position, cursor: Any, limit: int) -> Step:
        step = (self._keys if self.part.kind == "keys" else self._scan)(position, cursor, limit)
        # After the read, which is void if the table was emptied and refilled before it.
        is_over = position.period != self.part.period or SerialPosition.of(position).rewinding
        if is_over and (self._source.periods.in_place or (self.part.key and self.part.kind == "scan")):
            raise Diverged("the source has begun a new period meanwhile")
        return step

    def _step(self, position: Position, rows: RowSet | None, after: int, upto: int, **own: Any) -> Fetch:
        view = self._view
        return Fetch(position, NewBlock(rows, view.period, view.date, view.table, after, upto, **own), is_replay=True)

    def _scan(self, position: Position, cursor: int | None, limit: int) -> Step:
        part, after = self.part, self.part.after if cursor is None else cursor
        read = next(self._source.reader.scan(self._view, after, part.upto, self.fitting(limit)))
        self.note_size(read.rows)
        rows = self._without_delivered(read, after) if read else read
        if rows and (chosen := self.chosen(rows.rows)) is not None:
            rows = RowSet.of(rows.rows.take(chosen), rows.column)
        if rows and part.key:
            rows = rows.keep(self._later.without_later_row(position, rows))
        upto, covers = read.serials[-1] if read else part.upto, not self.backfill.plan.where
        last = rows.serials[-1] if rows else after
        gaps = [*rows.gaps(after), *[(last + 1, upto)] * (last < upto)]
        fetch = self._step(position, rows or None, after, upto, late=[], gaps=gaps)
        about = {"covers": covers and self.backfill.plan.destinations[part.sinks[0]], "overwrites": part.overwrites}
        return Step(
            fetch if rows or covers else replace(fetch, block=None),
            upto if upto < part.upto else None,
            len(read),
            about,
        )

    def _without_delivered(self, rows: RowSet, after: int) -> RowSet:
        """Without end markers, and without late rows that the sinks have, or will get once they are found."""
        periods, ledger, task = self._source.periods, self.holder.state.ledger, self.holder.task
        rows = periods.marker_filter(self._view)(rows)
        for watched in ledger.watched_between(task.id, self.part.period, after, rows.serials[-1]) if rows else ():
            is_missing, found = in_gaps(watched.gaps), set(watched.found)
            rows = rows.keep([serial in found or not is_missing(serial) for serial in rows.serials])
        if self.part.kind == "keys" or self.part.overwrites:
            return rows
        now = self.holder.state.tasks.get(task.service)
        if self._looked_at is None:
            self._late, self._looked_at = set(), now.sinks[self.part.sinks[0]].joined_after
        for entry in ledger.entries(task.id, self._looked_at + 1, now.last_block, behind=True):
            self._late.update(entry.late or () if entry.period == self.part.period and not entry.replay_for else ())
        self._looked_at = now.last_block
        return rows.keep([serial not in self._late for serial in rows.serials]) if self._late else rows

    def _keys(self, position: Position, cursor: list[int] | None, limit: int) -> Step:
        listed, following = self.next_keys(cursor, min(limit, _SERIALS_AT_ONCE))
        count = len(listed)
        if self.part.key:  # A key that has a later row is put right by that.
            listed = listed.filter(pa.array(self._later.without_later_key(position, listed.drop_columns(SERIAL))))
        highest = position.serial if position.period == self.part.period else None
        serials = {read_serial(serial) for serial in listed[SERIAL].drop_null().to_pylist()}
        among = sorted(serial for serial in serials if highest is None or serial <= highest)
        rows = None
        if among:
            rows = self._source.reader.between(self._view, among[0] - 1, among[-1], among)
            self.note_size(rows.rows)
            rows = self._without_delivered(rows, among[0] - 1) if rows else rows
        if not len(listed):
            return Step(Fetch(position, is_replay=True), following, count)
        late = sorted(set(rows.serials)) if rows else []
        fetch = self._step(position, rows or None, late[0] - 1 if late else 0, late[-1] if late else 0, late=late)
        about = {"overwrites": True, "keys": pack_as_text(listed.drop_columns(SERIAL))}
        return Step(fetch, following, count, about)
