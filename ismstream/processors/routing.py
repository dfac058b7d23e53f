"""Turns a source block into a routed one, by each sink's `where` and `columns`."""

import time
from dataclasses import replace
from functools import lru_cache

import pyarrow as pa

from ismstream.block import Block, Route, pack_routed, unpack
from ismstream.columns import match_name
from ismstream.config.service import Service, Sink
from ismstream.errors import BadRow, Misconfigured
from ismstream.processors.expressions import Evaluator, Expression


class Router:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._routing = service.routing
        self._evaluator = Evaluator(service.source.timezone)
        self._parse = lru_cache(maxsize=None)(self._evaluator.parse)

    def route(self, block: Block) -> Block:
        if not block.body:
            return replace(block, routing=self._routing)
        [rows] = unpack(block.body)
        routes = {}
        for name, sink in self.service.sinks.items():
            try:
                routes[name] = self.route_rows(name, sink, rows)
            except BadRow as error:
                row, cause = self._first_bad(name, sink, rows, error)
                raise BadRow(
                    f"serial {rows[block.serial_column][row]}, sink {name}: {cause.cause}",
                    "Correct the expression; try(...) makes a value that fails NULL.",
                ) from None
        shared = {block.serial_column} | {origin for route in routes.values() for origin in route.columns.values()}
        kept = rows.select([column for column in rows.column_names if column in shared])
        return replace(block, routing=self._routing, sent_at=time.time(), body=pack_routed(kept, routes))

    def route_rows(self, name: str, sink: Sink, rows: pa.Table) -> Route:
        """A column that is only copied or renamed does not pass through DuckDB."""
        names = rows.column_names
        columns: dict[str, str | None] = {}
        outputs: dict[str, Expression] = {}
        for target, text in (sink.columns or {column: column for column in names}).items():
            columns[target] = match_name(text, names)
            if columns[target] is None:
                expression = self._parse(f"sinks.{name}.columns.{target}", text)
                columns[target] = match_name(expression.names[0], names) if expression.is_column else None
                outputs |= {} if columns[target] else {target: expression}
        where = self._parse(f"sinks.{name}.where", sink.where) if sink.where else None
        if where is None and not outputs:
            return Route(None, columns, pa.table({}))
        try:
            positions, computed = self._evaluator.run(rows, where, outputs)
        except Misconfigured as error:
            if "Referenced column" in error.cause:
                error.remedy = f"The source's columns are {', '.join(names)}; text takes single quotes."
            raise
        return Route(positions if len(positions) < rows.num_rows else None, columns, computed)

    def _first_bad(self, name: str, sink: Sink, rows: pa.Table, error: BadRow) -> tuple[int, BadRow]:
        """Find the shortest run of rows from the start that fails. Its last row is the cause."""
        good, bad = 0, rows.num_rows
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                self.route_rows(name, sink, rows[:middle])
                good = middle
            except BadRow as earlier:
                bad, error = middle, earlier
        return good, error
