"""Whether a task belongs to the configuration that is about to use it, and not to a copy or a former one."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ismstream.config.loader import topic_files
from ismstream.config.project import Project, System
from ismstream.model.errors import WrongTask
from ismstream.model.hashing import short_hash
from ismstream.state.records import Task
from ismstream.state.sink_names import former_names
from ismstream.state.store import State


def identity_of(project: Project, name: str) -> dict[str, Any]:
    source, settings = project.services[name].source, project.settings
    identity = {"state": settings.state.address.database if settings.state.traits.is_file else None}
    if project.services[name].kind == "batch":
        return identity
    if not source.reads_database:
        return identity | {"follow": source.follow}
    system = settings.database(source.system)
    address = system.address
    return identity | {
        "follow": source.follow,
        "server": short_hash(address.host, address.port),
        "database": _database(system, project.folder),
        "rows": short_hash(source.table, source.table_handler, source.query),
        "serial": source.serial.rpartition(".")[2].casefold(),
        "start_after": str(source.start_after),
    }


def _database(system: System, folder: Path) -> str | None:
    address = system.address
    if system.traits.is_file and (file := Path(str(address.database))).is_relative_to(folder):
        return str(file.relative_to(folder))
    return address.database


def _is_still_in(file: str, here: str, task: Task) -> bool:
    with suppress(OSError, sqlite3.Error):
        if not Path(file).samefile(here):
            with closing(sqlite3.connect(f"{Path(file).as_uri()}?mode=ro", uri=True)) as other:
                return bool(other.execute("select 1 from ismstream_tasks where id = ?", [task.id]).fetchall())
    return False


def check_not_copied(project: Project, task: Task) -> None:
    """A copy has the original's task, so it would move the original's checkpoints and settle its transactions."""
    known, settings = task.identity or {}, project.settings
    before, here = known.get("state"), str(settings.state.address.database)
    if not before or not settings.state.traits.is_file or before == here:
        return
    now = identity_of(project, task.service) if task.service in project.services else known
    if _is_still_in(before, here, task) or any(
        known.get(key, now.get(key)) != now.get(key) for key in ("server", "database")
    ):
        raise WrongTask(
            f"the state database is a copy of {before}, so two projects would share the task of {task.service}",
            f"For a project of its own, delete {Path(here).name} here and set another `prefix`. If the project "
            f"has moved and the original never runs again, run `ismstream task adopt {task.service}`.",
        )


def confirm_identity(project: Project, state: State, name: str) -> None:
    """Raises WrongTask, or notes the configuration as the task's."""
    task, now = state.tasks.get(name), identity_of(project, name)
    anew = check_identity(project, state, task)
    if task.mode == "running" and now != task.identity:
        state.control.identify(task, now, anew=anew)


def check_identity(project: Project, state: State, task: Task) -> bool:
    """Returns whether start_after has been moved along with the source, so that the task begins there."""
    name, now = task.service, identity_of(project, task.service)
    check_not_copied(project, task)
    if task.mode != "running":
        return False
    former_names({sink: at.destination for sink, at in task.sinks.items()}, project.services[name].destinations)
    if task.position and (task.identity or {}).get("follow", now.get("follow")) != now.get("follow"):
        raise WrongTask(f"{name} has followed another kind of source", "Put it back, or give the file another name.")
    known, has_begun, anew = task.identity, bool(task.last_block and task.position), False
    if not task.last_block:
        _check_not_renamed(project, state, task, now)
    if (
        known
        and has_begun
        and (changed := [key for key in ("serial", "database") if known.get(key, now.get(key)) != now.get(key)])
    ):
        anew = known["start_after"] != now["start_after"]
        if not anew or min(task.applied(task.sinks)) < task.last_block:
            raise WrongTask(
                f"the source's {changed[0]} is {now[changed[0]]}, and the task has read up to serial "
                f"{task.position and task.position.serial} of {known[changed[0]]}",
                f"If only the name has changed, run `ismstream task adopt {name}`. Else put it back, or set "
                f"start_after for the new one and run `ismstream task abort {name}` and `ismstream task start {name}`.",
            )
    return anew


def _check_not_renamed(project: Project, state: State, task: Task, now: dict[str, Any]) -> None:
    # By their names first: with hundreds of services, each worker cannot afford to read all tasks.
    others = state.tasks.begun() - project.services.keys()
    others -= {file.stem for file in topic_files(project.folder)} if others else set()
    own = set(project.services[task.service].destinations.values())
    for other in map(state.tasks.get, sorted(others)):
        same = all((other.identity or {}).get(key) == now.get(key) for key in ("database", "rows", "start_after"))
        if same and "rows" in now and own & {at.destination for at in other.sinks.values()}:
            raise WrongTask(
                f"{task.service} would deliver again what {other.service} has delivered, whose topic config is gone",
                f"To go on where that was, run `ismstream service rename {other.service} {task.service}`. Else set "
                f"start_after, or run `ismstream service remove {other.service}` to begin from the start.",
            )
