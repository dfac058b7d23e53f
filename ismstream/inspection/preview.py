"""`ismstream preview`: the next rows as each sink would get them. It changes nothing."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ismstream.clock import wall_clock
from ismstream.columns import Operation, as_dicts
from ismstream.config.project import Project
from ismstream.databases.fit import Rejection
from ismstream.databases.pool import Databases
from ismstream.handlers import Period
from ismstream.processors.routing import Router
from ismstream.producers.batch import Batch
from ismstream.producers.periods import Periods
from ismstream.producers.source import Source, View
from ismstream.records import fit_records
from ismstream.routed import Routed
from ismstream.sinks.file_sink import FileSink, site_of
from ismstream.sinks.plan import table_targets
from ismstream.sinks.table_sink import TableSink
from ismstream.state.store import State


@dataclass(frozen=True)
class PreviewRow:
    serial: int
    operation: Operation | None
    values: dict[str, Any] | None
    error: str | None = None


@dataclass(frozen=True)
class Preview:
    sink: str
    destination: str
    after: int
    source_rows: int
    rows: list[PreviewRow]


def preview(project: Project, service: str, sinks: list[str], count: int, after: int | None) -> Iterator[Preview]:
    router = Router(project.services[service], project.folder)
    with State(project.settings) as state, closing(Databases()) as databases:
        source = Source(service, project, databases)
        for sink in sinks:
            view, start = _next_place(state, source, sink)
            start = start if after is None else after
            batch = next(source.scan(view, start, None, count))
            if not batch:
                yield Preview(sink, "", start, 0, [])
                continue
            routed = Routed(batch.table(), {sink: router.route_rows(sink, batch.table(), batch.column, len(batch))})
            operations = routed.operations(sink, project.services[service].sinks[sink].operation.name)
            place, rows, rejected = _fitted(project, source, databases, sink, view, routed.rows(sink), operations)
            yield Preview(sink, place, start, len(batch), _listed(batch, routed, sink, operations, rows, rejected))


def _next_place(state: State, source: Source, sink: str) -> tuple[View, int]:
    task, config = state.existing_tasks().get(source.name), source.config
    if task is None or task.position is None:
        view = source.view(1, config.start_date or Periods(source, wall_clock).today())
        return view, (source.highest(view) or 0) if config.start_after == "latest" else config.start_after
    for entry in state.ledger.entries(task.id, task.applied([sink])[0] + 1, task.last_block):
        if entry.row_count and entry.late is None and not entry.void:
            return View(entry.period, entry.date, entry.table), entry.after
    return source.view(task.position.period, task.position.date), task.position.serial


def _fitted(
    project: Project,
    source: Source,
    databases: Databases,
    sink: str,
    view: View,
    rows: pa.Table,
    operations: list[Operation],
) -> tuple[str, pa.Table, dict[int, Rejection]]:
    config = project.services[source.name].sinks[sink]
    if config.topic:
        return f"the topic {config.topic}", *fit_records(rows, avro=config.format.type == "avro")
    if config.writes_file:
        site = site_of(project, source.name, sink, str(config.system))
        writer = FileSink(project, source.name, sink, site).writer
        return f"a {writer.layout.type} file in {config.system}", rows, writer.encode(rows).rejected
    [target] = table_targets(project, source.name, [sink], databases)
    member = target.members[sink]
    if not isinstance(member, TableSink):
        return f"a statement in {target.name}", *member.fitted(rows)
    name = member.table_name(Period(source.name, view.date, view.period), view.table)
    if not (config.create and target.database.is_missing):
        with target.database.session() as session:
            if table := member.find_table(session, name):
                added = member.new_columns(rows, table) if config.new_columns == "add" else []
                fitted, rejected = member.fitted(
                    member.destination(session, table), rows.drop_columns(added), operations
                )
                for column in added:
                    fitted = fitted.append_column(rows.field(column), rows[column])
                return f"{name} in {target.name}", fitted, rejected
    return f"{name} in {target.name}, which will be created", rows, {}


def _listed(
    batch: Batch, routed: Routed, sink: str, operations: list[Operation], rows: pa.Table, rejected: dict[int, Rejection]
) -> list[PreviewRow]:
    listed = [PreviewRow(batch.serials[at], None, None, why) for at, why in routed.routes[sink].rejected.items()]
    for row, (position, values) in enumerate(zip(routed.positions(sink), as_dicts(rows), strict=True)):
        error = str(rejected[row]) if row in rejected else None
        listed.append(PreviewRow(batch.serials[position], operations[row], None if error else values, error))
    return sorted(listed, key=lambda row: row.serial)
