"""Decides what the next block is, and records it in the ledger."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from ismstream.model import faults
from ismstream.model.clock import Clock, wall_clock
from ismstream.model.errors import Misconfigured, NoSuchTable, Superseded
from ismstream.model.handlers import load_handler
from ismstream.producers.replay import one_block, rows_of_letters
from ismstream.producers.row_set import RowSet, in_gaps
from ismstream.producers.sources.serial.continuity import Continuity
from ismstream.producers.sources.serial.exact_guards import choose_guard
from ismstream.producers.sources.serial.guard import Guard, listed, still_open
from ismstream.producers.sources.serial.last_rows import LAST_ROWS, is_emptied, last_rows_in, last_rows_now
from ismstream.producers.sources.serial.numbering import Numbering
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.reader import BEFORE_ALL, PeriodView, SerialReader
from ismstream.state.records import Entry, Gap, Position, Task
from ismstream.state.store import State

log = logging.getLogger("ismstream")
_RECHECKS_AT_ONCE = 20
_LATE_SERIALS_AT_ONCE = 500
_RECHECK_WHEN_BUSY = 60
_LONGEST_RECHECK_PAUSE = 300


@dataclass(frozen=True)
class Poll:
    entry: Entry | None = None
    row_set: RowSet | None = None
    again: bool = False  # There is more to do at once.
    waiting: str | None = None
    held: bool = False  # Rows or a reset are held up by what `waiting` names.


class Poller:
    def __init__(
        self,
        source: SerialReader,
        state: State,
        task: Task,
        owner: str,
        divider: str | None = None,
        clock: Clock = wall_clock,
    ) -> None:
        self.source = source
        self.periods = Periods(source, clock)
        self.last_block = task.last_block
        self._config = source.config
        self.state = state
        self.task = task
        self._owner = owner
        self._clock = clock
        self._divide = load_handler(divider, source.folder) if divider else None
        self._watches = self._config.guard.method != "off" and self._config.guard.recheck > 0
        self._guard: Guard | None = None
        self._closing_writers: set[str] | None = None
        self._busy_since: float | None = None
        self._refetched = False
        self._has_watches = self._watches
        self._continuity = Continuity(source, self.periods, state.ledger, task.id)
        self._generation = 0
        self._noted: dict[str, Any] = {}
        start = self._config.start_after if self._config.given("start_after") else None
        origin = f"{start} {self._config.start_date}"
        if task.position is None or (task.last_block == 0 and task.origin != origin):
            self._move(first_position(source, self.periods), origin=origin)
        else:
            self._take(task.position)
        state.ledger.watch_now(task.id)

    def _move(self, position: Position, **noted: Any) -> None:
        self.state.ledger.move(self.task.id, self._owner, self.last_block, position, **noted)
        self._take(position)

    def _take(self, position: Position) -> None:
        """Begin at a position that does not continue the last one."""
        self.position = position
        self.view = self.source.view(position.period, position.date)
        self._guard, self._closing_writers = None, None

    @property
    def guard(self) -> Guard:
        if self._guard is None:
            self._guard = choose_guard(self.source, self.view, self._clock)
        return self._guard

    def poll(self, generation: int = 0, **noted: Any) -> Poll:
        """Take one step. `noted` is stored on the task with the block, if there is one."""
        self._generation, self._noted = generation, noted
        today = self.periods.today(self.view)
        if self.periods.in_place and not self._is_over(today, None) and not self.position.rewinding:
            self._refresh_last_rows()
        if self._busy_since is None or self._clock() > self._busy_since + _RECHECK_WHEN_BUSY:
            self._busy_since = None
            if late := self._recheck():
                return late
        try:
            outcome = self._follow(today)
        except NoSuchTable as error:
            if not self.source.is_still_to_come(self.view, error):
                raise
            outcome = self._without_table(today)
        self._busy_since = (self._busy_since or self._clock()) if outcome.again else None
        return outcome

    def replay(self, generation: int = 0, **noted: Any) -> Poll:
        """Make the next block of the dead letters that are wanted."""
        self._generation, self._noted = generation, noted
        letters = one_block(self.state.letters.wanted(self.task.id), self._config.fetch_count, self.source.budget)
        if not letters:
            self.state.letters.end_replay(self.task.id)
            return Poll(again=True)
        first, row_set = letters[0], rows_of_letters(letters)
        entry = self._entry(
            PeriodView(first.period, first.date, first.table), row_set, first.serial - 1, letters[-1].serial
        )
        entry = replace(entry, late=sorted(set(row_set.serials)), replay_for=first.sinks)
        self._append(entry, self.position, replayed=letters)
        faults.reach(faults.Point.REPLAY_RECORDED)
        return Poll(entry, row_set, again=True)

    def _is_over(self, today: date, final: int | None) -> bool:
        if self.periods.reset.by_date:
            return today > self.position.date
        reached = final is not None and self.position.serial >= final and not self.position.rewinding
        return self.position.ended or reached

    def _follow(self, today: date) -> Poll:
        if self.position.at_start:
            self._amend(begun(self.source, self.view, self.position))
        guard, after = self.guard, self.position.serial
        final = self.periods.final_serial(self.view)
        over = self._is_over(today, final)
        numbered = guard.fill(after, self._check_lease) if isinstance(guard, Numbering) and not over else 0
        horizon, row_set = guard.horizon, self.source.fetch(self.view, after)
        if self._is_replaced(has_rows=bool(row_set)):
            return Poll(again=True)
        # Checked after the fetch, which is void if the table was emptied and refilled before it.
        if self.position.rewinding and self._old_rows_are_gone():
            log.info("%s: the source has begun again, and so does the serial", self.source.name)
            self._move(self.periods.start(self.position.period, self.position.date))
            return Poll(again=True)
        if over and self.periods.following(self.position, self.view).rewinding and self._old_rows_are_gone():
            return self._close()
        gap = next((gap for gap in row_set.gaps(after) if (gap[1] or 0) > horizon), None)
        if gap is not None:
            guard.advance(after)
            # With a higher horizon another fetch makes a fuller block, but live writers always raise it.
            self._refetched = guard.horizon > horizon and not self._refetched
            row_set = row_set.upto(gap[0])
            if self._refetched or (not row_set and guard.horizon > horizon):
                return Poll(again=True)
            if not row_set:
                missing = f"serial {gap[0]}" if gap[0] == gap[1] else f"serials {gap[0]} to {gap[1]}"
                return Poll(waiting=f"{guard.waiting}, at the gap of {missing}", held=True)
        if row_set:
            self._refetched = False
            outcome = self._deliver(self._divided(row_set), final)
            unfinished = numbered == self._config.fetch_count or self._is_over(today, final)
            return replace(outcome, again=outcome.again or unfinished)
        return self._finish(today) if over else self._without_rows(today)

    def _amend(self, position: Position) -> None:
        if position != self.position:
            self.state.ledger.amend(self.task.id, self._owner, self.last_block, position)
            self.position = position

    def _is_replaced(self, *, has_rows: bool) -> bool:
        """Whether another table with the same rows has taken the name. Its writers need a guard of their own."""
        before = self.position.seen
        self._amend(self._continuity.look(self.view, self.position, has_rows=has_rows))
        if not before or not self.position.seen or before["storage"] == self.position.seen["storage"]:
            return False
        self.source.forget()
        self._guard, self._closing_writers = None, None
        return True

    def _check_lease(self) -> None:
        task = self.state.tasks.get(self.source.name)
        if (task.owner, task.last_block) != (self._owner, self.last_block):
            raise Superseded("another producer has taken the service")

    def _divided(self, row_set: RowSet) -> RowSet:
        """Let the parallel mode's handler end the block early."""
        if self._divide is None:
            return row_set
        last = self._divide(list(row_set.serials))
        if type(last) is not int or last < row_set.serials[0]:
            raise Misconfigured(
                f"parallel.handler returned {last!r} for serials {row_set.serials[0]} to {row_set.serials[-1]}",
                "It must return the serial at which the block ends.",
            )
        return row_set.upto(last)

    def _deliver(self, row_set: RowSet, final: int | None) -> Poll:
        position = self.position
        if markers := self.periods.markers(row_set, final):
            row_set = row_set.upto(row_set.serials[markers.index(True)])
            markers = markers[: len(row_set)]
        data = row_set.keep([not marked for marked in markers]) if markers else row_set
        witnesses = position.witnesses
        if self.periods.reset.when != "none":
            # A marker can look the same in every period, so it is a witness only for want of another.
            witnesses = (*witnesses, *last_rows_in(data))[-LAST_ROWS:] or last_rows_in(row_set)
        position = replace(position, at_start=False)
        withheld = len(row_set) - len(data) if self.periods.reset.withholds_marker else 0
        moved = replace(
            position, serial=row_set.serials[-1], ended=position.ended or bool(markers), witnesses=witnesses
        )
        sent = data if withheld else row_set
        entry = self._entry(self.view, sent, position.serial, moved.serial, row_set.gaps(position.serial))
        self._append(entry, moved, end_markers=withheld)
        if withheld:
            log.info("%s: serial %d is the end marker, and is not delivered", self.source.name, moved.serial)
        return Poll(entry, sent, again=row_set.more)

    def _entry(
        self, view: PeriodView, row_set: RowSet | None, after: int, upto: int, gaps: Sequence[Gap] = ()
    ) -> Entry:
        now, serials = self._clock(), row_set.serials if row_set else []
        return Entry(
            number=self.last_block + 1,
            generation=self._generation,
            period=view.period,
            date=view.date,
            table=view.table,
            after=after,
            upto=upto,
            first_serial=serials[0] if serials else None,
            last_serial=serials[-1] if serials else None,
            row_count=len(serials),
            digest=row_set.digest() if row_set else "",
            fetched_at=now,
            gaps=list(gaps),
            recheck_at=now if gaps and self._watches else None,
        )

    def _append(self, entry: Entry, position: Position, **noted: Any) -> None:
        if self._noted.get("unread") is not None:
            self._noted["unread"] = max(0, self._noted["unread"] - entry.row_count)
        self._has_watches |= entry.recheck_at is not None
        faults.reach(faults.Point.BEFORE_LEDGER)
        self.state.ledger.append(self.task.id, self._owner, entry, position, **self._noted, **noted)
        faults.reach(faults.Point.AFTER_LEDGER)
        self.last_block, self.position = entry.number, position

    # The end of a period

    def _finish(self, today: date) -> Poll:
        """Close a period that is over and drained, once no writer can add to it."""
        ending = f"before the period of {self.position.date} ends"
        if self.periods.grace_left(self.position, today):
            return Poll(waiting=f"the grace time {ending}", held=True)
        if self._closing_writers == set():  # And that was so before the fetch that found nothing.
            return self._close()
        writers = self.guard.writers(self.position.serial)
        self._closing_writers = writers if self._closing_writers is None else still_open(self._closing_writers, writers)
        if self._closing_writers:
            return Poll(waiting=f"{listed(self._closing_writers)} to end, {ending}", held=True)
        return Poll(again=True)

    def _close(self) -> Poll:
        serial, following = self.position.serial, self.periods.following(self.position, self.view)
        following = self._continuity.closing(self.view, self.position, following)
        has_own_rows = following.serial == 0 and (self.source.filters_by_date or self.source.table_changes)
        shares_view = self.source.view(following.period, following.date).table == self.view.table and (
            following.date == self.position.date or not self.source.filters_by_date
        )
        tail: list[Gap] = [(serial + 1, None)] if has_own_rows and not shares_view else []
        entry = replace(self._entry(self.view, None, serial, serial, tail), end_reached=True)
        faults.reach(faults.Point.BEFORE_RESET)
        self._append(entry, following)
        faults.reach(faults.Point.AFTER_RESET)
        self._take(following)
        log.info(
            "%s: the period of %s ended at serial %d; %s begins",
            self.source.name,
            entry.date,
            serial,
            following.date,
        )
        return Poll(entry, again=True)

    def _without_rows(self, today: date) -> Poll:
        if self.position.rewinding:
            return Poll(
                waiting=f"the source to be emptied; until then it is read on from serial {self.position.serial}"
            )
        if self.periods.reset.when != "none" and self.periods.has_begun_later(self.position, today):
            if self.position.serial == 0:
                return self._finish(today)
            return Poll(waiting=f"the end of the period of {self.position.date}, although a later day has rows")
        return Poll()

    def _without_table(self, today: date) -> Poll:
        if self.position.ended or self.periods.has_begun_later(self.position, today):
            log.warning("%s: passing over %s, which does not exist", self.source.name, self.view.table)
            return self._close()
        return Poll(waiting=f"the table {self.view.table}, which does not exist yet")

    def _refresh_last_rows(self) -> None:
        """While the period lasts, a row that differs was updated, and must not later pass for a new one."""
        now = last_rows_now(self.source, self.view, self.position)
        if now != self.position.witnesses and all(digest for _, digest in now):
            self._amend(replace(self.position, witnesses=now))

    def _old_rows_are_gone(self) -> bool:
        return is_emptied(self.source, self.view, self.position)

    # Rows behind the position

    def _recheck(self) -> Poll | None:
        """Look into passed gaps again, less and less often. Returns None when nothing more is due."""
        now = self._clock()
        due = self.state.ledger.watched(self.task.id, now, _RECHECKS_AT_ONCE) if self._has_watches else []
        if self._has_watches and not due:
            self._has_watches = self.state.ledger.has_watches(self.task.id)
        times: dict[int, float | None] = {}
        outcome = Poll(again=True) if len(due) == _RECHECKS_AT_ONCE else None
        for watched in due:
            if late := self._late_block(watched):
                outcome = late
                break
            age, keep = now - watched.fetched_at, self._config.guard.recheck
            pause = min(max(1.0, age / 2), _LONGEST_RECHECK_PAUSE, keep - age)
            times[watched.number] = now + pause if age < keep else None
        if times:
            self.state.ledger.watch_again(self.task.id, self._owner, times)
        return outcome

    def _late_block(self, watched: Entry) -> Poll | None:
        view = PeriodView(watched.period, watched.date, watched.table)
        missing, found = in_gaps(watched.gaps), set(watched.found)
        try:
            limit = watched.row_count + 4 * len(found) + _LATE_SERIALS_AT_ONCE
            present = self.source.serials(view, watched.gaps[0][0] - 1, watched.gaps[-1][1], limit)
        except NoSuchTable:
            return None
        serials = sorted({serial for serial in present if missing(serial) and serial not in found})
        row_set = self.source.some_of(view, serials[:_LATE_SERIALS_AT_ONCE]) if serials else None
        if not row_set or (self.periods.in_place and self._old_rows_are_gone()):
            return None
        late, position, sent = sorted(set(row_set.serials)), self.position, row_set
        if self.periods.reset.when == "end_marker" and (markers := self.periods.markers(row_set, None)):
            position = replace(position, ended=position.ended or view.period == position.period)
            sent = row_set.keep([not marked for marked in markers]) if self.periods.reset.withholds_marker else row_set
        entry = replace(self._entry(view, sent, late[0] - 1, late[-1]), late=late)
        self._append(entry, position, watched=watched, late_rows=len(sent), end_markers=len(row_set) - len(sent))
        log.warning(
            "%s: block %d delivers %d rows out of order, which turned up in a gap that was passed: %s of %s",
            *(self.source.name, entry.number, len(sent), entry.serials, view.date),
        )
        return Poll(entry, sent, again=True)


def first_position(source: SerialReader, periods: Periods) -> Position:
    day = source.config.start_date or periods.today()
    view, start = source.view(1, day), source.config.start_after
    try:
        serial = (source.highest(view) or 0) if start == "latest" else start
        resets = serial > 0 and periods.reset.when != "none"
        witnesses = last_rows_in(source.between(view, serial - LAST_ROWS, serial)) if resets else ()
    except NoSuchTable as error:
        if not source.is_still_to_come(view, error):
            raise
        serial, witnesses = 0 if start == "latest" else start, ()
    return (
        Position(1, day, serial, witnesses=witnesses) if source.config.given("start_after") else periods.start(1, day)
    )


def begun(source: SerialReader, view: PeriodView, position: Position) -> Position:
    """Moved below any rows whose serials are not above 0, unless the start was chosen."""
    low = source.serials(view, BEFORE_ALL, position.serial, 1) if position.at_start else []
    return replace(position, serial=low[0] - 1) if low else position
