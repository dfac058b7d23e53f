"""The body of a routed block: the source's rows, and what each sink takes from them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ismstream.model.block import pack, unpack
from ismstream.model.columns import Operation, columns_of, make_table
from ismstream.model.record_parts import OFFSET, PARTITION


@dataclass(frozen=True)
class Route:
    """What one sink takes from a block."""

    picked: pa.Array | None  # positions among the block's rows; None for all. A handler may repeat one.
    columns: Mapping[str, str | None]  # target column: source column, or None for one in `computed`
    computed: pa.Table
    operations: pa.Array | None = None  # each row's own
    rejected: Mapping[int, str] = field(default_factory=dict)  # position: reason. These are not in `picked`.

    def apply(self, rows: pa.Table) -> pa.Table:
        source = {name: (type_, array) for name, type_, array in columns_of(rows)}
        computed = {name: (type_, array) for name, type_, array in columns_of(self.computed)}
        columns = []
        for name, origin in self.columns.items():
            type_, array = computed[name] if origin is None else source[origin]
            if origin is not None and self.picked is not None:
                array = array.take(self.picked)
            columns.append((name, type_, array))
        return make_table(columns)


def pack_routed(source: bytes, routes: Mapping[str, Route]) -> bytes:
    """The packed source columns, then each sink's choice of rows and its computed columns."""
    tables = []
    for sink, route in routes.items():
        layout = json.dumps({"sink": sink, "columns": route.columns, "rejected": route.rejected})
        about = {"row": route.picked, "operation": route.operations}
        choice = pa.table({name: array for name, array in about.items() if array is not None})
        tables += [choice.replace_schema_metadata({"route": layout}), route.computed]
    return source + pack(tables)


@dataclass(frozen=True)
class Routed:
    """The body of a routed block."""

    source: pa.Table
    routes: dict[str, Route]
    converted: dict[str, Any] = field(default_factory=dict)  # by sink, what its target has made of its rows so far

    @classmethod
    def read(cls, body: bytes) -> "Routed":
        return cls.of_streams(unpack(body))

    @classmethod
    def of_streams(cls, streams: Sequence[pa.Table]) -> "Routed":
        source, *rest = streams or [pa.table({})]
        routes = {}
        for choice, computed in zip(rest[::2], rest[1::2], strict=True):
            layout = json.loads(choice.schema.metadata[b"route"])
            about = {name: choice[name].combine_chunks() for name in choice.column_names}
            rejected = {int(position): reason for position, reason in layout["rejected"].items()}
            routes[layout["sink"]] = Route(
                about.get("row"), layout["columns"], computed, about.get("operation"), rejected
            )
        return cls(source, routes)

    def rows(self, sink: str) -> pa.Table:
        """The rows as the sink's target gets them."""
        route = self.routes.get(sink)
        return pa.table({}) if route is None else route.apply(self.source)

    def row(self, position: int) -> tuple[str | None, pa.Table]:
        """One of the source's rows, with its table where a block has several."""
        return None, self.source.take([position])

    def count(self, sink: str) -> int:
        route = self.routes.get(sink)
        return 0 if route is None else len(self.source if route.picked is None else route.picked)

    def positions(self, sink: str) -> Sequence[int]:
        """Where each of a sink's rows stands among the block's rows."""
        picked = self.routes[sink].picked
        return range(self.source.num_rows) if picked is None else cast(list[int], picked.to_pylist())

    def operations(self, sink: str, fixed: Operation | None) -> list[Operation]:
        own = self.routes[sink].operations
        return [fixed or "insert"] * self.count(sink) if own is None else list(own.to_pylist())

    def origin(self, position: int) -> str:
        """What follows a row's serial in a message: its table where a block has several, and its place in a topic."""
        table, row = self.row(position)
        place = [row[name][0].as_py() for name in (PARTITION, OFFSET) if name in row.column_names]
        return (f" of {table}" if table else "") + (" (partition {}, offset {})".format(*place) if place[1:] else "")

    def unmatched_positions(self) -> NDArray[np.int64]:
        """The rows that no sink takes or rejects."""
        is_unmatched = np.full(self.source.num_rows, bool(self.routes))
        for route in self.routes.values():
            if route.picked is None:
                return np.empty(0, np.int64)
            is_unmatched[np.asarray(route.picked)] = is_unmatched[list(route.rejected)] = False
        return np.flatnonzero(is_unmatched)

    def unmatched(self) -> int:
        return len(self.unmatched_positions())
