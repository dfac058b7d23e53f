"""What commands do with a log source while no producer need run: `preview`, `verify`, `ddl` and `service remove`."""

from collections.abc import Iterator

from ismstream.config.project import Project
from ismstream.databases.pool import Database, Databases
from ismstream.model.errors import WrongCall
from ismstream.producers.sources.log.contract import Log, log_class
from ismstream.producers.sources.log.position import Known, Offset
from ismstream.state.records import Task
from ismstream.state.store import State


def source_database(project: Project, service: str, databases: Databases) -> Database:
    system = project.services[service].source.system
    return databases.get(system, project.settings.database(system), source=True)


def stored(state: State, task: Task | None) -> Known | None:
    """What a log source knows at its task's position. None for any other, and before it has begun."""
    if task is None or task.position is None or (task.identity or {}).get("follow") != "log":
        return None
    # A running producer may prune the version that was current a moment ago.
    found = state.history.get(task.id, Offset.of(task.position.offset).version) or state.history.newest(task.id)
    return Known.from_json(found) if found else None


def stored_or_planned(log: Log) -> Known:
    with State(log.project.settings) as state:
        return stored(state, state.existing_tasks().get(log.name)) or log.planned()


def drop_made(project: Project, known: Known, databases: Databases) -> Iterator[str]:
    if not known.slot:
        return
    if known.system not in project.settings.systems:
        raise WrongCall(
            f"the system {known.system} is gone, and its slot {known.slot} would keep WAL for ever",
            "Put the system back into ismstream.yaml, and remove the service again.",
        )
    with databases.get(known.system, project.settings.database(known.system)).session() as session:
        yield from log_class(project, known.system).drop_made(known, session)
