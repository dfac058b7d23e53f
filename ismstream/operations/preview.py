"""`ismstream preview`: the next rows as each sink would get them. It changes nothing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from datetime import date
from itertools import product, repeat
from typing import Any, cast

import pyarrow as pa

from ismstream.config.kinds import SOURCES
from ismstream.config.log import matches
from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.jobs.sample import first_rows, period_now
from ismstream.model.allowance import Allowance
from ismstream.model.clock import wall_clock
from ismstream.model.columns import RECORD, Operation, as_dicts
from ismstream.model.errors import Misconfigured, WrongCall
from ismstream.model.handlers import Period
from ismstream.model.routed import Routed
from ismstream.model.table_changes import DELETE, UPDATE, info_of, operations_of, own_names, serials_of, stacked
from ismstream.operations.current_tables import current_tables
from ismstream.processors.routing import Router
from ismstream.producers.row_set import RowSet
from ismstream.producers.source import SourceContext
from ismstream.producers.sources.log.administration import source_database
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader
from ismstream.producers.sources.serial.start import begun, first_position
from ismstream.producers.sources.topic.rows import table_of
from ismstream.producers.sources.topic.source import TopicReader
from ismstream.sinks.kinds import target_class
from ismstream.sinks.target import Sample, TargetContext
from ismstream.state.jobs import Request
from ismstream.state.store import State
from ismstream.supervisor.clusters import reached_cluster

_OPERATIONS: dict[int, Operation] = {UPDATE: "update", DELETE: "delete"}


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
        if after is not None and config.kind != "batch":
            config.source.require_serial("--after")
        if config.source.is_topic:
            yield from _of_topics(context, router, sinks, count, tables)
            return
        if config.source.has_changes:
            yield from _of_tables(context, router, sinks, count, tables)
            return
        starts: Iterator[_Start]
        if config.kind == "batch":
            starts = repeat(_of_job(context, count, after or 0, request or Request()), len(sinks))
        elif config.source.follow == "serial":
            starts = _of_serial(context, sinks, count, after)
        else:
            starts = repeat(_of_other(context, count), len(sinks))
        yield from (_of_rows(context, router, sink, start) for sink, start in zip(sinks, starts, strict=True))


_Start = tuple[Period, str | None, int, RowSet | None]  # with the source's name, and the serial before the rows


def _of_rows(context: TargetContext, router: Router, sink: str, start: _Start) -> Preview:
    period, table, after, fetched = start
    if not fetched:
        return Preview(sink, "", after, 0, [])
    source = fetched.table()
    routed = Routed(source, {sink: router.route_rows(sink, source, fetched.column, Allowance())})
    operations = routed.operations(sink, context.service.sinks[sink].operation.name)
    place, rows, rejected = "", routed.rows(sink), cast(Mapping[int, object], {})
    if rows.num_columns or not routed.routes[sink].rejected:
        place, rows, rejected = target_class(context, sink).preview(
            context, sink, Sample(period, table, source, rows, operations)
        )
    return Preview(sink, place, after, len(fetched), listed_rows(fetched, routed, sink, operations, rows, rejected))


def _of_changes(context: TargetContext, router: Router, sink: str, source: pa.Table) -> Preview:
    changes, refused = router.map_changes(sink, source, Allowance())
    listed, place, label = (
        [PreviewRow(serial, None, None, why) for serial, why in refused.items()],
        "",
        info_of(source).label,
    )
    if own_names(changes):
        operations = [_OPERATIONS.get(one, "insert") for one in operations_of(changes).tolist()]
        sample = Sample(Period(context.name, date.today(), 1), label, source, changes, operations)
        place, rows, rejected = target_class(context, sink).preview(context, sink, sample)
        for row, (serial, values) in enumerate(zip(serials_of(changes).tolist(), as_dicts(rows), strict=False)):
            error = str(rejected[row]) if row in rejected else None
            listed.append(PreviewRow(serial, operations[row], None if error else values, error))
    return Preview(sink, place, 0, source.num_rows, sorted(listed, key=lambda row: row.serial), label)


def _of_tables(
    context: TargetContext, router: Router, sinks: list[str], count: int, names: Sequence[str]
) -> Iterator[Preview]:
    """Each table's first rows, as a load gives them. The log itself can be read only by the running service."""
    with source_database(context.project, context.name, context.databases).session() as session:
        tables = current_tables(context.project, context.name, session, names)
        for label in tables.infos:
            try:
                source = stacked(list(tables.rows(label, count)))
            except Misconfigured as unread:
                raise tables.refusals.get(label, unread) from None
            yield from (_of_changes(context, router, sink, source) for sink in sinks)


def _of_topics(
    context: TargetContext, router: Router, sinks: list[str], count: int, names: Sequence[str]
) -> Iterator[Preview]:
    """Each topic's next records."""
    project, name = context.project, context.name
    with State(project.settings) as state:
        task = state.existing_tasks().get(name)
    reaching = nullcontext() if context.service.source.system else reached_cluster(project)
    with (
        reaching as cluster,
        closing(TopicReader(SourceContext(project, name, context.databases, cluster=cluster))) as source,
    ):
        samples = source.samples(task.position if task else None, count, or_last=False)
    found = [(table_of(topic, made.shape), made.rows) for topic, made in samples if made.rows]
    found = [(info, rows) for info, rows in found if not names or matches(names, info.schema, info.name, info.schema)]
    yield from (Preview(sink, "", 0, 0, []) for sink in sinks if not found)
    for (info, plain), sink in product(found, sinks):
        rows = source.hidden(plain, info.name)
        if not rows.by_table:
            yield _of_rows(context, router, sink, (Period(name, date.today(), 1), info.name, 0, rows))
        yield from (_of_changes(context, router, sink, changes) for changes in rows.by_table.values())


def _of_job(context: TargetContext, count: int, after: int, request: Request) -> _Start:
    if context.service.is_direct:
        raise WrongCall(f"{context.name} moves files as they are, and reads no rows")
    period = period_now(context.project, context.name, request)
    source, rows = first_rows(context.project, period, request, context.databases, max(0, after) + count)
    return period, source, after, RowSet.of(rows[max(0, after) :], RECORD)


def _of_other(context: TargetContext, count: int) -> _Start:
    """The rows after the task's position, from any source that fills the contract."""
    project, name, config = context.project, context.name, context.service.source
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


def listed_rows(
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
