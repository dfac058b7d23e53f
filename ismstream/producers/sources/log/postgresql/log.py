"""The contract of a log, filled for PostgreSQL."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ismstream.config.project import Project
from ismstream.databases.log.positions import Timeline
from ismstream.databases.log.snapshot import Snapshot
from ismstream.databases.log.tables import LogTable
from ismstream.databases.pool import Database
from ismstream.databases.postgresql.log.connection import show_lsn
from ismstream.databases.postgresql.log.slot import Slot
from ismstream.databases.postgresql.log.snapshot import PostgresReader, PostgresSnapshot
from ismstream.databases.session import Session
from ismstream.model.errors import Misconfigured
from ismstream.model.findings import Notes
from ismstream.model.hashing import short_hash
from ismstream.producers.sources.log.alterations import Alteration
from ismstream.producers.sources.log.contract import Log, LogGap
from ismstream.producers.sources.log.position import Known, Offset
from ismstream.producers.sources.log.postgresql import check, setup, shapes
from ismstream.producers.sources.log.postgresql.catalog_watch import CatalogWatch
from ismstream.producers.sources.log.postgresql.playback import SlotPlayback
from ismstream.producers.sources.log.postgresql.publication import Publication

_NAME_BYTES = 63


class PostgresLog(Log):
    reader_class = PostgresReader

    def __init__(self, project: Project, name: str, session: Callable[[], Session]) -> None:
        super().__init__(project, name, session)
        self.playback = SlotPlayback(session)
        self._watch = CatalogWatch(self.catalog)
        self._maker: setup.SlotMaker | None = None

    def _slot(self, known: Known) -> Slot:
        return Slot(self.session(), known.slot, known.publication)

    def _publication(self, known: Known, session: Session | None = None) -> Publication:
        return Publication(self.selection(known), known, session or self.session())

    def show(self, offset: Offset) -> str:
        return show_lsn(offset.lsn)

    def planned(self) -> Known:
        source, whole = self.service.source, f"ismstream_{self.project.settings.prefix}_{self.name}"
        short = whole.replace("ismstream_ismstream_", "ismstream_")  # The default prefix is not repeated.
        plain = re.sub(r"[^a-z0-9_]", "_", short.lower())
        is_exact = plain == short and len(plain) <= _NAME_BYTES
        slot = source.slot or (plain if is_exact else f"{plain[:54]}_{short_hash(whole)[:8]}")
        [(database, schema)] = self.session().rows("select current_database(), coalesce(current_schema, 'public')")
        return Known(source.system, slot, source.publication or slot, database, schema, Timeline("", 0), ())

    def tables(self, known: Known) -> list[LogTable]:
        return self._publication(known).tables()

    def obstacles(self, known: Known, *, is_new: bool) -> list[Misconfigured]:
        found = setup.obstacles(self._publication(known), is_new=is_new)
        needs_slot = self.service.source.start_after and not self.service.source.given("initial_load")
        if is_new and needs_slot and not found and self._slot(known).state() is None:
            remedy = "Correct source.slot, or add initial_load: true to load all tables."
            found.append(Misconfigured(f"{known.system} has no slot {known.slot} to go on with", remedy))
        return found

    def findings(self, known: Known, tables: Sequence[LogTable]) -> Notes:
        return check.findings(known, self._slot(known), tables)

    def statements(self, known: Known) -> Iterator[str]:
        return check.statements(self._publication(known))

    def claimed(self, known: Known) -> Known:
        slot = self._slot(known)
        made = ("slot",) * (slot.state() is None) + ("publication",) * (not slot.has_publication())
        return replace(known, timeline=slot.timeline()[0], made=made)

    def renewed(self, known: Known) -> Known:
        slot = self._slot(known)
        if (
            (state := slot.state())
            and state.is_ours
            and (state.is_lost or "slot" in known.made or not slot.has_publication())
        ):
            slot.drop()
        now = self.claimed(known)
        return replace(now, made=tuple(dict.fromkeys([*known.made, *now.made])))

    def set_up(self, known: Known, offset: Offset, patience: float) -> tuple[Offset, list[LogTable]] | str:
        self._maker = self._maker or setup.SlotMaker(self._publication(known))
        if (lsn := self._maker.start(self._slot(known), patience)) is None:
            return PostgresSnapshot.waits_for
        if not (state := self._slot(known).state()) or state.has_reader or state.confirmed != lsn:
            return f"the other reader of the slot {known.slot} to stop"
        return replace(offset, lsn=lsn, last=[lsn]), self._maker.tables

    def resumed(self, known: Known, offset: Offset) -> tuple[Known, Offset]:
        timeline, gap = self._slot(known).timeline(known.timeline, offset.lsn)
        if gap and timeline == known.timeline:
            raise LogGap(gap)
        if gap := known.gap or gap or setup.gap_in(self._slot(known), offset.lsn):
            raise self.diverged(known, offset, gap)
        return known if timeline == known.timeline else replace(known, timeline=timeline), offset

    def end(self) -> tuple[int, int]:
        return Slot(self.session(), "", "").flushed()

    def look(self, known: Known) -> None:
        self._watch.look(self._publication(known))

    def snapshot(self, known: Known, database: Database) -> Snapshot:
        return PostgresSnapshot(database)

    def tables_at(self, known: Known, snapshot: Snapshot) -> list[LogTable]:
        return self._publication(known, snapshot.reader.session).tables()

    def offset_at(self, offset: Offset, snapshot: Snapshot) -> Offset:
        return replace(super().offset_at(offset, snapshot), last=[snapshot.lsn])

    def compare(self, old: LogTable, new: LogTable) -> Alteration:
        return shapes.compare(old, new)

    def bytes_after(self, lsn: int) -> int:
        return max(0, self.end()[0] - lsn)

    def estimates(self, known: Known) -> dict[int, int]:
        return self._slot(known).estimates([load.partition for load in known.loads])

    def held(self, known: Known) -> tuple[int | None, int | None]:
        state = self._slot(known).state()
        return (state.held_bytes, state.margin_bytes) if state else (None, None)

    @classmethod
    def drop_made(cls, known: Known, session: Session) -> Iterator[str]:
        return setup.drop_made(known, Slot(session, known.slot, known.publication))

    def close(self) -> None:
        super().close()
        if self._maker is not None:
            self._maker.close()
