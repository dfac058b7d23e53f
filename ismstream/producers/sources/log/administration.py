"""What commands do with a log source while no producer need run: `preview`, `verify`, `ddl` and `service remove`."""

from collections.abc import Iterator

from ismstream.config.project import Project
from ismstream.databases.pool import Database, Databases
from ismstream.databases.postgresql.log.slot import Slot
from ismstream.databases.session import Session
from ismstream.model.errors import WrongCall
from ismstream.producers.sources.log.position import Known, Offset
from ismstream.producers.sources.log.selection import planned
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


def stored_or_planned(project: Project, service: str, session: Session) -> Known:
    with State(project.settings) as state:
        return stored(state, state.existing_tasks().get(service)) or planned(project, service, session)


def drop_made(project: Project, known: Known, databases: Databases) -> Iterator[str]:
    """The slot and the publication, as far as ismstream has made them."""
    if known.system not in project.settings.systems:
        raise WrongCall(
            f"the system {known.system} is gone, and its slot {known.slot} would keep WAL for ever",
            "Put the system back into ismstream.yaml, and remove the service again.",
        )
    with databases.get(known.system, project.settings.database(known.system)).session() as session:
        slot = Slot(session, known.slot, known.publication)
        if (state := slot.state()) and state.is_ours and "slot" in known.made:
            slot.drop()
            yield f"dropped the slot {slot.name} in {known.system}"
        elif state:
            yield f"kept the slot {slot.name}, which it had not made. It holds WAL until an administrator drops it"
        if "publication" in known.made:
            slot.drop_publication()
            yield f"dropped the publication {slot.publication} in {known.system}"
        else:
            statement = f"drop publication {session.quote(slot.publication)};"
            yield f"kept the publication, which it had not made. To drop it, run: {statement}"
