"""`ismstream preview`: the next rows as each sink would get them. It changes nothing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from itertools import repeat
from typing import Any

import pyarrow as pa

from ismstream.config.kinds import SOURCES
from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.jobs.sample import first_rows, period_now
from ismstream.model.allowance import Allowance
from ismstream.model.clock import wall_clock
from ismstream.model.columns import RECORD, Operation, as_dicts
from ismstream.model.errors import Misconfigured, WrongCall
from ismstream.model.handlers import Period
from ismstream.model.routed import Routed
from ismstream.model.table_changes import own_names, serials_of, stacked
from ismstream.operations.current_tables import current_tables
from ismstream.processors.routing import Router
from ismstream.producers.row_set import RowSet
from ismstream.producers.source import SourceContext
from ismstream.producers.sources.log.administration import source_database
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader
from ismstream.producers.sources.serial.start import begun, first_position
from ismstream.sinks.kinds import target_class
from ismstream.sinks.target import Sample, TargetContext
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
    table: str | None = None  # of a log, whose first rows these are


def preview(
    project: Project,
    service: str,
    sinks: list[str],
    count: int,
    after: int | None,
    request: Request | None = None,
    tables: Sequence[str] = (),
) -> Iterator[Preview]:
    router, config = Router(project.services[service], project.folder), project.services[service]
    if config.kind != "batch" and request not in (None, Request()):
        raise WrongCall(
            f"{service} is no batch service, so it takes no --source-file, --date or --param", "Leave that out."
        )
    config.source.refuse_tables(tables)
    with closing(Databases()) as databases:
        context = TargetContext(project, service, databases)
        if config.source.has_changes:
            if after is not None:
                config.source.require_serial("--after")
            yield from _of_changes(context, router, sinks, count, tables)
            return
        starts: Iterator[_Start]
        if config.kind == "batch":
            starts = repeat(_of_job(context, count, after or 0, request or Request()), len(sinks))
        elif config.source.follow == "serial":
            starts = _of_serial(context, sinks, count, after)
        else:
            starts = repeat(_of_other(context, count, after), len(sinks))
        for sink, (period, table, start, fetched) in zip(sinks, starts, strict=True):
            if not fetched:
                yield Preview(sink, "", start, 0, [])
                continue
            source = fetched.table()
            routed = Routed(source, {sink: router.route_rows(sink, source, fetched.column, Allowance())})
            operations = routed.operations(sink, config.sinks[sink].operation.name)
            sample = Sample(period, table, source, routed.rows(sink), operations)
            place, rows, rejected = target_class(context, sink).preview(context, sink, sample)
            yield Preview(sink, place, start, len(fetched), _listed(fetched, routed, sink, operations, rows, rejected))


_Start = tuple[Period, str | None, int, RowSet | None]  # with the source's name, and the serial before the rows


def _of_changes(
    context: TargetContext, router: Router, sinks: list[str], count: int, names: Sequence[str]
) -> Iterator[Preview]:
    """Each table's first rows, as a load gives them. The log itself can be read only by the running service."""
    with source_database(context.project, context.name, context.databases).session() as session:
        tables, period = (
            current_tables(context.project, context.name, session, names),
            Period(context.name, date.today(), 1),
        )
        for label in tables.infos:
            try:
                source = stacked(list(tables.rows(label, count)))
            except Misconfigured as unread:
                raise tables.refusals.get(label, unread) from None
            for sink in sinks:
                changes, refused = router.map_changes(sink, source, Allowance())
                listed, place = [PreviewRow(serial, None, None, why) for serial, why in refused.items()], ""
                if own_names(changes):
                    sample = Sample(period, label, source, changes, ["insert"] * changes.num_rows)
                    place, rows, rejected = target_class(context, sink).preview(context, sink, sample)
                    for row, (serial, values) in enumerate(
                        zip(serials_of(changes).tolist(), as_dicts(rows), strict=True)
                    ):
                        error = str(rejected[row]) if row in rejected else None
                        listed.append(PreviewRow(serial, "insert", None if error else values, error))
                yield Preview(sink, place, 0, source.num_rows, sorted(listed, key=lambda row: row.serial), label)


def _of_job(context: TargetContext, count: int, after: int, request: Request) -> _Start:
    if context.service.is_direct:
        raise WrongCall(f"{context.name} moves files as they are, and reads no rows")
    period = period_now(context.project, context.name, request)
    source, rows = first_rows(context.project, period, request, context.databases, max(0, after) + count)
    return period, source, after, RowSet.of(rows[max(0, after) :], RECORD)


def _of_other(context: TargetContext, count: int, after: int | None) -> _Start:
    """The rows after the task's position, from any source that fills the contract."""
    project, name, config = context.project, context.name, context.service.source
    if after is not None:
        config.require_serial("--after")
    with State(project.settings) as state:
        task = state.existing_tasks().get(name)
    with closing(SOURCES.load(config.follow)(SourceContext(project, name, context.databases))) as source:
        position = (task and task.position) or source.start()
        block = source.fetch(position).block
    rows = block.rows.upto(position.serial + count) if block and block.rows else None
    return Period(name, position.date, position.period), block and block.table, position.serial, rows


def _of_serial(context: TargetContext, sinks: list[str], count: int, after: int | None) -> Iterator[_Start]:
    project, service = context.project, context.name
    source = SerialReader(service, project, context.databases)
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


def _listed(
    fetched: RowSet,
    routed: Routed,
    sink: str,
    operations: list[Operation],
    rows: pa.Table,
    rejected: Mapping[int, object],
) -> list[PreviewRow]:
    listed = [PreviewRow(fetched.serials[at], None, None, why) for at, why in routed.routes[sink].rejected.items()]
    for row, (position, values) in enumerate(zip(routed.positions(sink), as_dicts(rows), strict=True)):
        error = str(rejected[row]) if row in rejected else None
        listed.append(PreviewRow(fetched.serials[position], operations[row], None if error else values, error))
    return sorted(listed, key=lambda row: row.serial)
