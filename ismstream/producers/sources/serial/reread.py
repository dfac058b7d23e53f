"""Reads a recorded block from the source again, by its bounds in the ledger."""

from dataclasses import replace

from ismstream.model.errors import Diverged
from ismstream.producers.replay import rows_of_letters
from ismstream.producers.row_set import RowSet, in_gaps
from ismstream.producers.sources.serial.reader import PeriodView
from ismstream.producers.sources.serial.source import Poller
from ismstream.state.records import Entry


def reread(poller: Poller, entry: Entry, *, accept: bool = False) -> tuple[Entry, RowSet | None]:
    """The rows must not have changed. With `accept` they may, and the entry that is returned describes them."""
    if not entry.row_count:
        return entry, None
    row_set = _rows(poller, entry)
    digest = row_set.digest()
    if digest == entry.digest:
        return entry, row_set
    position, name = poller.position, poller.source.name
    skip = f"`ismstream task skip {name} {entry.number}`"
    moved_on = entry.period < position.period or entry.upto > position.serial
    if poller.periods.in_place and moved_on and not position.rewinding:
        raise Diverged(
            f"it is lost from Kafka, and the source has been emptied since it had {entry.serials}",
            f"Give it up with {skip}.",
            block=entry.number,
        )
    if not accept:
        counts = (
            f"{len(row_set)} rows instead of {entry.row_count}" if len(row_set) != entry.row_count else "other values"
        )
        raise Diverged(
            f"it must be read from the source again, which now has {counts} at {entry.serials}",
            f"Take the rows as they are now with `ismstream task resend {name} --accept-changes`, "
            f"or give them up with {skip}.",
            block=entry.number,
        )
    first, last = (row_set.serials[0], row_set.serials[-1]) if row_set else (None, None)
    return replace(entry, first_serial=first, last_serial=last, row_count=len(row_set), digest=digest), row_set


def _rows(poller: Poller, entry: Entry) -> RowSet:
    if entry.replay_for:
        return rows_of_letters(list(poller.state.letters.replayed_by(poller.task.id, entry.number)))
    view, reset = PeriodView(entry.period, entry.date, entry.table), poller.periods.reset
    # A withheld final row is the block's last, and the final serial may be another by now.
    upto = entry.last_serial if reset.when == "max_serial" and entry.last_serial else entry.upto
    row_set = poller.source.between(view, entry.after, upto, entry.late or ())
    if entry.gaps:  # What has turned up there was never in this block.
        missing = in_gaps(entry.gaps)
        row_set = row_set.keep([not missing(serial) for serial in row_set.serials])
    if reset.withholds_marker and (markers := poller.periods.markers(row_set, None)):
        row_set = row_set.keep([not marked for marked in markers])
    return poller.source.within_limit(row_set)
