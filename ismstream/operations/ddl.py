"""`ismstream ddl`: the tables and the grants that an administrator must provide."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

from ismstream.config.project import Project
from ismstream.config.service import Service
from ismstream.databases.pool import Databases
from ismstream.databases.schema import spellings
from ismstream.databases.session import Session
from ismstream.model.errors import IsmError
from ismstream.operations.kafka_ddl import kafka_ddl
from ismstream.producers.sources.log.administration import stored_or_planned
from ismstream.producers.sources.log.contract import open_log
from ismstream.sinks.table.checkpoints import COLUMNS, KEY

_RIGHTS = {
    "insert": "insert",
    "insert_ignore": "select insert",
    "upsert": "select insert update",
    "delete": "select delete",
}
_ORDER = ("select", "insert", "update", "delete")


class _Needs:
    def __init__(self) -> None:
        self.rights: dict[str, set[str]] = defaultdict(set)
        self.notes: list[str] = []
        self.logs: list[str] = []  # the services that follow its log
        self.is_mirror = False
        self.has_checkpoints = False
        self.may_prepare = False

    def table(self, name: str | None, rights: str, user: str) -> None:
        if name and not re.search("[{#]", name):
            self.rights[name] |= set(rights.split())
        else:
            self.notes.append(f"{user} needs {rights.replace(' ', ', ')} on the tables that it names at run time")


def _gather(project: Project, name: str, service: Service, needs: dict[str, _Needs]) -> None:
    source = service.source
    if source.is_log:
        needs[source.system].logs.append(name)
    elif source.reads_database and project.settings.is_database(source.system) and not service.is_direct:
        table = None if source.query else source.table
        needs[source.system].table(table, "select update" if source.auto_serial else "select", f"the source of {name}")
    tables = {sink: config for sink, config in service.sinks.items() if config.writes_table}
    for sink, config in tables.items():
        own, user = needs[str(config.system)], f"the sink {sink} of {name}"
        rights = " ".join(_RIGHTS.get(operation, "select update") for operation in sorted(config.operation.possible))
        rights, own.is_mirror = " ".join(_ORDER) if source.has_changes else rights, own.is_mirror or source.is_log
        own.table(
            None if config.has_statement else config.table,
            rights + " select" * project.settings.ignore_duplicates,
            user,
        )
        if config.errors:
            own.table(config.errors.table, "insert", user)
        own.notes += [f"{user} creates its table if it is missing"] * config.create
        own.notes += [f"{user} adds columns to its table, so it must be allowed to alter it"] * (
            config.new_columns == "add"
        )
    systems = {str(config.system) for config in tables.values()} | set(service.task_systems.values())
    for system in systems:
        needs[system].has_checkpoints = True
        needs[system].may_prepare |= service.commit.two_phase and len(systems) > 1
    for task in (task for task in (*getattr(service, "pre_tasks", ()), *service.post_tasks) if task.is_sql):
        needs[str(task.system)].notes.append(f"the tasks of {name} need the rights of their own SQL")


def ddl(project: Project) -> Iterator[str]:
    """Each system is asked how it spells its types, and nothing in it is changed."""
    needs: dict[str, _Needs] = defaultdict(_Needs)
    for name, service in project.services.items():
        _gather(project, name, service, needs)
    with closing(Databases()) as databases:
        for name, own in sorted(needs.items()):
            system = project.settings.database(name)
            yield _comment(f"{name} ({system.dialect})")
            try:
                if system.traits.is_file:
                    yield _comment("SQLite has no grants, and the checkpoint table is made on first use")
                    continue
                with databases.get(name, system).session() as session:
                    yield from _statements(session, own, system.checkpoint_table, system.address.username)
                    for follower in own.logs:
                        log = open_log(project, follower, lambda: session)
                        yield from log.statements(stored_or_planned(log))
            except IsmError as error:
                yield _comment(f"it cannot be asked: {error}")
            yield from map(_comment, dict.fromkeys(own.notes))
    if not project.settings.state.traits.is_file:
        yield _comment(
            "the state database: its user creates and owns the tables ismstream_*, so it needs CREATE on its schema"
        )
    yield from (_comment(line.removeprefix("# ")) for line in kafka_ddl(project))


def _statements(session: Session, needs: _Needs, checkpoints: str, user: str | None) -> Iterator[str]:
    if needs.has_checkpoints:
        yield session.table_definition(checkpoints, COLUMNS, KEY) + ";"
        needs.rights[checkpoints] |= set(_ORDER)
    grantee = session.quote(session.stored_name(user or "ismstream"))
    for name, rights in needs.rights.items():
        found = session.find_table(name)
        table = (
            found.sql
            if found
            else ".".join(session.quote(session.stored_name(part)) for part in spellings(name)[0] if part)
        )
        yield f"grant {', '.join(right for right in _ORDER if right in rights)} on {table} to {grantee};"
    yield from filter(None, [session.cannot_be_replica()] if needs.is_mirror else ())
    yield from session.needs_to_prepare(grantee) if needs.may_prepare else ()


def _comment(text: str) -> str:
    return f"-- {' '.join(text.split())}"
