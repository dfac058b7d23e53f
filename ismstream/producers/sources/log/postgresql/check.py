"""What `ismstream check` and `ismstream ddl` say about PostgreSQL's log."""

from collections.abc import Iterator, Sequence

from ismstream.databases.log.tables import LogTable
from ismstream.databases.postgresql.log.slot import Slot
from ismstream.model.findings import Notes
from ismstream.producers.sources.log.position import Known
from ismstream.producers.sources.log.postgresql.publication import Publication


def findings(known: Known, slot: Slot, tables: Sequence[LogTable]) -> Notes:
    for table in tables:
        if table.generated:
            yield "warning", f"the log leaves out the generated columns of {table.sql}: {', '.join(table.generated)}"
    if slot.session.value("show max_slot_wal_keep_size") == "-1":
        yield (
            "warning",
            "while the service or a target is down, the slot keeps WAL without limit. To bound that, run: "
            "alter system set max_slot_wal_keep_size = '100GB'; select pg_reload_conf();",
        )
    state = slot.state()
    held = f"holds {(state.held_bytes or 0) / 2**20:,.1f} MB of WAL" if state else "will be made"
    yield "ok", f"the log of {known.database}; tables: {len(tables)}; the slot {slot.name} {held}"


def statements(publication: Publication) -> Iterator[str]:
    """For an administrator, in their order. A table is published only once it has a replica identity."""
    slot, session = publication.slot, publication.slot.session
    user = session.quote(session.value("select current_user"))
    if session.value("show wal_level") != "logical":
        yield "alter system set wal_level = logical; -- then restart PostgreSQL, and run the rest"
    yield f"alter role {user} replication;"
    tables = publication.matching()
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
