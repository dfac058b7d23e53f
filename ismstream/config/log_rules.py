"""The rules that hold between a log source, its sinks and the systems."""

from ismstream.config.log import LogService, table_place
from ismstream.config.project import Settings
from ismstream.config.rules import Findings, check_service
from ismstream.model import sqltext
from ismstream.model.table_changes import TableInfo


def check_log(service: LogService, settings: Settings) -> Findings:
    if service.parallel:
        yield ("parallel",), "changes are applied in their order. Remove parallel"
    elif wrong := list(check_service(service, settings)):
        yield from wrong
    elif service.source.is_log and not (traits := settings.database(service.source.system).traits).log:
        yield ("source", "follow"), "only the log of PostgreSQL, MySQL or MariaDB can be followed. Follow a timestamp"
    elif service.source.query and {"STARTSEQ", "DATE"} & sqltext.placeholders(
        service.source.query, settings.database(service.source.system).dialect
    ):
        yield ("source", "query"), "a timestamp source has no #STARTSEQ# and no #DATE#. It adds its own condition"
    elif (idle := service.source.given("slot", "publication")) and not traits.has_slots:
        yield ("source", idle[0]), "only PostgreSQL has one. Remove it"
    elif service.source.is_log and (start := service.source.start_after) and (start == "slot") != traits.has_slots:
        yield ("source", "start_after"), f"write {'slot' if traits.has_slots else 'a place such as binlog.000042:157'}"
    else:
        for at, task in enumerate(service.post_tasks):
            for name in sorted({"TGT_FILE_NAME", "FILE_SIZE", "TGT_TABLE_NAME"}.intersection(task.parameters))[:1]:
                yield (
                    ("post_tasks", at),
                    f"a block of changes may have several tables and files, so there is no #{name}#",
                )
        for name in service.sinks:
            yield from ((("sinks", name), text) for text in _faults(service, name, settings))


def _faults(service: LogService, name: str, settings: Settings) -> list[str]:
    sink = service.sinks[name]
    if sink.writes_file and not settings.store(sink.system).rename:
        return [f"a block has a file for each table, which needs a rename, and {sink.system} has rename: false"]
    if not sink.writes_table:
        return []
    system = settings.database(sink.system)
    if service.source.is_log and not system.traits.mirrors:
        return [f"a log's tables go to PostgreSQL, MySQL, MariaDB or SQLite, and {sink.system} is {system.dialect}"]
    if system.traits.is_file and any(one.target_schema for one in sink.variants):
        return ["SQLite has no schemas. Remove schema"]
    own = [(None, "*"), *[(None, service.source.table)] * (not service.source.is_log)]
    if any(place in own for place in written_at_source(service, settings, name)):
        return ["these are the source's own tables. Give the sink a schema, or a table such as copy_#TABLE_NAME#"]
    return []


def written_at_source(service: LogService, settings: Settings, name: str) -> list[tuple[str | None, str]]:
    """Patterns of the schemas and tables that a sink writes in the source's own database."""
    if not ((sink := service.sinks[name]).writes_table and service.source.reads_database):
        return []
    system, source = settings.database(sink.system), settings.database(service.source.system).address
    is_same = source.database == system.address.database
    # On MySQL, one log has all databases of the server.
    is_near = (source.host, source.port) == (system.address.host, system.address.port)
    if not is_near or (system.traits.has_schemas and not is_same):
        return []
    found = [table_place(sink.variants[0], TableInfo("", "*", "*", True, (), False), has_schemas=True)]
    for table, own in zip(sink.tables, sink.variants[1:], strict=True):
        schema, _, bare = table.rpartition(".")
        found.append(table_place(own, TableInfo("", schema or "*", bare, not schema, (), False), has_schemas=True))
    for other in filter(None, (system.checkpoint_table, sink.errors.table if sink.errors else None)):
        schema, _, bare = other.rpartition(".")
        found.append((schema or None, bare))
    return [(schema or (None if is_same else system.address.database), name) for schema, name in found]
