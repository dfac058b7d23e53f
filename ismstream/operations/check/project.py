"""`ismstream check`: tries all that a run will need, and changes nothing."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from ismstream.config.loader import unread_files
from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.databases.schema import Table
from ismstream.kafka.topics import Topics
from ismstream.model.clock import wall_clock
from ismstream.model.columns import make_table
from ismstream.model.errors import IsmError, NoSuchTable
from ismstream.model.handlers import Period, load_handler
from ismstream.model.sqltext import PARAM
from ismstream.operations.check.batch import BatchCheck
from ismstream.sinks.file.check import check_file
from ismstream.operations.check.sinks import Level, Notes, SinkCheck
from ismstream.operations.check.tasks import check_task
from ismstream.producers.sources.serial.exact_guards import choose_guard, has_serial_index, table_behind
from ismstream.producers.sources.serial.numbering import Numbering
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader
from ismstream.sinks.commit.startup import decider_first, table_targets
from ismstream.sinks.table.target import TableTarget
from ismstream.state.identity import check_identity
from ismstream.state.records import Task
from ismstream.state.store import State
from ismstream.supervisor.clusters import running_cluster


@dataclass(frozen=True)
class Result:
    service: str | None
    subject: str
    level: Level
    text: str


def _run(service: str | None, subject: str, notes: Callable[[], Notes]) -> Iterator[Result]:
    try:
        yield from (Result(service, subject, level, text) for level, text in notes())
    except IsmError as error:
        yield Result(service, subject, "error", str(error))


def check_project(project: Project) -> Iterator[Result]:
    tasks: dict[str, Task] = {}

    def kafka() -> Notes:
        if project.services and not project.needs_kafka:
            yield "ok", "no service needs it"
            return
        if (cluster := running_cluster(project)) is None:
            yield "ok", "local; `run` starts it"
            return
        topics = Topics(cluster)
        brokers = topics.brokers()
        yield "ok", f"{cluster.address} answers; brokers: {brokers}"
        for name, service in project.services.items():
            yield from (("warning", difference) for difference in topics.differences(name, service))
            if (service.topic.replication or 1) > brokers:
                yield (
                    "error",
                    f"{name} asks for {service.topic.replication} replicas. Lower topic.replication.",
                )

    def state() -> Notes:
        with State(project.settings) as opened:
            tasks.update(opened.existing_tasks())
        yield "ok", f"{project.settings.state.dialect}; tasks: {len(tasks)}"

    yield from _run(None, "kafka", kafka)
    yield from _run(None, "state", state)
    yield from (Result(None, "topics", "warning", text) for text in unread_files(project.folder))
    if not project.services:
        yield Result(None, "topics", "warning", "there is no service. Add a topic config such as topics/orders.yaml")
    with closing(Databases()) as databases:
        for name, service in project.services.items():
            if not service.enabled:
                yield Result(name, "service", "warning", "it has enabled: false, so it does not run")
            if name in tasks:
                yield from _run(name, "task", partial(_task, project, tasks[name]))
            if service.kind == "deferred":
                yield from _ServiceCheck(project, name, tasks.get(name), databases).results()
                continue
            for subject, notes in BatchCheck(project, name, tasks.get(name), databases).subjects():
                yield from _run(name, subject, notes)


def _task(project: Project, task: Task) -> Notes:
    with State(project.settings) as state:
        check_identity(project, state, task)
    start = project.services[task.service].source.start_after
    if (
        task.last_block
        and task.position
        and (task.origin or "").partition(" ")[0] not in (str(start), "None" * (not start))
    ):
        yield "warning", "start_after has no effect, since the task has begun. `ismstream task set-serial` moves it"


class _ServiceCheck:
    def __init__(self, project: Project, name: str, task: Task | None, databases: Databases) -> None:
        self._project = project
        self._name = name
        self._service = project.services[name]
        self._task = task
        self._databases = databases
        self._view: PeriodView | None = None
        self._rows: pa.Table | None = None  # none of them: the source's columns

    def results(self) -> Iterator[Result]:
        yield from _run(self._name, "source", self._source)
        if self._rows is not None:
            yield from _run(self._name, "guard", self._guard)
            yield from _run(self._name, "serial", self._serial)
        view, reachable = self._view, True
        period, table = (Period(self._name, view.date, view.period), view.table) if view else (None, None)
        sinks = SinkCheck(self._project, self._name, self._task, period, table, self._rows)
        for lane in self._service.lanes:
            targets = table_targets(self._project, self._name, [*lane, *self._service.task_systems], self._databases)
            files = [sink for sink in lane if self._service.sinks[sink].writes_file]
            for sink in lane:
                target = next((target for target in targets if sink in target.sinks), None)
                notes = partial(sinks.table, target, sink) if target else partial(sinks.topic, sink)
                if sink in files:
                    notes = partial(check_file, self._project, self._name, sink, partial(sinks.mapped, sink))
                results = list(_run(self._name, f"sink {sink}", notes))
                reachable &= all(result.level != "error" for result in results)
                yield from results
            if len(targets) + len(files) > 1 and reachable:
                yield from _run(self._name, "commit", partial(self._commit, targets, files))
        for at in range(len(self._service.post_tasks)):
            notes = partial(check_task, self._project, self._name, self._service.post_tasks, at, self._databases)
            yield from _run(self._name, f"post task {at + 1}", notes)

    def _source(self) -> Notes:
        self._reader = source = SerialReader(self._name, self._project, self._databases)
        config, periods = source.config, Periods(source, wall_clock)
        position = self._task.position if self._task else None
        today = periods.today()
        self._view = view = source.view(
            *((position.period, position.date) if position else (1, config.start_date or today))
        )
        if self._service.parallel and self._service.parallel.handler:
            load_handler(self._service.parallel.handler, self._project.folder)
        try:
            if config.auto_serial and (missing := Numbering(source, view).missing_indexes):
                yield "warning", f"numbering scans the whole table until you run: {' '.join(missing)}"
            with source.open(view, None) as reading:
                columns = reading.relation.columns
                if config.reset.field:
                    source.column(reading.relation, config.reset.field, "reset.field")
        except NoSuchTable as error:
            if not source.is_still_to_come(view, error):
                raise
            yield "warning", f"the table {view.table} does not exist yet, and will be waited for"
            return
        self._rows = make_table((column.name, column.type, pa.array([], column.type.arrow)) for column in columns)
        yield (
            "ok",
            f"{config.system}: {'a query' if config.query else view.table} with {len(columns)} columns",
        )
        if source.database.system.accept_row_security:
            yield "warning", "accept_row_security is set, so rows that a policy hides are not delivered"
        if config.auto_serial and config.date_column:
            yield (
                "warning",
                f"auto_serial overwrites {config.date_column} with the business date in each row that it numbers. "
                "To keep the values in it, give date_column a column of its own",
            )
        final = periods.final_serial(view)
        if config.reset.withholds_marker:
            marker = (
                f"{config.reset.field} = {config.reset.value}"
                if config.reset.field
                else f"serial {final or 'at the final value'}"
            )
            yield (
                "warning",
                f"the row with {marker} is an end marker and is not delivered. If it is data, set send_final: true",
            )

    def _guard(self) -> Notes:
        assert self._view is not None
        guard = choose_guard(self._reader, self._view, wall_clock)
        yield "ok" if guard.guarantee.startswith("exact") else "warning", guard.guarantee

    def _serial(self) -> Notes:
        assert self._view is not None
        source, view, config = self._reader, self._view, self._service.source
        with source.open(view, None) as reading:
            if reading.key.startswith("cast"):
                yield (
                    "warning",
                    "it is text that is not padded with zeros to one width, so no index can serve a fetch",
                )
            query = reading.relation.select("1", f"where {reading.session.quote(reading.serial.name)} is null", limit=1)
            if not config.auto_serial and reading.session.rows(query.sql, *query.parameters):
                yield (
                    "warning",
                    f"some rows have NULL in {config.serial}, and are not delivered while they do",
                )
        if not config.auto_serial and (behind := table_behind(source, view)):
            yield from self._index(view, *behind)
        highest, position = source.highest(view), self._task.position if self._task else None
        if position and not position.rewinding and position.serial > (highest or 0):
            yield (
                "warning",
                (
                    f"the source's highest serial is {highest}, below the checkpoint's {position.serial}. "
                    "If the source was restored, truncated or reset, its new rows up to there are not delivered"
                ),
            )
        else:
            yield "ok", "the source has no rows" if highest is None else f"the highest is {highest}"

    def _index(self, view: PeriodView, table: Table, column: str) -> Notes:
        dated = table.column(self._service.source.date_column or "")
        with self._reader.database.session() as session:
            indexes = session.indexes(table)
            keys = [index.columns for index in indexes]
            if not has_serial_index(self._reader, view):
                wanted = session.names([dated.name, column] if dated else [column])
                statement = f"create index {session.quote(f'{table.bare_name[:50]}_serial')} on {table.sql} ({wanted});"
                yield (
                    "warning",
                    f"{table.bare_name}.{column} has no index, so every fetch scans the table. Run: {statement}",
                )
            shared = next((key for key in indexes if key.primary and column in key.columns), None)
            others = set(shared.columns if shared else ()) - {column, dated and dated.name}
            if (
                others
                and not table.columns[column].numbered
                and (column,) not in [one.columns for one in indexes if one.unique]
            ):
                yield (
                    "warning",
                    f"{column} is only a part of the primary key, so a later row with a delivered serial is missed",
                )
            if session.dialect == "sqlite" and (column,) in keys and table.columns[column].has_default:
                ddl = session.value(f"select sql from sqlite_master where name = {PARAM}", table.bare_name)
                if "autoincrement" not in ddl.lower():
                    yield (
                        "warning",
                        "without AUTOINCREMENT, a row that reuses the serial of a deleted last row is missed",
                    )

    def _commit(self, targets: list[TableTarget], files: list[str]) -> Notes:
        decider, *branches = [target.name for target in decider_first(targets)] or ["the state database"]
        branches += dict.fromkeys(str(self._service.sinks[sink].system) for sink in files)
        yield "ok", f"two-phase: {decider} decides; prepared in {', '.join(branches)}"
