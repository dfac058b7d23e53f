"""Reads a recorded block from a serial source again, by its bounds in the ledger."""

from ismstream.model.errors import Diverged
from ismstream.producers.row_set import RowSet, in_gaps
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader
from ismstream.state.records import Entry


def reread(reader: SerialReader, periods: Periods, position: SerialPosition, entry: Entry) -> RowSet | None:
    if not entry.row_count:
        return None
    view, reset = PeriodView(entry.period, entry.date, entry.table), periods.reset
    # A withheld final row is the block's last, and the final serial may be another by now.
    upto = entry.last_serial if reset.when == "max_serial" and entry.last_serial else entry.upto
    rows = reader.between(view, entry.after, upto, entry.late or ())
    if entry.gaps:  # What has turned up there was never in this block.
        missing = in_gaps(entry.gaps)
        rows = rows.keep([not missing(serial) for serial in rows.serials])
    if reset.withholds_marker and (markers := periods.markers(rows, None)):
        rows = rows.keep([not marked for marked in markers])
    has_moved_on = entry.period < position.period or entry.upto > position.serial
    if periods.in_place and has_moved_on and not position.rewinding and rows.digest() != entry.digest:
        raise Diverged(
            f"it is lost from Kafka, and the source has been emptied since it had {entry.serials}",
            f"Give it up with `ismstream task skip {reader.name} {entry.number}`.",
            block=entry.number,
        )
    return reader.within_limit(rows)
