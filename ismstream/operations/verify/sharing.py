"""Whether another sink of the project writes to a table, whose rows then must not be taken for extra ones."""

from collections.abc import Iterator

from ismstream.config.log import LogSink, table_place
from ismstream.config.project import Project
from ismstream.config.sink import Sink
from ismstream.databases.schema import Table, spellings
from ismstream.model.table_changes import TableInfo
from ismstream.producers.sources.log.administration import stored
from ismstream.state.store import State

_USUAL_SCHEMAS = ("", "public", "main", "dbo")


def shares_table(project: Project, state: State, own: Sink, table: Table) -> bool:
    database, tasks = project.settings.database, state.existing_tasks()
    system = database(own.system)
    usual = {*_USUAL_SCHEMAS, (system.address.database or "").casefold()}

    def plain(schema: str | None, name: str) -> tuple[str, str]:
        return "" if (schema or "").casefold() in usual else str(schema).casefold(), name.casefold()

    def places(service: str, sink: Sink) -> Iterator[tuple[str | None, str]]:
        if not isinstance(sink, LogSink):
            yield from spellings(sink.table) if sink.table else ()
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
        if sink is not own and sink.writes_table and database(sink.system).address == system.address
        for place in places(name, sink)
    )
