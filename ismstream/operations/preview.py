"""`ismstream preview`: the next rows as each sink would get them. It changes nothing."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.databases.values.fit import Rejection
from ismstream.files.records import fit_records
from ismstream.jobs.sample import period_now, sample
from ismstream.model.clock import wall_clock
from ismstream.model.columns import RECORD, Operation, as_dicts
from ismstream.model.errors import WrongCall
from ismstream.model.handlers import Period
from ismstream.model.routed import Routed
from ismstream.processors.routing import Router
from ismstream.producers.row_set import RowSet
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader
from ismstream.producers.sources.serial.source import begun, first_position
from ismstream.sinks.commit.startup import table_targets
from ismstream.sinks.file.sink import FileSink, connection_of
from ismstream.sinks.table.sink import TableSink
from ismstream.state.jobs import Request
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


def preview(
    project: Project, service: str, sinks: list[str], count: int, after: int | None, request: Request | None = None
) -> Iterator[Preview]:
    router, config = Router(project.services[service], project.folder), project.services[service]
    if config.kind != "batch" and request not in (None, Request()):
        raise WrongCall(f"{service} follows a serial, so it takes neither --source-file nor --param", "Leave that out.")
    with closing(Databases()) as databases:
        if config.kind == "batch":
            starts = _of_job(project, service, databases, len(sinks), count, after or 0, request or Request())
        else:
            starts = _of_source(project, service, databases, sinks, count, after)
        for sink, (period, table, start, batch) in zip(sinks, starts, strict=True):
            if not batch:
                yield Preview(sink, "", start, 0, [])
                continue
            routed = Routed(batch.table(), {sink: router.route_rows(sink, batch.table(), batch.column, len(batch))})
            operations = routed.operations(sink, config.sinks[sink].operation.name)
            place, rows, rejected = _fitted(project, period, table, databases, sink, routed.rows(sink), operations)
            yield Preview(sink, place, start, len(batch), _listed(batch, routed, sink, operations, rows, rejected))


_Start = tuple[Period, str | None, int, RowSet]  # with the source's name, and the serial before the rows


def _of_job(
    project: Project, service: str, databases: Databases, sinks: int, count: int, after: int, request: Request
) -> Iterator[_Start]:
    if project.services[service].is_direct:
        raise WrongCall(f"{service} moves files as they are, and reads no rows")
    period = period_now(project, service, request)
    source, rows = sample(project, period, request, databases, max(0, after) + count)
    return repeat((period, source, after, RowSet.of(rows[max(0, after) :], RECORD)), sinks)


def _of_source(
    project: Project, service: str, databases: Databases, sinks: list[str], count: int, after: int | None
) -> Iterator[_Start]:
    source = SerialReader(service, project, databases)
    with State(project.settings) as state:
        for sink in sinks:
            view, start = _next_place(state, source, sink)
            start = start if after is None else after
            yield (
                Period(service, view.date, view.period),
                view.table,
                start,
                next(source.scan(view, start, None, count)),
            )


def _next_place(state: State, source: SerialReader, sink: str) -> tuple[PeriodView, int]:
    task = state.existing_tasks().get(source.name)
    if task is None or task.position is None:
        position = first_position(source, Periods(source, wall_clock))
        view = source.view(position.period, position.date)
        return view, begun(source, view, position).serial
    for entry in state.ledger.entries(task.id, task.applied([sink])[0] + 1, task.last_block):
        if entry.row_count and entry.late is None and not entry.void:
            return PeriodView(entry.period, entry.date, entry.table), entry.after
    return source.view(task.position.period, task.position.date), task.position.serial


def _fitted(
    project: Project,
    period: Period,
    source: str | None,
    databases: Databases,
    sink: str,
    rows: pa.Table,
    operations: list[Operation],
) -> tuple[str, pa.Table, dict[int, Rejection]]:
    service, config = period.service, project.services[period.service].sinks[sink]
    if config.topic:
        return f"the topic {config.topic}", *fit_records(rows, avro=config.format.type == "avro")
    if config.writes_file:
        files = FileSink(project, service, sink, connection_of(project, service, sink, str(config.system)))
        try:
            writer = (
                files.writer_of(project.batch(service).target_format(sink, config.file or source or ""))
                if period.started
                else files.writer
            )
        except ValueError:  # The request's name will say it.
            return f"a file in {config.system}", rows, {}
        return f"a {writer.layout.type} file in {config.system}", rows, writer.encode(rows).rejected
    [target] = table_targets(project, service, [sink], databases)
    member = target.members[sink]
    if not isinstance(member, TableSink):
        return f"a statement in {target.name}", *member.fitted(rows)
    name = member.table_name(period, source)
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
    batch: RowSet,
    routed: Routed,
    sink: str,
    operations: list[Operation],
    rows: pa.Table,
    rejected: dict[int, Rejection],
) -> list[PreviewRow]:
    listed = [PreviewRow(batch.serials[at], None, None, why) for at, why in routed.routes[sink].rejected.items()]
    for row, (position, values) in enumerate(zip(routed.positions(sink), as_dicts(rows), strict=True)):
        error = str(rejected[row]) if row in rejected else None
        listed.append(PreviewRow(batch.serials[position], operations[row], None if error else values, error))
    return sorted(listed, key=lambda row: row.serial)
