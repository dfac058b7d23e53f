"""Ranges of serials that the source's and the target's own servers find equal, so that no row of them is read."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ismstream.databases.schema import Relation
from ismstream.databases.session import Session
from ismstream.operations.verify.delivered import Span, without
from ismstream.producers.row_set import RowSet
from ismstream.producers.sources.serial.reader import SerialReader

_RANGES, _NARROWEST = 500, 16


@dataclass(frozen=True)
class EqualRanges:
    bounds: Sequence[tuple[int, int]] = ()  # ascending; each has the serials above the first, up to the second
    rows: int = 0

    def others(self, span: Span) -> list[Span]:
        """The parts of a span that remain to be read."""
        return [span] if span.entry else without([span], [Span(span.view, *bounds) for bounds in self.bounds])

    def without(self, rows: RowSet) -> RowSet:
        def is_equal(serial: int) -> bool:
            at = bisect_left(self.bounds, (serial,)) - 1
            return at >= 0 and serial <= self.bounds[at][1]

        return rows.keep([not is_equal(serial) for serial in rows.serials]) if self.bounds else rows

    def condition(self, serial: str) -> str:
        """A WHERE clause for the target's other rows."""
        lows = [f"{serial} <= {low:d}" for low, _ in self.bounds]
        highs = [f"{serial} > {high:d}" for _, high in self.bounds]
        between = map("({} and {})".format, highs, lows[1:])
        return f"where {' or '.join([f'{serial} is null', lows[0], *between, highs[-1]])}" if self.bounds else ""


def equal_ranges(
    source: SerialReader,
    spans: Sequence[Span],
    target: Session,
    table: Relation,
    origins: Mapping[str, str],
    serial: str,
) -> EqualRanges:
    """`origins` has the source column that each target column copies, and `serial` is one of the latter."""
    if (
        source.dialect != target.dialect
        or len({span.view for span in spans}) != 1
        or any(span.entry and span.entry.replay_for for span in spans)
    ):
        return EqualRanges()
    after, upto = max(-1, min(span.after for span in spans)), max(span.upto for span in spans)
    width = max(_NARROWEST, (upto - after) // _RANGES + 1)
    with source.open(spans[0].view, after) as reading, ThreadPoolExecutor(1) as thread:
        theirs = [column for name in origins if (column := table.column(name))]
        ours = [column for name in origins.values() if (column := reading.relation.column(name))]
        kinds = dict(zip(origins, (column.type.kind for column in ours), strict=True))
        if kinds != {column.name: column.type.kind for column in theirs} or kinds[serial] != "integer" or upto >= 2**62:
            return EqualRanges()
        where, parameters = reading.where(upto)
        key = target.quote(serial)
        found = thread.submit(
            target.range_digests, table, theirs, key, width, f"where {key} > {after:d} and {key} <= {upto:d}"
        )
        wanted = reading.session.range_digests(reading.relation, ours, reading.key, width, where, *parameters)
        actual = found.result()
    if wanted is None or actual is None:
        return EqualRanges()
    bounds, rows = list[tuple[int, int]](), 0
    for at in range((after + 1) // width, upto // width + 1):
        if wanted.get(at) == actual.get(at):
            low, high = max(after, at * width - 1), min(upto, (at + 1) * width - 1)
            bounds.append((bounds.pop()[0] if bounds and bounds[-1][1] == low else low, high))
            rows += wanted.get(at, (0, 0))[0]
    return EqualRanges(bounds, rows)
