"""What `check` says about one table of a mirror."""

import pyarrow as pa

from ismstream.databases.session import Session
from ismstream.model.findings import Notes
from ismstream.model.table_changes import info_of
from ismstream.sinks.table.check import check_table
from ismstream.sinks.table.mirror.sink import MirrorSink


def check_mirror(session: Session, mirror: MirrorSink, changes: pa.Table, *, is_new: bool) -> Notes:
    info, rows = info_of(changes), mirror.rows_of(changes)
    sink, config = mirror.sink_of(info)
    name, (schema, _) = str(sink.config.table), mirror.place(info)
    if (table := session.find_table(name)) is None and schema and config.create:
        yield "ok", f"{sink.database.name}: {name} will be created"
        return
    # Nothing else writes to a mirror, so its sequences do not matter before it takes the source's place.
    yield from (note for note in check_table(session, sink, name, rows) if "setval(" not in note[1])
    if table is None or not config.is_mirror:
        return
    if is_new and session.rows(session.describe_table(table).select("1", limit=1).sql):
        outcome = "those that the source lacks stay" if info.key else "they will be there twice"
        yield "warning", f"{name} has rows already, and {outcome}. Empty it for an exact mirror"
    if loose := [one.name for key in info.key if (one := table.column(key)) and one.collation.endswith("_ci")]:
        yield "warning", f"{name}.{loose[0]} ignores letter case, so two keys that differ only in that would be one row"
    if not info.is_polled and (ties := session.replica_ties(table)) != "none":
        risk = (
            "its triggers act on every change, and may make it differ from the source"
            if ties == "code"
            else "its foreign keys act, so changes go one by one, and a load fails where rows refer to later ones"
        )
        grant = session.cannot_be_replica()
        yield "warning", f"in {name}, {risk}" + (f". To stop that, run: {grant}" if grant else "")
