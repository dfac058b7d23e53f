"""Which of a database's tables a service follows, and keeping its publication to those."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from ismstream.config.log import LogService, TableKeys, matches, named, table_place, topic_name
from ismstream.config.log_rules import written_at_source
from ismstream.config.project import Project
from ismstream.databases.postgresql.log.slot import Slot, Timeline
from ismstream.databases.postgresql.log.tables import LogTable, Partition, read_tables
from ismstream.databases.session import Session
from ismstream.model.errors import Misconfigured
from ismstream.model.hashing import short_hash
from ismstream.model.table_changes import TableInfo
from ismstream.producers.sources.log.position import Known

_NAME_BYTES = 63


def log_service(project: Project, name: str) -> LogService:
    service = project.services[name]
    assert isinstance(service, LogService)
    return service


def planned(project: Project, name: str, session: Session) -> Known:
    """What a new task would begin with, apart from the timeline. It changes nothing."""
    source, whole = log_service(project, name).source, f"ismstream_{project.settings.prefix}_{name}"
    short = whole.replace("ismstream_ismstream_", "ismstream_")  # The default prefix is not repeated.
    plain = re.sub(r"[^a-z0-9_]", "_", short.lower())
    is_exact = plain == short and len(plain) <= _NAME_BYTES
    slot = source.slot or (plain if is_exact else f"{plain[:54]}_{short_hash(whole)[:8]}")
    [(database, schema)] = session.rows("select current_database(), coalesce(current_schema, 'public')")
    return Known(source.system, slot, source.publication or slot, database, schema, Timeline("", 0), ())


class Selection:
    def __init__(self, project: Project, name: str, known: Known) -> None:
        self._project = project
        self._service = service = log_service(project, name)
        self._known = known
        self._written = [one for sink in service.sinks for one in written_at_source(service, project.settings, sink)]

    def _is_wanted(self, schema: str, name: str) -> bool:
        source, default = self._service.source, self._known.default_schema
        # A mirror in the source's own database would be mirrored in turn.
        is_ours = name.startswith("ismstream_") or any(
            fnmatchcase(schema, place or default) and fnmatchcase(name, pattern) for place, pattern in self._written
        )
        is_left_out = is_ours or schema == "information_schema" or matches(source.exclude, schema, name, default)
        return not is_left_out and matches(source.tables, schema, name, default)

    def matching(self, session: Session) -> list[LogTable]:
        return read_tables(session, self._known.publication, self._is_wanted)

    def tables(self, session: Session) -> list[LogTable]:
        """All that match. A partition that this user cannot load or publish has that as its fault."""
        slot = Slot(session, self._known.slot, self._known.publication)
        tables = self.matching(session)
        grants = slot.reading_grants([one for table in tables for one in table.partitions])

        def judged(partition: Partition) -> Partition:
            """With all that an administrator must do for it, so that one request will do."""
            faults = [partition.fault] if partition.fault else []
            if partition.fault and partition.membership and not slot.may_publish():
                cause = (
                    f"{partition.fault[0]}. While it is in {slot.publication}, the application's updates of it can fail"
                )
                faults = [(cause, partition.fault[1])]
            if partition.oid in grants:
                faults.append(("the system's user may not read it", grants[partition.oid]))
            if partition.membership is None and not slot.may_publish(partition):
                faults.append(("only an administrator can publish it", slot.publishing([partition.sql])))
            causes, statements = zip(*faults, strict=True) if faults else ((), ())
            return partition._replace(fault=(", and ".join(causes), " ".join(statements)) if faults else None)

        return [replace(table, partitions=tuple(map(judged, table.partitions))) for table in tables]

    def publish(self, slot: Slot, tables: Sequence[LogTable]) -> bool:
        """Returns whether anything changed. A table without a replica identity is taken out before all else."""
        partitions = [one for table in tables for one in table.partitions]
        matching = {one.oid for one in partitions}
        sound = {one.oid for one in partitions if not one.fault}
        is_ours = "publication" in self._known.made
        gone = [sql for oid, sql in slot.published().items() if oid not in sound and (is_ours or oid in matching)]
        if drops := bool(gone) and slot.may_publish():
            slot.session.execute(slot.publishing(gone, "drop"))
        if new := [one.sql for one in partitions if not (one.fault or one.membership)]:
            slot.session.execute(slot.publishing(new))
        return drops or bool(new)

    def is_filtered(self, table: LogTable) -> bool:
        """Whether its values decide which rows a sink has, or under which key."""
        configs = (sink.for_table(self._known.info(table)) for sink in self._service.sinks.values())
        return any(config.where or config.handler or config.key for config in configs)

    def collisions(self, tables: Sequence[LogTable]) -> Iterator[Misconfigured]:
        """Two tables in one place would delete each other's rows, or mix their columns."""
        for name, sink in self._service.sinks.items():
            places: dict[str, str] = {}
            for info in map(self._known.info, tables):
                place = self._place(sink.for_table(info), info)
                if place and (other := places.setdefault(place.casefold(), info.label)) != info.label:
                    yield Misconfigured(
                        f"the sink {name} would write both {other} and {info.label} to {place}",
                        f"Put #TABLE_NAME# or #SCHEMA_NAME# into the name, or rename one in sinks.{name}.tables.",
                    )
                    break

    def _place(self, config: TableKeys, info: TableInfo) -> str | None:
        if config.topic:
            return topic_name(config, info)
        if config.writes_file:
            return config.file and named(config.file.replace("#SRC_TABLE_NAME#", info.label), info.schema, info.name)
        has_schemas = self._project.settings.database(config.system).traits.has_schemas
        return ".".join(filter(None, table_place(config, info, has_schemas=has_schemas)))


def refusals(tables: Sequence[LogTable]) -> Iterator[Misconfigured]:
    for table in tables:
        for partition in table.partitions:
            if partition.fault:
                yield Misconfigured(
                    f"{partition.sql} cannot be followed: {partition.fault[0]}",
                    f"Run: {partition.fault[1]} Or list {table.name} under source.exclude"
                    + (", and drop it from the publication." if partition.membership else "."),
                )


def first_of(errors: Sequence[Misconfigured]) -> Misconfigured | None:
    more = f" `ismstream check` names {len(errors) - 1} more." * (len(errors) > 1)
    return Misconfigured(errors[0].cause, errors[0].remedy + more) if errors else None


def followable(tables: Sequence[LogTable]) -> list[LogTable]:
    """With only the partitions whose changes are in the log."""
    kept = ((table, tuple(one for one in table.partitions if one.membership and not one.fault)) for table in tables)
    return [replace(table, partitions=partitions) for table, partitions in kept if partitions or not table.partitions]
