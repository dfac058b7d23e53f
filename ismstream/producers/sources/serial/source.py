"""The serial source: it reads the rows above a serial, waits at gaps, and ends periods."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property, partial

import pyarrow as pa

from ismstream.model.columns import make_table
from ismstream.model.errors import Misconfigured, NoSuchTable
from ismstream.model.findings import Notes
from ismstream.model.handlers import load_handler
from ismstream.producers.row_set import RowSet
from ismstream.producers.source import Fetch, LeaseHolder, NewBlock, Remaining, Source, SourceContext, SourceTable
from ismstream.producers.sources.serial.check import SerialCheck
from ismstream.producers.sources.serial.continuity import Continuity
from ismstream.producers.sources.serial.exact_guards import choose_guard, table_behind
from ismstream.producers.sources.serial.guard import Guard, listed, still_open
from ismstream.producers.sources.serial.last_rows import LAST_ROWS, is_emptied, last_rows_in, last_rows_now
from ismstream.producers.sources.serial.late_rows import LateRows
from ismstream.producers.sources.serial.numbering import Numbering
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader
from ismstream.producers.sources.serial.remaining import RowCounter
from ismstream.producers.sources.serial.reread import reread
from ismstream.producers.sources.serial.start import begun, first_position
from ismstream.state.records import Entry, Gap, Position

log = logging.getLogger("ismstream")


class SerialSource(Source):
    """Follows a serial column. It passes a gap only once its guard says that no row can still fill it."""

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self.reader = SerialReader(context.name, context.project, context.databases)
        self.periods = Periods(self.reader, context.clock)
        self._config = self.reader.config
        divider = context.service.parallel and context.service.parallel.handler
        self._divide = load_handler(divider, context.project.folder) if divider else None
        self._counter = RowCounter(self.reader, self.periods)
        self._guard: Guard | None = None
        self._closing_writers: set[str] | None = None
        self._refetched = False
        self._answered: Position | None = None
        if context.holder and context.holder.task.position:
            self._take(SerialPosition.of(context.holder.task.position))

    @property
    def _holder(self) -> LeaseHolder:
        assert self.context.holder is not None
        return self.context.holder

    @cached_property
    def _late_rows(self) -> LateRows:
        return LateRows(self.reader, self.periods, self._holder, self.context.clock, self._number_late)

    @cached_property
    def _continuity(self) -> Continuity:
        return Continuity(self.reader, self.periods, self._holder.state.ledger, self._holder.task.id)

    @property
    def guard(self) -> Guard:
        if self._guard is None:
            self._guard = choose_guard(self.reader, self.view, self.context.clock)
        return self._guard

    def _take(self, position: SerialPosition) -> None:
        """Begin at a position that does not continue the last one."""
        self.position = position
        self.view = self.reader.view(position.period, position.date)
        self._guard, self._closing_writers = None, None

    def _answer(
        self, block: NewBlock | None = None, *, again: bool = False, waiting: str | None = None, held: bool = False
    ) -> Fetch:
        self._answered = self.position.stored()
        return Fetch(self._answered, block, again, waiting, held)

    def tables(self) -> list[SourceTable]:
        if "view" not in vars(self):
            self.view = self.reader.view(1, self._config.start_date or self.periods.today())
        with self.reader.open(self.view, None) as query:
            columns = make_table((one.name, one.type, pa.array([], one.type.arrow)) for one in query.relation.columns)
        key: tuple[str, ...] = ()
        if not self._config.query and (behind := table_behind(self.reader, self.view)):
            with self.reader.database.session() as session:
                key = next((index.columns for index in session.indexes(behind[0]) if index.primary), ())
        return [SourceTable(self.view.table, self.reader.privacy.hide(columns, self.view.table), key)]

    @property
    def start_settings(self) -> str:
        return f"{self._config.start_after if self._config.given('start_after') else None} {self._config.start_date}"

    def start(self) -> Position:
        self._take(first_position(self.reader, self.periods))
        return self._answer().position

    def fetch(self, position: Position) -> Fetch:
        if position != self._answered:
            self._take(SerialPosition.of(position))
        self._given, self._answered, today = position, None, self.periods.today(self.view)
        if self.periods.may_rewind and not self._is_over(today, None) and not self.position.rewinding:
            with suppress(NoSuchTable):  # The fetch says what that means.
                self._refresh_last_rows()
        late, has_more = self._late_rows.find(self.view, self.position)
        if late and late.block.table == self.view.table and not (self.periods.in_place or self.position.at_start):
            self._continuity.look_closely()  # A serial that has begun again fills old gaps too.
            self._is_replaced(has_rows=False)
        if late or has_more:
            is_marked = bool(late and late.has_marker and late.block.period == self.position.period)
            self.position = replace(self.position, ended=self.position.ended or is_marked)
            return self._answer(late.block if late else None, again=True)
        try:
            outcome = self._follow(today)
        except NoSuchTable as error:
            if not self.reader.is_still_to_come(self.view, error):
                raise
            outcome = self._without_table(today)
        self._late_rows.note_poll(is_busy=outcome.again)
        return outcome

    def reread(self, entry: Entry) -> RowSet | None:
        return reread(self.reader, self.periods, self.position, entry)

    def remaining(self, position: Position) -> Remaining | None:
        return self._counter.after(SerialPosition.of(position))

    def check(self, position: Position | None) -> list[tuple[str, Notes]]:
        if position:
            self._take(SerialPosition.of(position))
        else:
            self.view = self.reader.view(1, self._config.start_date or self.periods.today())
        return SerialCheck(self.reader, self.periods, self.view, self.position if position else None).subjects()

    def _is_over(self, today: date, final: int | None) -> bool:
        if self.periods.reset.by_date:
            return today > self.position.date
        reached = final is not None and self.position.serial >= final and not self.position.rewinding
        return self.position.ended or reached

    def _follow(self, today: date) -> Fetch:
        if self.position.at_start:
            self.position = begun(self.reader, self.view, self.position)
        guard, after = self.guard, self.position.serial
        final = self.periods.final_serial(self.view)
        over = self._is_over(today, final)
        numbered = 0
        if isinstance(guard, Numbering) and (not over or self._leaves_table()):
            numbered = self._number(guard, after)
        horizon, row_set = guard.horizon, self.reader.fetch(self.view, after, self.limit)
        may_be_emptied = self.periods.in_place and over
        if not may_be_emptied and self._is_replaced(has_rows=bool(row_set)):
            return self._answer(again=True)
        # Checked after the fetch, which is void if the table was emptied and refilled before it.
        if self.position.rewinding and self._old_rows_are_gone():
            log.info("%s: the source has begun again, and so does the serial", self.reader.name)
            self._take(self.periods.start(self.position.period, self.position.date))
            return replace(self._answer(again=True), restarts=True)
        if over and self.periods.following(self.position, self.view).rewinding and self._old_rows_are_gone():
            return self._close()
        gap = next((gap for gap in row_set.gaps(after) if (gap[1] or 0) > horizon), None)
        if gap is not None:
            guard.advance(after)
            # With a higher horizon another fetch makes a fuller block, but live writers always raise it.
            self._refetched = guard.horizon > horizon and not self._refetched
            row_set = row_set.upto(gap[0])
            if self._refetched or (not row_set and guard.horizon > horizon):
                return self._answer(again=True)
            if not row_set:
                missing = f"serial {gap[0]}" if gap[0] == gap[1] else f"serials {gap[0]} to {gap[1]}"
                return self._answer(waiting=f"{guard.waiting}, at the gap of {missing}", held=True)
        if row_set:
            self._refetched = False
            outcome = self._deliver(self._divided(row_set), final)
            unfinished = numbered == self.limit or self._is_over(today, final)
            return replace(outcome, again=outcome.again or unfinished)
        return self._finish(today) if over else self._without_rows(today)

    def _leaves_table(self) -> bool:
        following = self.periods.following(self.position, self.view)
        return self.reader.view(following.period, following.date).table != self.view.table

    def _number(self, numbering: Numbering, after: int) -> int:
        return numbering.fill(after, self.limit, partial(self._holder.check, self._given))

    def _number_late(self, view: PeriodView, after: int) -> None:
        """No later period numbers the rows of a table that has been left."""
        if self._config.auto_serial and view.table != self.view.table:
            self._number(Numbering(self.reader, view), after)

    def _is_replaced(self, *, has_rows: bool) -> bool:
        """Whether another table with the same rows has taken the name. Its writers need a guard of their own."""
        before = self.position.seen
        self.position = self._continuity.look(self.view, self.position, has_rows=has_rows)
        if not before or not self.position.seen or before["storage"] == self.position.seen["storage"]:
            return False
        self.reader.forget()
        self._guard, self._closing_writers = None, None
        return True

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

    def _deliver(self, row_set: RowSet, final: int | None) -> Fetch:
        position = self.position
        if markers := self.periods.markers(row_set, final):
            row_set = row_set.upto(row_set.serials[markers.index(True)])
            markers = markers[: len(row_set)]
        data = row_set.keep([not marked for marked in markers]) if markers else row_set
        last_rows = position.last_rows
        if self.periods.reset.when != "none":
            # A marker can look the same in every period, so it is among them only for want of another.
            last_rows = (*last_rows, *last_rows_in(data))[-LAST_ROWS:] or last_rows_in(row_set)
        position = replace(position, at_start=False)
        withheld = len(row_set) - len(data) if self.periods.reset.withholds_marker else 0
        moved = replace(
            position, serial=row_set.serials[-1], ended=position.ended or bool(markers), last_rows=last_rows
        )
        sent = data if withheld else row_set
        gaps, self.position = row_set.gaps(position.serial), moved
        if withheld:
            log.info("%s: serial %d is the end marker, and is not delivered", self.reader.name, moved.serial)
        block = replace(self._block(sent, position.serial, moved.serial, gaps), withheld=withheld)
        return self._answer(block, again=row_set.more)

    def _block(self, rows: RowSet | None, after: int, upto: int, gaps: Sequence[Gap]) -> NewBlock:
        view, is_watched = self.view, bool(gaps) and self._late_rows.expect()
        return NewBlock(rows, view.period, view.date, view.table, after, upto, gaps=gaps, is_watched=is_watched)

    # The end of a period

    def _finish(self, today: date) -> Fetch:
        """Close a period that is over and drained, once no writer can add to it."""
        ending = f"before the period of {self.position.date} ends"
        if self.periods.grace_left(self.position, today):
            return self._answer(waiting=f"the grace time {ending}", held=True)
        if self._closing_writers == set():  # And that was so before the fetch that found nothing.
            return self._close()
        writers = self.guard.writers(self.position.serial)
        self._closing_writers = writers if self._closing_writers is None else still_open(self._closing_writers, writers)
        if self._closing_writers:
            return self._answer(waiting=f"{listed(self._closing_writers)} to end, {ending}", held=True)
        return self._answer(again=True)

    def _close(self) -> Fetch:
        serial, following = self.position.serial, self.periods.following(self.position, self.view)
        following = self._continuity.closing(self.view, self.position, following)
        has_own_rows = following.serial == 0 and (self.reader.filters_by_date or self.reader.table_changes)
        shares_view = self.reader.has_same_rows(self.view, self.reader.view(following.period, following.date))
        tail: list[Gap] = [(serial + 1, None)] if has_own_rows and not shares_view else []
        block = replace(self._block(None, serial, serial, tail), end_reached=True)
        self._take(following)
        log.info(
            "%s: the period of %s ended at serial %d; %s begins",
            self.reader.name,
            block.date,
            serial,
            following.date,
        )
        return replace(self._answer(block, again=True), restarts=following.rewinding)

    def _without_rows(self, today: date) -> Fetch:
        if self.position.rewinding:
            if self.periods.has_begun_later(self.position, today):
                return self._finish(today)
            return self._answer(
                waiting=f"the source to be emptied; until then it is read on from serial {self.position.serial}"
            )
        if self.periods.reset.when != "none" and self.periods.has_begun_later(self.position, today):
            if self.position.serial == 0:
                return self._finish(today)
            return self._answer(waiting=f"the end of the period of {self.position.date}, although a later day has rows")
        return self._answer()

    def _without_table(self, today: date) -> Fetch:
        if self.position.ended or self.periods.has_begun_later(self.position, today):
            log.warning("%s: passing over %s, which does not exist", self.reader.name, self.view.table)
            return self._close()
        return self._answer(waiting=f"the table {self.view.table}, which does not exist yet")

    def _refresh_last_rows(self) -> None:
        """While the period lasts, a row that differs was updated, and must not later pass for a new one."""
        now = last_rows_now(self.reader, self.view, self.position)
        if now != self.position.last_rows and all(digest for _, digest in now):
            self.position = replace(self.position, last_rows=now)

    def _old_rows_are_gone(self) -> bool:
        return is_emptied(self.reader, self.view, self.position)
