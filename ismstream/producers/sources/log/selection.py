"""Which of a database's tables a service follows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from ismstream.config.log import LogService, TableKeys, matches, named, table_place, topic_name
from ismstream.config.log_rules import written_at_source
from ismstream.config.project import Project
from ismstream.databases.log.tables import LogTable
from ismstream.model.errors import Misconfigured
from ismstream.model.table_changes import TableInfo
from ismstream.producers.sources.log.position import Known

_OF_SCHEMA_TOOL = re.compile(r"_.+_(gho|ghc|del|new|old)")  # the copies that gh-ost and pt-online-schema-change make


def log_service(project: Project, name: str) -> LogService:
    service = project.services[name]
    assert isinstance(service, LogService)
    return service


class Selection:
    def __init__(self, project: Project, name: str, known: Known) -> None:
        self._project, self._name = project, name
        self._service = service = log_service(project, name)
        self._known = known
        self._has_tools_tables = project.settings.database(known.system).traits.swaps_tables
        self._written = [one for sink in service.sinks for one in written_at_source(service, project.settings, sink)]

    def is_wanted(self, schema: str, name: str) -> bool:
        source, default = self._service.source, self._known.default_schema
        # A mirror in the source's own database would be mirrored in turn.
        is_ours = name.startswith("ismstream_") or any(
            fnmatchcase(schema, place or default) and fnmatchcase(name, pattern) for place, pattern in self._written
        )
        is_left_out = is_ours or schema == "information_schema" or matches(source.exclude, schema, name, default)
        if self._has_tools_tables and _OF_SCHEMA_TOOL.fullmatch(name):
            return not is_left_out and matches([one for one in source.tables if "*" not in one], schema, name, default)
        return not is_left_out and matches(source.tables, schema, name, default)

    def is_filtered(self, table: LogTable) -> bool:
        """Whether its values decide which rows a sink has, or under which key."""
        configs = (sink.for_table(self._known.info(table)) for sink in self._service.sinks.values())
        return any(config.where or config.handler or config.key for config in configs)

    def obstacles(self, tables: Sequence[LogTable], *, is_new: bool) -> Iterator[Misconfigured]:
        if is_new and not tables:
            place, patterns = self._known.database or self._known.system, ", ".join(self._service.source.tables)
            yield Misconfigured(f"no table of {place} matches {patterns}", "Correct source.tables.")
        yield from (*refusals(tables), *self.collisions(tables))

    def collisions(self, tables: Sequence[LogTable]) -> Iterator[Misconfigured]:
        return collisions(self._project, self._name, {info.label: info for info in map(self._known.info, tables)})


def collisions(project: Project, service: str, tables: Mapping[str, TableInfo]) -> Iterator[Misconfigured]:
    """Two tables in one place would delete each other's rows, or mix their columns."""
    for name, sink in log_service(project, service).sinks.items():
        places: dict[str, str] = {}
        for label, info in tables.items():
            place = _place(project, sink.for_table(info), info)
            if place and (other := places.setdefault(place.casefold(), label)) != label:
                yield Misconfigured(
                    f"the sink {name} would write both {other} and {label} to {place}",
                    f"Put #TABLE_NAME# or #SCHEMA_NAME# into the name, or rename one in sinks.{name}.tables.",
                )
                break


def _place(project: Project, config: TableKeys, info: TableInfo) -> str | None:
    if config.topic:
        return None if config.is_raw else topic_name(config, info)
    if config.writes_file:
        return config.file and named(config.file.replace("#SRC_TABLE_NAME#", info.label), info.schema, info.name)
    has_schemas = project.settings.database(config.system).traits.has_schemas
    return ".".join(filter(None, table_place(config, info, has_schemas=has_schemas)))


def refusals(tables: Sequence[LogTable]) -> Iterator[Misconfigured]:
    for table in tables:
        for partition in table.partitions:
            if partition.fault:
                cause, remedy = partition.fault
                yield Misconfigured(
                    f"{partition.sql} cannot be followed: {cause}",
                    f"{'Run: ' * remedy.endswith(';')}{remedy} Or list {table.name} under source.exclude"
                    + (", and drop it from the publication." if partition.membership else "."),
                )


def first_of(errors: Sequence[Misconfigured]) -> Misconfigured | None:
    more = f" `ismstream check` names {len(errors) - 1} more." * (len(errors) > 1)
    return Misconfigured(errors[0].cause, errors[0].remedy + more) if errors else None


def followable(tables: Sequence[LogTable]) -> list[LogTable]:
    """With only the partitions whose changes are in the log."""
    kept = (
        (table, tuple(one for one in table.partitions if one.membership is not None and not one.fault))
        for table in tables
    )
    return [replace(table, partitions=partitions) for table, partitions in kept if partitions or not table.partitions]
