"""Whether another sink of the project writes to a table, whose rows then must not be taken for extra ones."""

from collections.abc import Iterator

from ismstream.config.log import LogSink, table_place
from ismstream.config.project import Project, System
from ismstream.config.sink import Sink
from ismstream.databases.schema import Table, spellings
from ismstream.model.errors import IsmError
from ismstream.model.handlers import Period, table_namer
from ismstream.model.table_changes import TableInfo
from ismstream.producers.sources.log.administration import stored
from ismstream.state.records import Task
from ismstream.state.store import State

_USUAL_SCHEMAS = ("", "public", "main", "dbo")


def _server(system: System) -> tuple[object, ...]:
    """The same under any login."""
    url = system.address
    return url.get_backend_name(), url.host, url.port, url.database


def _names(project: Project, state: State, task: Task | None, sink: Sink) -> set[str] | None:
    """The tables that it has had in its periods. None if that cannot be told."""
    names = {sink.table or ""}
    if task and (sink.table_handler or {"{", "#"} & set(sink.table or "")):
        try:
            namer = table_namer(sink.table, sink.table_handler, project.folder)
            for number, day, source in state.ledger.periods(task.id):
                names.add(str(namer(Period(task.service, day, number))).replace("#TABLE_NAME#", source or ""))
        except IsmError:  # Such as a handler that needs a job's parameters.
            return None
    return names


def shares_table(project: Project, state: State, own: Sink, table: Table) -> bool:
    database, tasks = project.settings.database, state.existing_tasks()
    system = database(own.system)
    usual = {*_USUAL_SCHEMAS, (system.address.database or "").casefold()}

    def plain(schema: str | None, name: str) -> tuple[str, str]:
        return "" if (schema or "").casefold() in usual else str(schema).casefold(), name.casefold()

    def places(service: str, sink: Sink) -> Iterator[tuple[str | None, str]]:
        if not isinstance(sink, LogSink):
            for written in _names(project, state, tasks.get(service), sink) or [table.bare_name]:
                yield from spellings(written)
            return
        # Where its source's tables are not known, it may have one of this name.
        known, name = stored(state, tasks.get(service)), project.services[service].source.table or table.bare_name
        guess = [TableInfo("", "", name.rpartition(".")[2], True, (), False)]
        for info in map(known.info, known.tables) if known else guess:
            yield table_place(sink.for_table(info), info, has_schemas=system.traits.has_schemas)

    return any(
        plain(*place) == plain(table.schema, table.bare_name)
        for name, service in project.services.items()
        for sink in service.sinks.values()
        if sink is not own and sink.writes_table and _server(database(sink.system)) == _server(system)
        for place in places(name, sink)
    )
