"""`ismstream check`: tries all that a run will need, and changes nothing."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from ismstream.config.kinds import SOURCES
from ismstream.config.loader import unread_files
from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.kafka.topics import Topics
from ismstream.model.changes import in_order
from ismstream.model.columns import SERIAL
from ismstream.model.errors import IsmError
from ismstream.model.findings import Level, Notes
from ismstream.model.handlers import Period
from ismstream.operations.check.batch import BatchCheck
from ismstream.operations.check.sinks import check_commit, check_sink
from ismstream.operations.check.tasks import check_task
from ismstream.producers.source import Source, SourceContext
from ismstream.sinks.target import Sample, TargetContext
from ismstream.state.identity import check_identity
from ismstream.state.records import Position, Task
from ismstream.state.store import State
from ismstream.supervisor.clusters import running_cluster

log = logging.getLogger("ismstream")


@dataclass(frozen=True)
class Result:
    service: str | None
    subject: str
    level: Level
    text: str


def results_of(service: str | None, subject: str, notes: Callable[[], Notes]) -> Iterator[Result]:
    try:
        yield from (Result(service, subject, level, text) for level, text in notes())
    except IsmError as error:
        yield Result(service, subject, "error", str(error))
    except Exception as error:  # Another package's code may raise anything.
        log.debug("unexpected error", exc_info=error)
        yield Result(service, subject, "error", f"unexpected {type(error).__name__}: {error}")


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

    yield from results_of(None, "kafka", kafka)
    yield from results_of(None, "state", state)
    yield from (Result(None, "topics", "warning", text) for text in unread_files(project.folder))
    if not project.services:
        yield Result(None, "topics", "warning", "there is no service. Add a topic config such as topics/orders.yaml")
    with closing(Databases()) as databases:
        for name, service in project.services.items():
            if not service.enabled:
                yield Result(name, "service", "warning", "it has enabled: false, so it does not run")
            if name in tasks:
                yield from results_of(name, "task", partial(_task, project, tasks[name]))
            if service.kind == "deferred":
                yield from _deferred(TargetContext(project, name, databases, tasks.get(name)))
                continue
            for subject, notes in BatchCheck(project, name, tasks.get(name), databases).subjects():
                yield from results_of(name, subject, notes)


def _task(project: Project, task: Task) -> Notes:
    with State(project.settings) as state:
        check_identity(project, state, task)
    start = project.services[task.service].source.start_after
    if (
        task.last_block
        and project.services[task.service].source.follow == "serial"
        and project.services[task.service].kind == "deferred"
        and task.position
        and (task.origin or "").partition(" ")[0] not in (str(start), "None" * (not start))
    ):
        yield "warning", "start_after has no effect, since the task has begun. `ismstream task set-serial` moves it"


def _deferred(context: TargetContext) -> Iterator[Result]:
    name, service, samples = context.name, context.service, [Sample()]

    def source() -> Iterator[Result]:
        nonlocal samples
        kind = SOURCES.load(service.source.follow)
        cluster = running_cluster(context.project) if service.source.is_topic else None
        if service.source.is_topic and not (cluster or service.source.system):
            yield Result(name, "source", "warning", "its topics are on the local broker, which is not running")
            return
        with closing(kind(SourceContext(context.project, name, context.databases, cluster=cluster))) as reader:
            position = context.task.position if context.task else None
            found = [
                result
                for subject, notes in reader.check(position)
                for result in results_of(name, subject, notes.__iter__)
            ]
            yield from found
            with suppress(*[Exception] * any(one.level != "ok" for one in found)):  # Its own findings have said why.
                samples = _samples(name, reader, position) or samples
                yield from () if found else [Result(name, "source", "ok", f"{service.source.follow} answers")]

    try:
        yield from source()
    except IsmError as error:
        yield Result(name, "source", "error", str(error))
    for lane in service.lanes:
        results = [
            result
            for sink in lane
            for sample in samples
            for result in results_of(name, f"sink {sink}", partial(check_sink, context, sink, sample))
        ]
        yield from dict.fromkeys(results)
        if all(result.level != "error" for result in results):
            yield from results_of(name, "commit", partial(check_commit, context, [*lane, *service.task_systems]))
    for at in range(len(service.post_tasks)):
        notes = partial(check_task, context.project, name, service.post_tasks, at, context.databases)
        yield from results_of(name, f"post task {at + 1}", notes)


def _samples(name: str, source: Source, position: Position | None) -> list[Sample]:
    """One for each table of a log, and else one for all."""
    at, tables = position or source.start(), source.tables()
    if (config := source.context.service.source).has_changes or config.is_topic:
        return [Sample(Period(name, at.date, at.period), table.name, table.columns) for table in tables]
    names, columns = [str(table.name) for table in tables], [table.columns for table in tables]
    rows = in_order(names, columns) if SERIAL in columns[0].column_names else columns[0]
    return [Sample(Period(name, at.date, at.period), tables[0].name if len(tables) == 1 else None, rows)]
