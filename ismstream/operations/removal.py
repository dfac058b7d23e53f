"""`ismstream service remove`: clears what a retired service has left. The rows that it delivered stay."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.jobs.requests import has_producer
from ismstream.kafka.cluster import Cluster
from ismstream.kafka.topics import Topics
from ismstream.model.errors import Diverged, IsmError, WrongCall
from ismstream.producers.sources.log.administration import drop_made, stored
from ismstream.sinks.commit.coordinator import xid_prefix
from ismstream.sinks.commit.pause import fence_sinks
from ismstream.sinks.table.checkpoints import CheckpointTable
from ismstream.state.audit import AuditEvent
from ismstream.state.identity import check_not_copied
from ismstream.state.journal import Journal
from ismstream.state.records import Task
from ismstream.state.store import State
from ismstream.supervisor.clusters import reached_cluster

_LETTING_GO_SECONDS = 15


def removable(project: Project, state: State, name: str) -> Task:
    """A run needs a moment to let go of a service whose file has just been taken out."""
    deadline = time.monotonic() + (0 if project.has_topic_config(name) else _LETTING_GO_SECONDS)
    while (task := state.existing_tasks().get(name)) is not None:
        check_not_copied(project, task)
        if not has_producer(task):
            return task
        if time.monotonic() >= deadline:
            raise WrongCall(f"a `run` still serves {name}", "Take its file out of topics/, or stop the run.")
        time.sleep(0.2)
    raise WrongCall(f"the state database knows no service {name}")


def has_kafka(project: Project) -> bool:
    return project.settings.kafka is not None or (project.home / "kafka").exists()


def remove_service(project: Project, state: State, name: str, caller: str) -> Iterator[str]:
    """The task goes last, so that a removal that was cut short can be repeated."""
    task, settings = removable(project, state, name), project.settings
    with (
        closing(Databases(writing=True)) as databases,
        reached_cluster(project) if has_kafka(project) else nullcontext() as cluster,
    ):
        systems = [system for system in settings.systems if settings.is_database(system)]
        used = {system for system, _ in task.plan.targets or ()}
        if name in project.services:
            used |= {str(sink.system) for sink in project.services[name].sinks.values()}
            systems = [system for system in systems if system in used]
            if cluster and _in_doubt(project, state, task, databases):
                fence_sinks(project, state, name, databases, cluster)
        if doubt := _in_doubt(project, state, task, databases):
            raise Diverged(f"a block is in doubt in {doubt}", "Put the service's file back, and remove it again.")
        if known := stored(state, task):
            yield from drop_made(project, known, databases)
            shutil.rmtree(project.home / "loads" / task.id, ignore_errors=True)
        is_shared = False
        for system in systems:
            try:
                with databases.get(system, settings.database(system)).session() as session:
                    table = CheckpointTable(settings.database(system).checkpoint_table, settings.prefix, name)
                    count = table.remove(session, task.id)
                    is_shared |= bool(table.read(session))
                yield from [f"deleted its checkpoints in {system}"] if count else []
            except IsmError as error:
                if system in used:
                    raise
                yield f"did not look for checkpoints in {system}: {error.cause}"
        if is_shared:
            yield f"kept the checkpoints of another project's {name}"
        # On a cluster that both may use, the topics have the same names too.
        yield from clear_kafka(cluster, task) if cluster and not (is_shared and settings.kafka) else ()
    state.control.remove(task)
    state.audit.record(AuditEvent(caller, name, "service remove"))
    yield "deleted its task, ledger, dead letters and jobs"
    if project.has_topic_config(name):
        yield f"its file is still in topics/, so the next run delivers {name} from the start"


def _in_doubt(project: Project, state: State, task: Task, databases: Databases) -> str | None:
    settings = project.settings
    for system, sinks in task.plan.targets or ():
        if (page := Journal(state.database, task.id, sinks[0]).read()) and page.held:
            return system
        if settings.is_database(system) and len(task.plan.targets or ()) > 1:
            with databases.get(system, settings.database(system)).session() as session:
                if any(xid.startswith(xid_prefix(settings.prefix, task.id, system)) for xid in session.prepared()):
                    return system
    return None


def clear_kafka(cluster: Cluster, task: Task) -> Iterator[str]:
    topics, own = Topics(cluster), re.escape(f"{cluster.prefix}.{task.service}.")
    topics.brokers()
    names = [
        name for name in topics.all_names() if re.fullmatch(rf"{own}(source|routed|[0-9a-f]{{8}}\.checkpoint)", name)
    ]
    groups = [cluster.sink_group(task.service, lane) for lane in (None, *([sink] for sink in task.sinks))]
    topics.delete(names, [*groups, cluster.source_group(task.service)])
    yield from (f"deleted the topic {name}" for name in sorted(names))
