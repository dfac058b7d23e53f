"""Turns a source block into a routed one, by each sink's mapping."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import cast

import pyarrow as pa

from ismstream.config.log import LogSink
from ismstream.config.service import Service
from ismstream.config.sink import Sink
from ismstream.model.allowance import Allowance
from ismstream.model.bisect_rows import failing_rows
from ismstream.model.block import Block, pack, unpack
from ismstream.model.columns import PROBLEM, RECORD, SERIAL, match_name, positions_of, row_label, serials_in
from ismstream.model.errors import BadRow, IsmError, arising_at
from ismstream.model.expressions import Evaluator
from ismstream.model.record_parts import OFFSET, PARTITION
from ismstream.model.routed import Route, Routed, pack_routed
from ismstream.model.routed_changes import MappedChanges, RoutedChanges, pack_changes
from ismstream.model.table_changes import info_of, serials_of
from ismstream.processors.changes import ChangeMapping
from ismstream.processors.mapping import Mapping
from ismstream.processors.record_kinds import route_kind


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
        self._mapping = partial(
            Mapping, evaluator=evaluator, zone=zone, folder=folder, parameters=service.row_parameters
        )
        self._mappings = {name: self._mapping(name, sink) for name, sink in service.sinks.items()}
        self._of_tables: dict[tuple[str, str], Mapping] = {}  # by sink and what it does
        self._parse = cache(partial(evaluator.parse, "an expression"))
        self._may_hold = cache(evaluator.may_hold)

    def interrupt(self) -> None:
        """From another thread: end the expression that is running."""
        self._evaluator.interrupt()

    def route(self, block: Block) -> Block:
        if not block.body:
            return replace(block, routing=self._routing)
        if self.service.source.has_changes:
            return replace(
                block, routing=self._routing, sent_at=time.time(), body=self._route_changes(block), tables=()
            )
        rows = block.rows()
        allowance = partial(self.service.allowance, rows.num_rows, replay=bool(block.replay_for))
        sinks = [sink for sink in self._mappings if sink in (block.replay_for or self._mappings)]
        routes = {sink: self.route_rows(sink, rows, block.serial_column, allowance(), block.table) for sink in sinks}
        self._check_matched(block, lambda: Routed(rows, routes))
        shared = {block.serial_column, PARTITION, OFFSET} | {
            origin for route in routes.values() for origin in route.columns.values()
        }
        needed, source = (
            [column for column in rows.column_names if column in shared],
            pack([rows]) if block.tables else block.body,
        )
        if allowance() is None and needed != rows.column_names:  # A dead letter would need the whole row.
            source = pack([rows.select(needed)])
        return replace(block, routing=self._routing, sent_at=time.time(), body=pack_routed(source, routes), tables=())

    def _route_changes(self, block: Block) -> bytes:
        sinks = {name: MappedChanges() for name in self._mappings if name in (block.replay_for or self._mappings)}
        may_be_unread = not self.service.source.reads_database
        mapping = [name for name in sinks if any(self.service.sinks[name].mapping) or may_be_unread]
        tables = unpack(block.body) if mapping else []
        for name in mapping:
            allowance = self.service.allowance(block.row_count, replay=bool(block.replay_for))
            mapped = {place: self.map_changes(name, changes, allowance) for place, changes in enumerate(tables)}
            sinks[name] = MappedChanges(
                {place: changes for place, (changes, _) in mapped.items() if changes is not tables[place]},
                {serial: why for _, rejected in mapped.values() for serial, why in rejected.items()},
            )
        if mapping:
            self._check_matched(block, lambda: RoutedChanges.of(tables, sinks))
        return pack_changes(block.body, sinks)

    def _check_matched(self, block: Block, routed: Callable[[], Routed]) -> None:
        if self.service.unmatched == "stop" and not block.replay_for:
            whole = routed()
            for position in whole.unmatched_positions()[:1].tolist():
                serial = serials_in(whole.source, block.serial_column)[position]
                label = row_label(block.serial_column, serial, block.table) + whole.origin(position)
                raise BadRow(f"no sink takes {label}", "Add a sink for it, widen a `where`, or set unmatched: ignore.")

    def change_mapping(self, sink: str, changes: pa.Table) -> ChangeMapping | None:
        """None if the sink takes this table as it is."""
        config = cast(LogSink, self.service.sinks[sink]).for_table(info_of(changes))
        return (
            ChangeMapping(sink, config, changes, self._inputs, self._may_hold)
            if any(config.mapping) and not info_of(changes).cascade
            else None
        )

    def _inputs(self, text: str, names: Collection[str]) -> set[str]:
        return set(filter(None, (match_name(name, names) for name in self._parse(text).names)))

    def map_changes(
        self, sink: str, changes: pa.Table, allowance: Allowance | None = None
    ) -> tuple[pa.Table, dict[int, str]]:
        """One table's changes from a log as a sink gets them, and why it refuses some, by their serials."""

        def route(config: Sink, rows: pa.Table) -> Route:
            if (known := (sink, repr(config.mapping))) not in self._of_tables:
                self._of_tables[known] = self._mapping(sink, config)
            return self._route_by(self._of_tables[known], sink, rows, SERIAL, allowance, None)

        if PROBLEM in changes.column_names:
            return changes[:0], dict(zip(serials_of(changes).tolist(), changes[PROBLEM].to_pylist(), strict=True))
        mapping = self.change_mapping(sink, changes)
        try:
            return mapping.apply(route) if mapping else (changes, {})
        except IsmError as error:
            error.cause = f"{info_of(changes).label}: {error.cause}"
            error.sinks = [sink]
            raise

    def route_rows(
        self, sink: str, rows: pa.Table, serial: str, allowance: Allowance | None = None, table: str | None = None
    ) -> Route:
        """Rows that cannot be read or mapped are rejected as far as they are allowed. More raise BadRow."""
        route = partial(self._route_by, self._mappings[sink], sink, serial=serial, allowance=allowance, table=table)
        kind = self.service.sinks[sink].record_kind
        with arising_at([sink]):
            return route_kind(rows, kind, route) if kind else route(rows)

    def _route_by(
        self, mapping: Mapping, sink: str, rows: pa.Table, serial: str, allowance: Allowance | None, table: str | None
    ) -> Route:
        unread = {}
        if serial in (RECORD, SERIAL) and PROBLEM in rows.column_names:
            problems, rows = rows[PROBLEM].combine_chunks(), rows.drop_columns(PROBLEM)
            unread = {row: problems[row].as_py() for row in positions_of(problems.is_valid())}

        def without(bad: dict[int, str]) -> pa.Array:
            return pa.array([position for position in range(rows.num_rows) if position not in bad], pa.int64())

        def route_without(bad: dict[int, str]) -> Route:
            if not bad:
                return mapping.route(rows, serial)
            if not len(good := without(bad)) and serial == SERIAL:  # No record may have shown the columns yet.
                return Route(good, {}, pa.table({}), rejected=bad)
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
            label = row_label(serial, serials_in(rows, serial)[min(bad)], table) + Routed(rows, {}).origin(min(bad))
            first = f"{label}, sink {sink}: {bad[min(bad)]}"
            if allowance is None:
                raise BadRow(first, "Correct the mapping; in an expression, try(...) makes a value that fails NULL.")
            raise self.service.commit.too_many(first)
        return route_without(unread | bad)
