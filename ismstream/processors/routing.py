"""Turns a source block into a routed one, by each sink's mapping."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from ismstream.config.service import Service
from ismstream.model.allowance import Allowance
from ismstream.model.bisect_rows import failing_rows
from ismstream.model.block import Block, pack
from ismstream.model.columns import PROBLEM, RECORD, positions_of, row_label, serials_in
from ismstream.model.errors import BadRow
from ismstream.model.expressions import Evaluator
from ismstream.model.routed import Route, pack_routed
from ismstream.processors.mapping import Mapping


class Router:
    """Maps each block for all sinks of one service.

    The same block always gives the same routes, unless an expression or a handler is volatile. One thread at a time
    calls it.
    """

    def __init__(self, service: Service, folder: Path) -> None:
        self.service = service
        self._routing = service.routing
        zone = service.source.timezone
        self._evaluator = evaluator = Evaluator(zone)
        self._mappings = {name: Mapping(name, sink, evaluator, zone, folder) for name, sink in service.sinks.items()}

    def interrupt(self) -> None:
        """From another thread: end the expression that is running."""
        self._evaluator.interrupt()

    def route(self, block: Block) -> Block:
        if not block.body:
            return replace(block, routing=self._routing)
        rows = block.rows()
        allowance = partial(self.service.allowance, rows.num_rows, replay=bool(block.replay_for))
        sinks = [sink for sink in self._mappings if sink in (block.replay_for or self._mappings)]
        routes = {sink: self.route_rows(sink, rows, block.serial_column, allowance(), block.table) for sink in sinks}
        shared = {block.serial_column} | {origin for route in routes.values() for origin in route.columns.values()}
        needed, source = (
            [column for column in rows.column_names if column in shared],
            pack([rows]) if block.tables else block.body,
        )
        if allowance() is None and needed != rows.column_names:  # A dead letter would need the whole row.
            source = pack([rows.select(needed)])
        return replace(block, routing=self._routing, sent_at=time.time(), body=pack_routed(source, routes), tables=())

    def route_rows(
        self, sink: str, rows: pa.Table, serial: str, allowance: Allowance | None = None, table: str | None = None
    ) -> Route:
        """Rows that cannot be read or mapped are rejected as far as they are allowed. More raise BadRow."""
        mapping, unread = self._mappings[sink], {}
        if serial == RECORD and PROBLEM in rows.column_names:
            problems, rows = rows[PROBLEM].combine_chunks(), rows.drop_columns(PROBLEM)
            unread = {row: problems[row].as_py() for row in positions_of(problems.is_valid())}

        def without(bad: dict[int, str]) -> pa.Array:
            return pa.array([position for position in range(rows.num_rows) if position not in bad], pa.int64())

        def route_without(bad: dict[int, str]) -> Route:
            if not bad:
                return mapping.route(rows, serial)
            good = without(bad)
            route = mapping.route(rows.take(good), serial)
            rejected = bad | {good[position].as_py(): reason for position, reason in route.rejected.items()}
            return replace(route, picked=good if route.picked is None else good.take(route.picked), rejected=rejected)

        try:
            return route_without(unread)
        except BadRow:
            read = without(unread)
            found = failing_rows(len(read), lambda start, stop: mapping.route(rows.take(read[start:stop]), serial))
            bad, is_allowed = {}, True
            for position, error in found:
                bad[at := read[position].as_py()] = error.cause
                if not (is_allowed := allowance is not None and allowance.take(at)):
                    break
            if not bad:
                raise
        if not is_allowed:
            first = f"{row_label(serial, serials_in(rows, serial)[min(bad)], table)}, sink {sink}: {bad[min(bad)]}"
            if allowance is None:
                raise BadRow(first, "Correct the mapping; in an expression, try(...) makes a value that fails NULL.")
            raise self.service.commit.too_many(first)
        return route_without(unread | bad)
