"""A block on its way from a lane to its targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ismstream.config.service import is_sink
from ismstream.model.block import Block
from ismstream.model.handlers import Period
from ismstream.model.routed import Routed
from ismstream.model.routed_changes import read_routed
from ismstream.sinks.bad_rows import BadRows, DeadLetterStore
from ismstream.sinks.checkpoint import BlockMark
from ismstream.state.records import Entry


@dataclass(frozen=True)
class Delivery:
    """A block on its way to the sinks that lack it."""

    entry: Entry
    mark: BlockMark
    sinks: frozenset[str]  # with the checkpoints of post tasks
    block: Block | None  # None if it was given up
    routed: Routed
    bad_rows: BadRows
    confirmed: frozenset[str] = frozenset()  # tokens that the checkpoints need not keep
    job: Period | None = None

    @property
    def number(self) -> int:
        return self.entry.number

    @property
    def period(self) -> Period:
        assert self.block is not None
        return self.job or Period(self.block.service, self.block.date, self.block.period)

    def reject(self, sink: str, place: str, reasons: Mapping[int, object], positions: Sequence[int] = ()) -> None:
        """Reject some of a sink's rows, by their index among that sink's, or among `positions`."""
        positions = positions or (self.routed.positions(sink) if reasons else ())
        for row in sorted(reasons):
            self.bad_rows.add(positions[row], sink, str(reasons[row]), place)

    def count(self, sink: str) -> int:
        """How many rows the sink gets."""
        left_out = self.bad_rows.left_out_of(sink)
        if left_out and sink in self.routed.routes:
            return sum(position not in left_out for position in self.routed.positions(sink))
        return self.routed.count(sink)


def make_delivery(
    entry: Entry,
    block: Block | None,
    sinks: frozenset[str],
    dead_letters: DeadLetterStore,
    routed: Routed | None = None,
) -> Delivery:
    routed = routed or read_routed(block.body if block else b"")
    mark = BlockMark(entry.last_serial if entry.is_move or (block and entry.late is None) else None, entry.bounds)
    bad_rows = BadRows(dead_letters, block, routed, frozenset(filter(is_sink, sinks)))
    return Delivery(entry, mark, sinks, block, routed, bad_rows, dead_letters.confirmed)
