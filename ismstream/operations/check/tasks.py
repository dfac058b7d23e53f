"""What `ismstream check` tries for a pre or post task. It runs none."""

from collections.abc import Sequence
from contextlib import closing

from ismstream.config.project import Project
from ismstream.config.task import PostTask
from ismstream.databases.pool import Databases
from ismstream.files.connection import StoreConnection
from ismstream.model.findings import Notes
from ismstream.model.handlers import load_handler
from ismstream.tasks.command import find_program


def check_task(project: Project, service: str, tasks: Sequence[PostTask], at: int, databases: Databases) -> Notes:
    task, settings = tasks[at], project.settings
    for handler in filter(None, (task.handler, task.message_handler)):
        load_handler(handler, project.folder)
    if task.system and task.is_sql:
        database = databases.get(task.system, settings.database(task.system))
        created = any(sink.create and sink.system == task.system for sink in project.services[service].sinks.values())
        if not (created and database.is_missing):
            database.session().close()
    elif task.system:
        with (
            closing(StoreConnection(task.system, settings.store(task.system), project.folder)) as connection,
            connection.use(),
        ):
            pass
    elif task.command:
        find_program(task.command[0], project.folder)
    if task.in_commit and not all(earlier.in_commit for earlier in tasks[:at]):
        yield (
            "warning",
            "it joins the commit, so it runs before earlier tasks that do not. To wait, set afterwards: true",
        )
    if project.services[service].kind == "batch":
        yield "ok", task.kind
        return
    yield "ok", f"{task.kind}: {'in the commit, once' if task.in_commit else 'after the commit, at least once'}"
