"""The body of a routed block from a log: the source's tables, and those that a sink's mapping has changed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import pyarrow as pa

from ismstream.model.block import pack, unpack
from ismstream.model.columns import PROBLEM, SERIAL, make_table
from ismstream.model.routed import Route, Routed
from ismstream.model.table_changes import NUMBER, SCHEMA, Numbers, info_of, operations_of, serials_of

_LAYOUT = b"ismstream.routes"


@dataclass(frozen=True)
class MappedChanges:
    """What one sink takes from a block."""

    tables: Mapping[int, pa.Table] = field(default_factory=dict)  # by their place. It takes the others as they are.
    rejected: Mapping[int, str] = field(default_factory=dict)  # serial: reason


def _has_rows(changes: pa.Table) -> bool:
    """Else it holds cascades, or records of a topic that cannot be read."""
    return not info_of(changes).cascade and PROBLEM not in changes.column_names


def pack_changes(source: bytes, sinks: Mapping[str, MappedChanges]) -> bytes:
    """The source's body as it is, the mapped tables, and a table without rows that says which is whose."""
    layout = {sink: [list(own.tables), own.rejected] for sink, own in sinks.items()}
    tables = [table for own in sinks.values() for table in own.tables.values()]
    return source + pack([*tables, pa.table({}, metadata={_LAYOUT: json.dumps(layout)})])


@dataclass(frozen=True)
class RoutedChanges(Routed):
    """`source` has only the serials, so a change's position is its place in the source's order."""

    tables: Sequence[pa.Table] = ()
    by_sink: Mapping[str, Sequence[pa.Table]] = field(default_factory=dict)

    @classmethod
    def of(cls, tables: Sequence[pa.Table], sinks: Mapping[str, MappedChanges]) -> "RoutedChanges":
        first, count = min(table[SERIAL][0].as_py() for table in tables), sum(map(len, tables))
        routes, by_sink = {}, {}
        for sink, own in sinks.items():
            by_sink[sink] = [own.tables.get(place, one) for place, one in enumerate(tables) if _has_rows(one)]
            taken = (serials_of(one)[operations_of(one) != SCHEMA] for one in by_sink[sink])
            serials = np.concatenate([np.empty(0, np.int64), *taken])
            rejected = {serial - first: reason for serial, reason in own.rejected.items()}
            routes[sink] = Route(pa.array(np.sort(serials) - first), {}, pa.table({}), None, rejected)
        source = make_table([(SERIAL, NUMBER, pa.arange(first, first + count))])
        return cls(source, routes, tables=tables, by_sink=by_sink)

    def changes(self, sink: str) -> Sequence[pa.Table]:
        return self.by_sink.get(sink, ())

    def cascades(self, sink: str) -> Sequence[pa.Table]:
        """Only a mirror takes them, and no mapping applies."""
        return [table for table in self.tables if info_of(table).cascade and sink in self.by_sink]

    def positions_of(self, changes: pa.Table) -> Numbers:
        return cast(Numbers, serials_of(changes) - self.source[SERIAL][0].as_py())

    def row(self, position: int) -> tuple[str | None, pa.Table]:
        serial = self.source[SERIAL][position].as_py()
        places = ((table, int(np.searchsorted(serials_of(table), serial))) for table in self.tables)
        table, at = next((table, at) for table, at in places if at < len(table) and table[SERIAL][at].as_py() == serial)
        return info_of(table).label, table.take([at])

    def unmatched_positions(self) -> Numbers:
        if not len(found := super().unmatched_positions()):
            return found
        no_rows = (
            self.positions_of(table)[(operations_of(table) == SCHEMA) | bool(info_of(table).cascade)]
            for table in self.tables
        )
        return np.setdiff1d(found, np.concatenate([found[:0], *no_rows]))


def read_routed(body: bytes) -> Routed:
    """The body of a routed block from any source."""
    streams = unpack(body)
    if not streams or _LAYOUT not in (streams[-1].schema.metadata or {}):
        return Routed.of_streams(streams)
    layout = json.loads(streams.pop().schema.metadata[_LAYOUT])
    count = len(streams) - sum(len(places) for places, _ in layout.values())
    mapped = iter(streams[count:])
    sinks = {
        sink: MappedChanges({place: next(mapped) for place in places}, {int(at): why for at, why in rejected.items()})
        for sink, (places, rejected) in layout.items()
    }
    return RoutedChanges.of(streams[:count], sinks)
