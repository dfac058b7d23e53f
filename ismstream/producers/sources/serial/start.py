"""Where a serial source begins."""

from dataclasses import replace

from ismstream.model.errors import NoSuchTable
from ismstream.producers.sources.serial.last_rows import LAST_ROWS, last_rows_in
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import BEFORE_ALL, PeriodView, SerialReader


def first_position(source: SerialReader, periods: Periods) -> SerialPosition:
    day = source.config.start_date or periods.today()
    view, start = source.view(1, day), source.config.start_after
    try:
        serial = (source.highest(view) or 0) if start == "latest" else start
        resets = serial > 0 and periods.reset.when != "none"
        last_rows = last_rows_in(source.between(view, serial - LAST_ROWS, serial)) if resets else ()
    except NoSuchTable as error:
        if not source.is_still_to_come(view, error):
            raise
        serial, last_rows = 0 if start == "latest" else start, ()
    return (
        SerialPosition(1, day, serial, last_rows=last_rows)
        if source.config.given("start_after")
        else periods.start(1, day)
    )


def begun(source: SerialReader, view: PeriodView, position: SerialPosition) -> SerialPosition:
    """Moved below any rows whose serials are not above 0, unless the start was chosen."""
    low = source.serials(view, BEFORE_ALL, position.serial, 1) if position.at_start else []
    return replace(position, serial=low[0] - 1, seen=None) if low else position
