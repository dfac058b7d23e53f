"""Keeps one row of `progress` for each configured sink, as sinks are added, renamed, removed and put back."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from ismstream.model.errors import WrongTask
from ismstream.state.removed_sinks import put_back, remember_removed
from ismstream.state.sink_names import former_names, rename_sink
from ismstream.state.tables import progress


def match_sinks(connection: Connection, task: str, sinks: Mapping[str, str]) -> None:
    """`sinks` has their destinations. A new one begins where the furthest stands now, even if its target is down."""
    known = {row.sink: row for row in connection.execute(select(progress).where(progress.c.task == task))}
    try:
        formers = former_names({sink: row.destination for sink, row in known.items()}, sinks)
    except WrongTask:  # The workers stop on it, and name it.
        return
    furthest = max(known.values(), key=lambda row: row.block, default=None)
    new = {sink: destination for sink, destination in sinks.items() if sink not in known}
    renamed = {old for sink, old in formers.items() if known[old].destination == sinks[sink]}
    back = put_back(connection, task, new) if new else {}
    formers = {sink: old for sink, old in formers.items() if old in renamed or sink not in back}
    for sink, destination in sinks.items():
        own = {"task": task, "sink": sink}
        if sink in formers:
            start = _in_place_of(known[formers[sink]])
            connection.execute(insert(progress).values(**own, **start, destination=destination))
            rename_sink(connection, task, formers[sink], sink)
        elif sink in new:
            start = _after(furthest) | back.get(sink, {})
            connection.execute(insert(progress).values(**own, **start, destination=destination))
        elif known[sink].destination != destination:
            connection.execute(update(progress).filter_by(**own).values(destination=destination))
    if gone := known.keys() - sinks.keys():
        for sink in gone - renamed:
            remember_removed(connection, known[sink])
        connection.execute(delete(progress).where(progress.c.task == task, progress.c.sink.in_(gone)))


def _in_place_of(row: Row[Any]) -> dict[str, Any]:
    # Its checkpoint may still be under the name that it had before that.
    former = row.sink if row.seen_at else row.former or row.sink
    kept = {name: getattr(row, name) for name in ("block", "serial", "joined_after", "lacks_history")}
    return kept | {"former": former}


def _after(furthest: Row[Any] | None) -> dict[str, Any]:
    block, serial = (furthest.block, furthest.serial) if furthest else (0, None)
    return {"block": block, "serial": serial, "joined_after": block, "lacks_history": block > 0}
