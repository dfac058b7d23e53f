"""Remembers what a sink had when it was taken out, since its checkpoint lets it go on if it is put back."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select

from ismstream.state.tables import ledger, removed_sinks


def remember_removed(connection: Connection, sink: Row[Any]) -> None:
    """`sink` is its row of `progress`."""
    connection.execute(delete(removed_sinks).filter_by(task=sink.task, sink=sink.sink))
    connection.execute(insert(removed_sinks), {one.name: getattr(sink, one.name) for one in removed_sinks.c})


def put_back(connection: Connection, task: str, new: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Of new sinks with their destinations, those that were removed from there, each with the history that it has."""
    own, found = (removed_sinks.c.task == task, removed_sinks.c.sink.in_(new)), {}
    for row in connection.execute(select(removed_sinks).where(*own)).all():
        if row.destination == new[row.sink]:
            # Others may have been given by a backfill what the source's own blocks no longer held.
            since = select(ledger.c.number).where(ledger.c.task == task, ledger.c.number > row.block)
            has_missed = bool(connection.scalar(since.where(ledger.c.void | ledger.c.backfill.is_not(None)).limit(1)))
            found[row.sink] = {"joined_after": row.joined_after, "lacks_history": row.lacks_history or has_missed}
    connection.execute(delete(removed_sinks).where(*own))
    return found
