"""Counts the rows that a serial source still holds. No count reads more than a bounded part of an index."""

from contextlib import suppress

from ismstream.model.errors import NoSuchTable
from ismstream.producers.source import Remaining
from ismstream.producers.sources.serial.exact_guards import has_serial_index
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader

COUNT_LIMIT = 100_000  # Beyond this, the serials' range stands for their number.
_LATER_DAYS = 31


class RowCounter:
    def __init__(self, reader: SerialReader, periods: Periods) -> None:
        self._reader = reader
        self._periods = periods
        self._indexed: dict[PeriodView, bool] = {}

    def after(self, position: SerialPosition) -> Remaining | None:
        """None without an index on the serial."""
        reader, total, newest = self._reader, 0, None
        later = list(self._periods.later_views(position, self._periods.system_date()))
        is_estimate, current = len(later) > _LATER_DAYS, reader.view(position.period, position.date)
        for view, after in [(current, position.serial), *((view, 0) for view in later[:_LATER_DAYS])]:
            with suppress(NoSuchTable):
                if view not in self._indexed:
                    self._indexed[view] = has_serial_index(reader, view)
                if not self._indexed[view]:
                    return None
                if (highest := reader.highest(view, after)) is not None:
                    count = reader.count(view, after, COUNT_LIMIT) if total < COUNT_LIMIT else None
                    is_estimate |= count is None
                    total, newest = total + (highest - after if count is None else count), (view.period, highest)
        return Remaining(min(total, 2**62), newest, is_estimate)
