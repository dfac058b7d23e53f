"""Looks at the source's catalog now and then, since DDL is not in the log."""

import time

from ismstream.databases.postgresql.log.slot import Slot
from ismstream.databases.postgresql.log.tables import LogTable, summary
from ismstream.model.errors import Misconfigured, Superseded
from ismstream.producers.sources.log.selection import Selection, first_of, followable, refusals

_SECONDS = 1.0
_SHARE = 0.02  # of the time, at most
_TRUSTED_SECONDS = 60  # for a summary, which does not show the user's roles


class CatalogWatch:
    """Keeps the publication to the tables that match and are safe to publish."""

    def __init__(self, selection: Selection) -> None:
        self.tables: list[LogTable] = []  # as they were at the last look
        self.refusal: Misconfigured | None = None  # of a table that matches and cannot be followed
        self.due = 0.0
        self._selection = selection
        self._summary: object = None
        self._read_at = 0.0

    def look(self, slot: Slot) -> None:
        started, now = time.monotonic(), summary(slot.session)
        if now != self._summary or started > self._read_at + (_SECONDS * 5 if self.refusal else _TRUSTED_SECONDS):
            if not slot.has_publication():
                raise Superseded(f"the publication {slot.publication} has just gone")
            tables = self._selection.tables(slot.session)
            if self._selection.publish(slot, tables):
                now, tables = None, self._selection.tables(slot.session)
            for collision in self._selection.collisions(tables):
                raise collision
            self.tables, self.refusal = followable(tables), first_of(list(refusals(tables)))
            self._summary, self._read_at = now, started
        self.due = time.monotonic() + max(_SECONDS, min(30, (time.monotonic() - started) / _SHARE))
