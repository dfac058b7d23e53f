"""What `ismstream check` and `ismstream ddl` say about a log source."""

from collections.abc import Iterator, Sequence

from ismstream.config.log import LogService, matches
from ismstream.databases.postgresql.log.slot import Slot
from ismstream.databases.postgresql.log.tables import LogTable
from ismstream.databases.session import Session
from ismstream.model.findings import Notes
from ismstream.producers.source import SourceContext
from ismstream.producers.sources.log.position import Known
from ismstream.producers.sources.log.selection import Selection, log_service
from ismstream.producers.sources.log.setup import LogGap, check_continuity, diverged, obstacles


def check_log(context: SourceContext, known: Known, lsn: int, session: Session) -> Notes:
    service, slot = log_service(context.project, context.name), Slot(session, known.slot, known.publication)
    found = obstacles(context, known, session, is_new=not known.timeline.system)
    yield from (("error", str(error)) for error in found)
    if found:
        return
    if lsn:
        try:
            check_continuity(context.name, known, slot, lsn)
        except LogGap as gap:
            raise diverged(context.name, known, lsn, str(gap)) from None
    tables = Selection(context.project, context.name, known).tables(session)
    yield from (("warning", text) for text in _warnings(service, known, tables))
    if session.value("show max_slot_wal_keep_size") == "-1":
        yield (
            "warning",
            "while the service or a target is down, the slot keeps WAL without limit. To bound that, run: "
            "alter system set max_slot_wal_keep_size = '100GB'; select pg_reload_conf();",
        )
    state = slot.state()
    held = f"holds {(state.held_bytes or 0) / 2**20:,.1f} MB of WAL" if state else "will be made"
    yield "ok", f"the log of {known.database}; tables: {len(tables)}; the slot {slot.name} {held}"


def _warnings(service: LogService, known: Known, tables: Sequence[LogTable]) -> Iterator[str]:
    for pattern in service.source.tables:
        if not any(matches([pattern], table.schema, table.name, known.default_schema) for table in tables):
            yield f"no table matches {pattern} in source.tables"
    for name, sink in service.sinks.items():
        for entry in sorted(sink.tables.keys() - {sink.entry_for(known.info(table)) for table in tables}):
            yield f"sinks.{name}.tables.{entry} names no table that is followed"
    for table in tables:
        if table.generated:
            yield f"the log leaves out the generated columns of {table.sql}: {', '.join(table.generated)}"


def statements(context: SourceContext, known: Known, session: Session, user: str) -> Iterator[str]:
    """For an administrator, in their order. A table is published only once it has a replica identity."""
    slot = Slot(session, known.slot, known.publication)
    if session.value("show wal_level") != "logical":
        yield "alter system set wal_level = logical; -- then restart PostgreSQL, and run the rest"
    yield f"alter role {user} replication;"
    tables = Selection(context.project, context.name, known).matching(session)
    partitions = [one for table in tables for one in table.partitions]
    yield from (
        f"grant usage on schema {session.quote(name)} to {user};" for name in sorted({one.schema for one in tables})
    )
    yield from (f"grant select on {one.sql} to {user};" for one in partitions)
    yield from (one.fault[1] for one in partitions if one.fault)
    if not slot.has_publication():
        yield slot.publication_creation()
    if missing := [one.sql for one in partitions if one.membership is None]:
        yield slot.publishing(missing)
    if slot.state() is None:
        yield f"-- the user can also make the slot itself, at the first run: {slot.creation()}"
