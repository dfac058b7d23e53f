"""The reset rules: what ends a period, and which one follows it."""

from collections.abc import Callable, Iterator
from datetime import date, datetime, timedelta
from itertools import pairwise
from typing import Any
from zoneinfo import ZoneInfo

from ismstream.model import sqltext
from ismstream.model.clock import Clock
from ismstream.model.columns import match_name, read_serial, to_values
from ismstream.model.dates import read_date
from ismstream.model.errors import Misconfigured, NoSuchTable, Unavailable
from ismstream.model.handlers import Period, load_handler
from ismstream.producers.row_set import RowSet
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader

_DAY = timedelta(days=1)
_DATE_GRACE = 10.0
_LOOK_AHEAD_DAYS = 400


class Periods:
    """Applies a source's `reset` settings. A period is the time between two resets of the serial."""

    def __init__(self, source: SerialReader, clock: Clock) -> None:
        self._source = source
        self._clock = clock
        self.reset = reset = source.config.reset
        self._zone = ZoneInfo(source.config.timezone) if source.config.timezone else None
        self._handler = load_handler(reset.handler, source.folder) if reset.handler else None
        self._dated = source.filters_by_date or source.table_changes
        self.in_place = reset.when != "none" and not self._dated  # Nothing tells one period's rows from the next's.
        self.may_rewind = self.in_place or (reset.when != "none" and not reset.by_date)
        writers_choose_day = source.table_changes or not source.config.auto_serial
        default_grace = _DATE_GRACE if reset.by_date and writers_choose_day else 0.0
        self._grace = default_grace if reset.grace is None else reset.grace
        self._noticed: tuple[object, float] | None = None

    def system_date(self, earlier: float = 0) -> date:
        return datetime.fromtimestamp(self._clock() - earlier, self._zone).date()

    def today(self, view: PeriodView | None = None) -> date:
        if self.reset.when != "business_date":
            return self.system_date()
        answer = self._ask(view or self._source.view(1, self.system_date()))
        if answer is None:
            raise Unavailable("the business date is not known, because its query or handler returned nothing")
        try:
            return read_date(answer)
        except ValueError as error:
            raise Misconfigured(f"the business date: {error}", "Correct reset.query or reset.handler.") from None

    def final_serial(self, view: PeriodView) -> int | None:
        """The period's last serial under `max_serial`, once it is known."""
        if self.reset.when != "max_serial":
            return None
        if not (self.reset.query or self._handler):
            return self.reset.max_serial
        answer = self._ask(view)
        return None if answer is None else read_serial(answer)

    def _ask(self, view: PeriodView) -> Any:
        if self._handler:
            return self._handler(Period(self._source.name, view.date, view.period))
        sql, parameters = sqltext.bind(str(self.reset.query), self._source.dialect, self._source.values(view))
        with self._source.database.session() as session:
            answers = {row[0] for row in session.rows(sql, *parameters)}
        if len(answers) > 1:
            raise Misconfigured(f"reset.query returned {len(answers)} different values", "It must return one.")
        return answers.pop() if answers else None

    def marker_filter(self, view: PeriodView) -> Callable[[RowSet], RowSet]:
        """For rows that are read again: it leaves out the end markers that the service withholds."""
        if not self.reset.withholds_marker:
            return lambda rows: rows
        final = self.final_serial(view)

        def without_markers(rows: RowSet) -> RowSet:
            markers = self.markers(rows, final) if rows else None
            return rows.keep([not marked for marked in markers]) if markers else rows

        return without_markers

    def markers(self, row_set: RowSet, final: int | None) -> list[bool] | None:
        """Which rows are end markers, or None if none is."""
        if self.reset.when == "max_serial":
            marked = [serial == final for serial in row_set.serials]
        elif self.reset.when == "end_marker":
            name = match_name(str(self.reset.field), row_set.rows.column_names)
            if name is None:
                raise Misconfigured(f"the source has no column {self.reset.field}", "Correct reset.field.")
            wanted = str(self.reset.value)
            truth = {"true": 1, "false": 0, "1": 1, "0": 0}.get(wanted.lower(), wanted)
            marked = [
                value is not None and (str(value).rstrip(" ") == wanted or (isinstance(value, int) and value == truth))
                for value in to_values(row_set.rows[name].combine_chunks())
            ]
        else:
            return None
        return marked if any(marked) else None

    def grace_left(self, position: SerialPosition, today: date) -> bool:
        """Whether writers whose clocks are a little behind may still begin a row for the period."""
        if self.reset.when == "system_date":
            return self.system_date(self._grace) <= position.date
        end = today if self.reset.by_date else position.period  # Catching up on several days waits once.
        if self._noticed is None or self._noticed[0] != end:
            self._noticed = (end, self._clock())
        return self._clock() < self._noticed[1] + self._grace

    @property
    def day_by_day(self) -> bool:
        return self.reset.by_date or (self.reset.next_date or ("next_day" if self._dated else "today")) == "next_day"

    def start(self, period: int, day: date) -> SerialPosition:
        config = self._source.config
        return SerialPosition(period, day, 0, at_start=not (config.given("start_after") or config.auto_serial))

    def following(self, position: SerialPosition, view: PeriodView) -> SerialPosition:
        day = position.date + _DAY if self.day_by_day else max(position.date, self.system_date())
        if not self._source.has_same_rows(view, self._source.view(position.period + 1, day)):
            return self.start(position.period + 1, day)
        # The next period shares this one's rows, so going back to 0 now would deliver them again.
        keeps_counting = self.reset.by_date and self._dated
        rewinding = position.serial > 0 and not keeps_counting
        return SerialPosition(
            position.period + 1, day, position.serial, rewinding=rewinding, last_rows=position.last_rows
        )

    def has_begun_later(self, position: SerialPosition, today: date) -> bool:
        """Whether a later day has rows, which shows that this one is not going to begin."""
        for view in self.later_views(position, today):
            try:
                if self._source.serials(view, 0, None, 1):
                    return True
            except NoSuchTable:
                continue
        return False

    def later_views(self, position: SerialPosition, today: date) -> Iterator[PeriodView]:
        """Of the days up to today, each whose rows are not those of the day before."""
        days = min((today - position.date).days, _LOOK_AHEAD_DAYS) if self._dated and self.day_by_day else 0
        views = (self._source.view(position.period + n, position.date + n * _DAY) for n in range(days + 1))
        return (view for before, view in pairwise(views) if not self._source.has_same_rows(before, view))
