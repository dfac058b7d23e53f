"""What `ismstream check` tries for a batch service."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.jobs.agent_client import transfer_for
from ismstream.jobs.sample import FirstRows, NothingToRead, first_rows, period_now
from ismstream.model.columns import PROBLEM, RECORD
from ismstream.model.errors import NoSuchTable
from ismstream.model.findings import Notes
from ismstream.model.handlers import Period, load_handler
from ismstream.model.parameters import NoValue
from ismstream.operations.check.sinks import check_commit, check_sink, with_mapping
from ismstream.operations.check.tasks import check_task
from ismstream.sinks.target import Sample, TargetContext
from ismstream.state.jobs import Request
from ismstream.state.records import Task


class BatchCheck:
    def __init__(self, project: Project, name: str, task: Task | None, databases: Databases) -> None:
        self._project = project
        self._name = name
        self._service = project.batch(name)
        self._context = TargetContext(project, name, databases, task)
        self._databases = databases
        self._period: Period | None = None
        self._sample: FirstRows | None = None

    def subjects(self) -> Iterator[tuple[str, Callable[[], Notes]]]:
        for at in range(len(self._service.pre_tasks)):
            yield (
                f"pre task {at + 1}",
                partial(check_task, self._project, self._name, self._service.pre_tasks, at, self._databases),
            )
        yield "source", partial(self._forgiving, self._source)
        for sink in self._service.sinks:
            yield f"sink {sink}", partial(self._forgiving, partial(self._sink, sink))
        if not self._service.is_direct:
            yield "commit", partial(check_commit, self._context, list(self._service.sinks))
        for at in range(len(self._service.post_tasks)):
            yield (
                f"post task {at + 1}",
                partial(check_task, self._project, self._name, self._service.post_tasks, at, self._databases),
            )

    def _forgiving(self, notes: Callable[[], Notes]) -> Notes:
        try:
            yield from notes()
        except NoValue as error:
            yield "ok", f"it is not tried: {error.cause}"
        except NoSuchTable as error:
            if not self._service.pre_tasks:
                raise
            yield "warning", f"{error.cause}, unless a pre task makes it"

    def _probe(self, system: str) -> str:
        with closing(transfer_for(self._project, self._service.agent)) as transfer:
            way = f", through the agent {self._service.agent}" if self._service.agent else ""
            return f"{system}: {transfer.probe(system)}{way}"

    def _source(self) -> Notes:
        service, source = self._service, self._service.source
        for handler in filter(
            None, (service.parameter_handler, *(sink.file_handler for sink in service.sinks.values()))
        ):
            load_handler(handler, self._project.folder)
        self._period = period_now(self._project, self._name, Request())
        if source.reads_files:
            yield "ok", self._probe(source.system) + "; files are moved as they are" * service.is_direct
        if service.is_direct:
            return
        try:
            self._sample = first_rows(self._project, self._period, Request(), self._databases, 1)
        except NothingToRead as error:
            if not source.reads_files:
                self._databases.get(source.system, self._project.settings.database(source.system)).session().close()
            yield "ok", f"its columns are not known yet: {error.cause}"
            return
        names = [name for name in self._sample.rows.column_names if name not in (RECORD, PROBLEM)]
        yield "ok", f"{self._sample.source or 'a query'} with {len(names)} columns"
        if source.query and "order" not in source.query.lower():
            yield "warning", "without ORDER BY a retry may get the rows in another order, and then refuses to go on"

    def _sink(self, name: str) -> Notes:
        table, rows = (self._sample.source, self._sample.rows[:0]) if self._sample else (None, None)
        sample, config = Sample(self._period, table, rows), self._service.sinks[name]
        if name not in self._service.file_sinks:
            yield from check_sink(self._context, name, sample)
            return
        if not self._service.is_direct:
            with_mapping(self._context, name, sample)
        yield "ok", self._probe(str(config.system))
