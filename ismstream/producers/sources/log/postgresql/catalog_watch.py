"""Looks at the source's catalog now and then, since DDL is not in the log."""

import time

from ismstream.databases.postgresql.log.tables import summary
from ismstream.model.errors import Superseded
from ismstream.producers.sources.log.contract import Catalog
from ismstream.producers.sources.log.postgresql.publication import Publication
from ismstream.producers.sources.log.selection import first_of, followable, refusals

_SECONDS = 1.0
_SHARE = 0.02  # of the time, at most
_TRUSTED_SECONDS = 60  # for a summary, which does not show the user's roles


class CatalogWatch:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._summary: object = None
        self._read_at = 0.0

    def look(self, publication: Publication) -> None:
        slot, catalog = publication.slot, self._catalog
        started, now = time.monotonic(), summary(slot.session)
        if now != self._summary or started > self._read_at + (_SECONDS * 5 if catalog.refusal else _TRUSTED_SECONDS):
            if not slot.has_publication():
                raise Superseded(f"the publication {slot.publication} has just gone")
            tables = publication.tables()
            if publication.publish(tables):
                now, tables = None, publication.tables()
            for collision in publication.selection.collisions(tables):
                raise collision
            catalog.tables, catalog.refusal = followable(tables), first_of(list(refusals(tables)))
            self._summary, self._read_at = now, started
        catalog.due = time.monotonic() + max(_SECONDS, min(30, (time.monotonic() - started) / _SHARE))
