"""What moving a task's position would do: how many rows it sends again, and how many it passes over."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta

from ismstream.model.columns import match_name
from ismstream.model.counted import counted
from ismstream.model.errors import IsmError, NoSuchTable
from ismstream.model.handlers import Period
from ismstream.producers.sources.serial.reader import SerialReader
from ismstream.sinks.table.sink import TableSink
from ismstream.sinks.table.target import TableTarget
from ismstream.sinks.target import TargetContext
from ismstream.state.records import Position

_LIMIT = 5_000_000
_DAYS = 400


@dataclass(frozen=True)
class Effect:
    text: str
    rows_sent_again: int | None  # None if they could not be counted
    rows_skipped: int | None


def _rows_of(source: SerialReader, period: int, day: date) -> object:
    """The same for dates that share their rows, as those of a monthly table do."""
    return source.view(period, day).table, source.filters_by_date and day


def effect_of(
    source: SerialReader, old: Position, new: Position, lead: str, repeated: Callable[[], str | None]
) -> Effect:
    """`repeated` says what a row that comes twice would do, if a sink would refuse it."""
    is_one = _rows_of(source, old.period, old.date) == _rows_of(source, new.period, new.date)
    early, late = sorted((old, new), key=lambda at: (old.date if is_one else at.date, at.serial))
    is_back = early is new
    try:
        count = _between(source, replace(early, date=late.date, period=late.period) if is_one else early, late)
        amount = f"More than {_LIMIT:,} rows" if count is None else counted(count, "row")
    except IsmError as error:
        count, amount = None, f"The source cannot be counted ({error.cause}). An unknown number of rows"
    outcome = "will be skipped, and never delivered"
    if is_back and count != 0:
        outcome = f"will be sent again, and {repeated() or 'a target without a key then has them twice'}"
    text = "No row is sent again or skipped." if count == 0 else f"{amount} {outcome}."
    with suppress(IsmError):
        if (highest := source.highest(source.view(new.period, new.date)) or 0) < new.serial:
            coming = f"The source's highest serial is {highest}, so its coming rows up to {new.serial} will be skipped"
            text = f"{coming}, and never delivered." if count == 0 else f"{text} {coming} too."
    return Effect(f"{lead} {text}", count if is_back else 0, 0 if is_back else count)


def refusal_of_repeats(context: TargetContext, source: SerialReader, at: Position) -> str | None:
    service, view = context.service, source.view(at.period, at.date)
    for target in TableTarget.for_sinks(context, list(service.sinks)):
        for name, sink in target.members.items():
            if not isinstance(sink, TableSink) or "insert" not in sink.config.operation.possible - {
                *sink.duplicates_ignored_by
            }:
                continue
            has_key = bool(sink.config.key)  # as far as can be told while a server is down
            with suppress(IsmError), source.open(view, None) as reading, sink.database.session() as session:
                written = sink.config.written(column.name for column in reading.relation.columns)
                table = session.table(sink.table_name(Period(context.name, at.date, at.period), view.table))
                unique = (index.columns for index in session.indexes(table) if index.unique)
                has_key = any(all(match_name(column, written) for column in columns) for columns in unique)
            if has_key:
                outcome = (
                    "the service will stop on" if service.commit.rollback == "all" else "they fail as duplicates of"
                )
                return f"the sink {name} inserts into a table with a unique key, so {outcome} its own keys"
    return None


def _between(source: SerialReader, early: Position, late: Position) -> int | None:
    total, days = 0, (late.date - early.date).days
    if days > _DAYS:
        raise IsmError(f"the dates are more than {_DAYS} days apart")
    places = [(early.period + day, early.date + timedelta(day)) for day in range(days + 1)]
    views = list({_rows_of(source, *place): source.view(*place) for place in places}.values())
    for view in views:
        with suppress(NoSuchTable):
            after, upto = early.serial if view is views[0] else 0, late.serial if view is views[-1] else None
            count = source.count(view, after, _LIMIT - total, upto)
            if count is None:
                return None
            total += count
    return total
