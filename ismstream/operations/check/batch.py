"""What `ismstream check` tries for a batch service."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import datetime
from functools import partial
from itertools import islice

from cronsim import CronSim

from ismstream.config.batch import BatchService
from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.files.pgp import check_keys
from ismstream.jobs.agent_client import transfer_for
from ismstream.jobs.sample import FirstRows, NothingToRead, first_rows, period_now
from ismstream.model.columns import KIND, PROBLEM, RECORD
from ismstream.model.dates import fill_moment
from ismstream.model.errors import NoSuchTable
from ismstream.model.findings import Notes
from ismstream.model.handlers import Period, load_handler
from ismstream.model.parameters import NoValue, used_in
from ismstream.model.row_parameters import is_parameter
from ismstream.operations.check.sinks import check_commit, check_sink, with_mapping
from ismstream.operations.check.tasks import check_task
from ismstream.sinks.target import Sample, TargetContext
from ismstream.state.jobs import Request
from ismstream.state.records import Task


def _changes_between_jobs(service: BatchService) -> bool:
    """Whether each of the schedule's next times names other source files."""
    name = re.sub("(?i)#PROC_DT#", "{yyyyMMdd}", str(service.source.file))
    if service.parameter_handler or used_in(name) & {"JOB_ID", "PROC_START_TIME", "PREV_PROC_START_TIME"}:
        return True
    names = [fill_moment(name, lambda _: time) for time in islice(CronSim(str(service.schedule), datetime.now()), 5)]  # noqa: B023
    return len(set(names)) == len(names)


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
        if source.pgp:
            yield "ok", check_keys(source.pgp, "read")
        yield from self._feed()
        if service.is_direct:
            return
        try:
            self._sample = first_rows(self._project, self._period, Request(), self._databases, 1)
        except NothingToRead as error:
            if not source.reads_files:
                self._databases.get(source.system, self._project.settings.database(source.system)).session().close()
            yield "ok", f"its columns are not known yet: {error.cause}"
            return
        names = [
            name
            for name in self._sample.rows.column_names
            if name not in (RECORD, PROBLEM, KIND) and not is_parameter(name)
        ]
        yield "ok", f"{self._sample.source or 'a query'} with {len(names)} columns"
        if source.query and "order" not in source.query.lower():
            yield "warning", "without ORDER BY a retry may get the rows in another order, and then refuses to go on"

    def _feed(self) -> Notes:
        service, source = self._service, self._service.source
        keeps_files = source.reads_files and not (source.watch or source.delete)
        if service.schedule and keeps_files and not _changes_between_jobs(service):
            yield (
                "warning",
                f"the schedule loads {source.file} again each time, unless it is taken away. With watch: true "
                "each file is loaded once",
            )
        if source.watch and not source.reject:
            yield "ok", "without `reject` a damaged file stays where it is, and later files go on"
        taken = {sink.record for sink in service.sinks.values()}
        if None not in taken and (left := [kind for kind in source.kinds if kind not in taken]):
            yield "warning", f"no sink takes the records of the kind {', '.join(left)}"

    def _sink(self, name: str) -> Notes:
        table, rows = (self._sample.source, self._sample.rows[:0]) if self._sample else (None, None)
        sample, config = Sample(self._period, table, rows), self._service.sinks[name]
        if name not in self._service.file_sinks:
            yield from check_sink(self._context, name, sample)
            return
        if not self._service.is_direct:
            with_mapping(self._context, name, sample)
        if config.pgp:
            yield "ok", check_keys(config.pgp, "write")
        yield "ok", self._probe(str(config.system))
