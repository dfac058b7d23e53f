"""The last rows that were read. Where a reset keeps the table, their absence shows that it has been emptied."""

from ismstream.producers.row_set import RowSet
from ismstream.producers.sources.serial.position import LastRows, SerialPosition
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader

LAST_ROWS = 5


def last_rows_in(row_set: RowSet) -> LastRows:
    return tuple((serial, row_set.only(serial).digest()) for serial in sorted(set(row_set.serials[-LAST_ROWS:])))


def last_rows_now(source: SerialReader, view: PeriodView, position: SerialPosition) -> LastRows:
    """The digest is empty where a row is gone."""
    if not (serials := [serial for serial, _ in position.last_rows]):
        return ()
    now = source.between(view, min(serials) - 1, max(serials), serials)
    return tuple((serial, now.only(serial).digest()) for serial in serials)


def is_emptied(source: SerialReader, view: PeriodView, position: SerialPosition) -> bool:
    if not position.last_rows:
        return source.highest(view, position.serial - 1) is None
    # By majority, since an old row may be updated and a new one may look like its predecessor.
    return 2 * len(set(position.last_rows) & set(last_rows_now(source, view, position))) < len(position.last_rows)
