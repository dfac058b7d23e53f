"""The contract of a log, filled for MySQL and MariaDB."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from ismstream.config.project import Project
from ismstream.databases.log.positions import Timeline
from ismstream.databases.log.snapshot import Snapshot
from ismstream.databases.log.tables import LogTable
from ismstream.databases.mysql.log.server import BinaryLog
from ismstream.databases.mysql.log.snapshot import MySqlReader, MySqlSnapshot
from ismstream.databases.mysql.log.tables import read_tables
from ismstream.databases.pool import Database
from ismstream.databases.session import Session
from ismstream.model.errors import Misconfigured
from ismstream.model.findings import Notes
from ismstream.model.sqltext import PARAM
from ismstream.producers.sources.log.alterations import Alteration
from ismstream.producers.sources.log.contract import Log
from ismstream.producers.sources.log.mysql import check, continuity, ddl
from ismstream.producers.sources.log.mysql.missed_cascades import with_missed_cascades
from ismstream.producers.sources.log.mysql.playback import BinaryPlayback
from ismstream.producers.sources.log.position import Known, Offset
from ismstream.producers.sources.log.selection import first_of, followable, refusals

_LOOK_SECONDS = 1.0
# DDL is in the log, so the catalog is read only for what is not, such as a grant.
_CATALOG_SECONDS, _REFUSED_SECONDS, _SHARE = 60, 5, 0.02


class MySqlLog(Log):
    reader_class = MySqlReader

    def __init__(self, project: Project, name: str, session: Callable[[], Session]) -> None:
        super().__init__(project, name, session)
        self.playback = BinaryPlayback(self, self._binary_log)
        self._binary: BinaryLog | None = None
        self._first: MySqlSnapshot | None = None
        self._catalog_due = 0.0

    def _binary_log(self) -> BinaryLog:
        if self._binary is None or self._binary.session is not self.session():
            self._binary = BinaryLog(self.session())
        return self._binary

    def show(self, offset: Offset) -> str:
        return offset.gtids or self._binary_log().show(offset.lsn)

    def planned(self) -> Known:
        database = self.session().value("select database()") or ""
        return Known(self.service.source.system, "", "", database, database, Timeline("", 0), ())

    def tables(self, known: Known) -> list[LogTable]:
        tables = read_tables(self._binary_log(), self.selection(known).is_wanted)
        return with_missed_cascades(self.service, known, tables)

    def obstacles(self, known: Known, *, is_new: bool) -> list[Misconfigured]:
        found, tables = list(self._binary_log().obstacles()), self.tables(known)
        found = found or list(check.hidden(self._binary_log(), tables))
        return [*found, *self.selection(known).obstacles(tables, is_new=is_new)]

    def findings(self, known: Known, tables: Sequence[LogTable]) -> Notes:
        return check.findings(self._binary_log(), self.service, known, tables)

    def statements(self, known: Known) -> Iterator[str]:
        return check.statements(self._binary_log(), known, self.tables(known))

    def claimed(self, known: Known) -> Known:
        return replace(known, timeline=self._binary_log().timeline)

    def set_up(self, known: Known, offset: Offset, patience: float) -> tuple[Offset, list[LogTable]] | str:
        if (start := self.service.source.start_after) and not offset.gaps:
            place = continuity.transaction_at(self._binary_log(), start)
            return replace(offset, lsn=place.lsn, gtids=place.gtids), self.tables(known)
        if self.service.source.initial_load and not offset.gaps:  # The load's own snapshot will take this one's place.
            log = self._binary_log()
            return replace(offset, lsn=log.end().lsn, gtids=str(log.executed()) if log.has_gtids else None), []
        self._first = first = self._first or self._snapshot(known)
        if not first.is_ready(patience):
            return first.waits_for
        first.close()
        return self.offset_at(offset, first), first.tables

    def resumed(self, known: Known, offset: Offset) -> tuple[Known, Offset]:
        log = self._binary_log()
        for obstacle in chain(log.obstacles(), check.hidden(log, known.tables)):
            raise obstacle
        if gap := known.gap or continuity.gap_in(log, known, offset):
            raise self.diverged(known, offset, gap)
        if log.timeline == known.timeline:
            return known, offset
        # Its files are others, and the stream will tell where the GTIDs are in them.
        return replace(known, timeline=log.timeline), replace(
            offset, lsn=1, event=offset.event and [0, *offset.event[1:]]
        )

    def end(self) -> tuple[int, int]:
        lsn = self._binary_log().end().lsn
        return lsn, lsn

    def look(self, known: Known) -> None:
        self._binary_log().confirm(known.timeline)
        if (started := time.monotonic()) >= self._catalog_due:
            tables = self.tables(known)
            self._note(known, tables, (time.monotonic() - started) / _SHARE)
        self.catalog.due = time.monotonic() + _LOOK_SECONDS

    def _note(self, known: Known, tables: list[LogTable], rest: float = 0.0) -> None:
        for collision in self.selection(known).collisions(tables):
            raise collision
        self.catalog.tables, self.catalog.refusal = followable(tables), first_of(list(refusals(tables)))
        self._catalog_due = time.monotonic() + max(rest, _REFUSED_SECONDS if self.catalog.refusal else _CATALOG_SECONDS)

    def _snapshot(self, known: Known) -> MySqlSnapshot:
        return MySqlSnapshot(self._binary_log(), known.timeline, lambda: self.tables(known))

    def snapshot(self, known: Known, database: Database) -> Snapshot:
        return self._snapshot(known)

    def tables_at(self, known: Known, snapshot: Snapshot) -> list[LogTable]:
        assert isinstance(snapshot, MySqlSnapshot)
        for obstacle in check.hidden(self._binary_log(), snapshot.tables):
            raise obstacle
        self._note(known, snapshot.tables)
        return snapshot.tables

    def offset_at(self, offset: Offset, snapshot: Snapshot) -> Offset:
        assert isinstance(snapshot, MySqlSnapshot)
        return replace(super().offset_at(offset, snapshot), gtids=snapshot.place.gtids)

    def compare(self, old: LogTable, new: LogTable) -> Alteration:
        return ddl.compare(old, new)

    def bytes_after(self, lsn: int) -> int:
        return self._binary_log().bytes_after(lsn)

    def retention(self) -> int | None:
        return int(self._binary_log().settings.get("binlog_expire_logs_seconds", 0)) or None

    def estimates(self, known: Known) -> dict[int, int]:
        waiting = {known.by_oid[load.table].place: load.partition for load in known.loads}
        schemas = sorted({schema for schema, _ in waiting})
        listed = f"information_schema.tables where table_schema in ({', '.join([PARAM] * len(schemas))})"
        found = self.session().rows(f"select table_schema, table_name, table_rows from {listed}", *schemas)
        return {waiting[schema, name]: rows or 0 for schema, name, rows in found if (schema, name) in waiting}

    def close(self) -> None:
        super().close()
        if self._first is not None:
            self._first.close()
