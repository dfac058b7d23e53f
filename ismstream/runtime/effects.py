"""What moving a task's position would do: how many rows it sends again, and how many it passes over."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from ismstream.errors import IsmError, NoSuchTable
from ismstream.producers.source import Source
from ismstream.state.records import Position

_LIMIT = 5_000_000
_DAYS = 400


@dataclass(frozen=True)
class Effect:
    text: str
    rows_sent_again: int | None  # None if they could not be counted
    rows_skipped: int | None


def effect_of(source: Source, old: Position, new: Position, lead: str) -> Effect:
    dated = source.filters_by_date or source.table_changes
    early, late = sorted((old, new), key=lambda at: (at.date if dated else old.date, at.serial))
    is_back = early is new
    try:
        count = (
            _between(source, early, late)
            if dated
            else source.count(source.view(old.period, old.date), early.serial, _LIMIT, late.serial)
        )
        amount = f"More than {_LIMIT:,} rows" if count is None else f"{count:,} row{'s' * (count != 1)}"
    except IsmError as error:
        count, amount = None, f"The source cannot be counted ({error.cause}). An unknown number of rows"
    fate = (
        "will be sent again, and a target without a key then has them twice"
        if is_back
        else "will be skipped, and never delivered"
    )
    text = "No row is sent again or skipped." if count == 0 else f"{amount} {fate}."
    return Effect(f"{lead} {text}", count if is_back else 0, 0 if is_back else count)


def _between(source: Source, early: Position, late: Position) -> int | None:
    total, days = 0, (late.date - early.date).days
    if days > _DAYS:
        raise IsmError(f"the dates are more than {_DAYS} days apart")
    for day in range(days + 1):
        view = source.view(early.period + day, early.date + timedelta(day))
        with suppress(NoSuchTable):
            count = source.count(view, 0 if day else early.serial, _LIMIT - total, late.serial if day == days else None)
            if count is None:
                return None
            total += count
    return total
