"""The last rows that were read. Where a reset keeps the table, their absence shows that it has been emptied."""

from ismstream.producers.row_set import Batch
from ismstream.producers.sources.serial.reader import Source, View
from ismstream.state.records import Position

WITNESSES = 5
Witnesses = tuple[tuple[int, str], ...]  # each one's serial and digest


def witnesses_in(batch: Batch) -> Witnesses:
    return tuple((serial, batch.only(serial).digest()) for serial in sorted(set(batch.serials[-WITNESSES:])))


def witnesses_now(source: Source, view: View, position: Position) -> Witnesses:
    """The digest is empty where a row is gone."""
    if not (serials := [serial for serial, _ in position.witnesses]):
        return ()
    now = source.between(view, min(serials) - 1, max(serials), serials)
    return tuple((serial, now.only(serial).digest()) for serial in serials)


def is_emptied(source: Source, view: View, position: Position) -> bool:
    if not position.witnesses:
        return source.highest(view, position.serial - 1) is None
    # By majority, since an old row may be updated and a new one may look like its predecessor.
    return 2 * len(set(position.witnesses) & set(witnesses_now(source, view, position))) < len(position.witnesses)
