"""Looks again into the gaps that a serial source has passed, and delivers the rows that have turned up there."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ismstream.model.clock import Clock
from ismstream.model.errors import NoSuchTable
from ismstream.producers.row_set import in_gaps
from ismstream.producers.source import LeaseHolder, NewBlock
from ismstream.producers.sources.serial.last_rows import is_emptied
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader
from ismstream.state.records import Entry

log = logging.getLogger("ismstream")
_BLOCKS_AT_ONCE = 20
_SERIALS_AT_ONCE = 500
_SECONDS_WHEN_BUSY = 60
_LONGEST_PAUSE = 300


@dataclass(frozen=True)
class Late:
    block: NewBlock
    has_marker: bool  # that ends its period


class LateRows:
    """Each gap is looked at less and less often, for as long as `guard.recheck` says, and again at each start."""

    def __init__(
        self,
        reader: SerialReader,
        periods: Periods,
        holder: LeaseHolder,
        clock: Clock,
        number: Callable[[PeriodView, int], None],
    ) -> None:
        """`number` fills in a period's missing automatic serials, beginning after the one that it is given."""
        self._number = number
        self._reader = reader
        self._periods = periods
        self._holder = holder
        self._clock = clock
        self._is_on = self._has_watches = reader.config.guard.method != "off" and reader.config.guard.recheck > 0
        self._busy_since: float | None = None
        holder.state.ledger.watch_now(holder.task.id)

    def expect(self) -> bool:
        """A block with gaps is about to be recorded. Returns whether they are to be watched."""
        self._has_watches |= self._is_on
        return self._is_on

    def note_poll(self, *, is_busy: bool) -> None:
        self._busy_since = (self._busy_since or self._clock()) if is_busy else None

    def find(self, view: PeriodView, position: SerialPosition) -> tuple[Late | None, bool]:
        """The next late rows, and whether further gaps are due for a look."""
        now, ledger, task = self._clock(), self._holder.state.ledger, self._holder.task.id
        if self._busy_since is not None and now <= self._busy_since + _SECONDS_WHEN_BUSY:
            return None, False
        self._busy_since = None
        due = ledger.watched(task, now, _BLOCKS_AT_ONCE) if self._has_watches else []
        if self._has_watches and not due:
            self._has_watches = ledger.has_watches(task)
        times: dict[int, float | None] = {}
        late = None
        for watched in due:
            if late := self._in_gaps_of(watched, view, position):
                break
            age, keep = now - watched.fetched_at, self._reader.config.guard.recheck
            times[watched.number] = now + min(max(1.0, age / 2), _LONGEST_PAUSE, keep - age) if age < keep else None
        if times:
            ledger.watch_again(task, self._holder.owner, times)
        return late, len(due) == _BLOCKS_AT_ONCE

    def _in_gaps_of(self, watched: Entry, current: PeriodView, position: SerialPosition) -> Late | None:
        reader, view = self._reader, PeriodView(watched.period, watched.date, watched.table)
        missing, found = in_gaps(watched.gaps), set(watched.found)
        try:
            if watched.gaps[-1][1] is None:
                self._number(view, max([watched.upto, *found]))
            limit = watched.row_count + 4 * len(found) + _SERIALS_AT_ONCE
            present = reader.serials(view, watched.gaps[0][0] - 1, watched.gaps[-1][1], limit)
        except NoSuchTable:
            return None
        serials = sorted({serial for serial in present if missing(serial) and serial not in found})
        rows = reader.some_of(view, serials[:_SERIALS_AT_ONCE]) if serials else None
        if not rows or (self._periods.in_place and is_emptied(reader, current, position)):
            return None
        late, reset, sent = sorted(set(rows.serials)), self._periods.reset, rows
        markers = self._periods.markers(rows, None) if reset.when == "end_marker" else None
        if markers and reset.withholds_marker:
            sent = rows.keep([not marked for marked in markers])
        log.warning(
            "%s: %d rows are delivered out of order, which turned up in a gap that was passed: serials %d to %d of %s",
            *(reader.name, len(sent), late[0], late[-1], view.date),
        )
        block = NewBlock(
            sent,
            view.period,
            view.date,
            view.table,
            late[0] - 1,
            late[-1],
            found_in=watched,
            late=late,
            withheld=len(rows) - len(sent),
        )
        return Late(block, bool(markers))
