"""The source for `follow: log`. It plays the log, and halts it at a snapshot for whatever the log does not hold."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ismstream.databases.log.positions import NO_END, Limits
from ismstream.databases.log.snapshot import Snapshot
from ismstream.databases.log.tables import LogTable
from ismstream.databases.session import Session
from ismstream.model.errors import IsmError
from ismstream.model.findings import Notes
from ismstream.model.table_changes import SCHEMA, TRUNCATE, loaded
from ismstream.producers.other_service import has_delivered_all
from ismstream.producers.row_set import ChangeSet, RowSet
from ismstream.producers.source import Fetch, NewBlock, Remaining, Source, SourceContext, SourceTable
from ismstream.producers.sources.log.administration import source_database, stored_or_planned
from ismstream.producers.sources.log.alterations import differ, reconcile
from ismstream.producers.sources.log.check import check_log
from ismstream.producers.sources.log.contract import LogGap, open_log
from ismstream.producers.sources.log.loading import Draft, Loader
from ismstream.producers.sources.log.position import Known, Offset
from ismstream.producers.sources.log.replay import add_replays
from ismstream.producers.sources.log.report import measure
from ismstream.producers.sources.log.selection import first_of, followable, log_service
from ismstream.state.records import DeadLetter, Entry, LogReport, Position

log = logging.getLogger("ismstream")

_WAIT_SECONDS = 0.25  # that one fetch waits for anything
_QUIET_SECONDS = 2.0  # after which a position is stored although no change has come
_ASYNC_COMMIT_SECONDS = 0.7  # within which the server flushes a commit that has not waited for that
_STALLED_SECONDS = 20  # after which a load whose targets take nothing lets go of its snapshot

Fill = Callable[[Draft, Snapshot], None]


@dataclass(frozen=True)
class _Outcome:
    """Of one step. The fields are those of `Fetch`."""

    again: bool = False
    waiting: str | None = None
    held: bool = False
    is_replay: bool = False


class LogReader(Source):
    """After every block, the rows that have been loaded are exactly as the source had them at the position."""

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._config = log_service(context.project, context.name).source
        self._database = source_database(context.project, context.name, context.databases)
        task = context.holder.task.id if context.holder else ""
        self._loader = Loader(context.name, context.project.home / "loads" / task, context.budget, self.privacy)
        self._log = open_log(context.project, context.name, self._session)
        self._playback = self._log.playback
        self._open_session: Session | None = None
        self._history: dict[int, Known] = {}  # the last version that was used
        self._snapshot: Snapshot | None = None
        self._has_begun = self._is_reconciled = False
        self._is_altered = False  # The catalog has differed from what is known.
        self._halt_seconds, self._halt_until = 2.0, 0.0  # for which the log waits for a snapshot
        self._end = 0  # of the log, at the last look
        self._is_last_end = False  # The run ends there.
        self._stored_at = self._fetched_at = self._look_due = 0.0
        self._pruned = 0
        self._private_in: Known | None = None  # the last version whose private columns were found
        self._report: LogReport | None = None
        self._keeps_snapshot = False
        self.leave_snapshot: Callable[[], None] = lambda: None  # tells whoever has kept it to stop reading
        stored = context.holder and context.holder.task.position
        self._gaps = Offset.of(stored.offset if stored else None).gaps

    def _session(self) -> Session:
        self._open_session = self._open_session or self._database.session()
        return self._open_session

    def _known(self, version: int) -> Known | None:
        assert self.context.holder is not None
        if version not in self._history:
            stored = self.context.holder.state.history.get(self.context.holder.task.id, version)
            self._history = {version: Known.from_json(stored)} if stored else {}
        return self._history.get(version)

    def tables(self) -> list[SourceTable]:
        known = stored_or_planned(self._log)
        found = [(known.info(one), self._log.reader.blank_row(one)) for one in self._log.tables(known)]
        hide = self.privacy.hide_changes
        return [SourceTable(info.label, hide(loaded(info, row, 0, 0)[:0]), info.key) for info, row in found]

    def start(self) -> Position:
        return Position(1, self.context.today, 0)

    def check(self, position: Position | None) -> list[tuple[str, Notes]]:
        offset = Offset.of(position.offset if position else None)
        return [("source", check_log(self._log, stored_or_planned(self._log), offset))]

    def fetch(self, position: Position) -> Fetch:
        return self.advance(position)

    def replay(self, position: Position, letters: Sequence[DeadLetter]) -> Fetch:
        kept: dict[int, str] = {}

        def fill(draft: Draft, snapshot: Snapshot) -> None:
            if why := add_replays(draft, snapshot, letters, self.privacy):
                kept.update({letter.id: why for letter in letters})

        return replace(self.advance(position, fill), kept=kept)

    def renew(self, position: Position) -> Fetch | None:
        """Give the position up, so that the next fetches take a new one. None if the log has no gap after all."""
        offset = Offset.of(position.offset, self.privacy)
        known = self._known(offset.version)
        if known is None or not self._log.has_gap(known, offset):
            return None
        self.close()
        self._log = open_log(self.context.project, self.context.name, self._session)
        self._playback, self._has_begun, self._is_last_end, self._look_due = self._log.playback, False, False, 0.0
        offset = replace(offset, version=offset.version + 1, gaps=offset.gaps + 1, lsn=0, change_lsn=0)
        offset, self._gaps = replace(offset, last=None, gtids=None, event=None), offset.gaps
        if offset.staged:  # Its rows are from before the gap.
            known = known.marking(known.by_oid[known.loads[0].table], "to_replace")
            offset = replace(offset, staged=None, loaded=0)
        self._store(position, offset.version, replace(self._log.renewed(known), gap=None))
        return Fetch(replace(position, offset=offset.stored(self.privacy)), again=True)

    def advance(self, position: Position, fill: Fill | None = None, *, keeps_snapshot: bool = False) -> Fetch:
        """With `fill`, a step towards a snapshot that meets the log, at which that makes the block."""
        if not keeps_snapshot:
            self.leave_snapshot()
        self._keeps_snapshot, offset = keeps_snapshot, Offset.of(position.offset, self.privacy)
        known = self._known(offset.version) or self._plan()
        draft = Draft(known, offset, position.serial, hide=self.privacy.hide_changes)
        try:
            outcome = self._step(draft, fill) if offset.lsn else self._set_up(draft)
        except LogGap as gap:
            self._store(position, offset.version, replace(known, gap=str(gap)))
            raise self._log.diverged(known, offset, str(gap)) from None
        self._fetched_at = time.monotonic()
        if draft.tables and draft.known is not self._private_in:
            self._log.check_privacy(draft.known, draft.known.tables)
            self._private_in = draft.known
        if draft.known is not known or not offset.version:
            draft.offset = replace(draft.offset, version=offset.version + 1)
            self._store(position, draft.offset.version, draft.known)
        # Where only other tables are written, the position is stored just often enough to let the slot move on.
        is_due = self._snapshot or self._is_last_end or time.monotonic() > self._stored_at + _QUIET_SECONDS
        if not (draft.tables or is_due or not offset.lsn) and draft.offset.progress == offset.progress:
            draft.offset = offset
        elif draft.offset != offset:
            self._stored_at = time.monotonic()
        moved = Position(position.period, position.date, draft.serial, draft.offset.stored(self.privacy))
        block = None
        if draft.tables:
            bounds = (position.serial, moved.serial, [position.offset, moved.offset if draft.is_of_log else None])
            rows = ChangeSet.of_tables(draft.tables, position.serial, moved.serial)
            block = NewBlock(rows, moved.period, moved.date, None, *bounds, can_reread=draft.is_of_log)
        return Fetch(moved, block, refusal=self._log.catalog.refusal, **vars(outcome))

    def _store(self, position: Position, version: int, known: Known) -> None:
        holder = self.context.holder
        assert holder is not None
        holder.check(position)
        holder.state.history.put(holder.task.id, holder.owner, version, known.to_json())
        self._history = {version: known}

    def _plan(self) -> Known:
        """What is to be made is noted first, so that `service remove` finds it after any crash."""
        known = self._log.planned()
        if error := first_of(self._log.obstacles(known, is_new=True)):
            raise error
        self._log.check_privacy(known, self._log.tables(known) if self.privacy else ())
        return self._log.claimed(known)

    def _set_up(self, draft: Draft) -> _Outcome:
        if draft.offset.version:
            if isinstance(start := self._log.set_up(draft.known, draft.offset, _WAIT_SECONDS), str):
                return _Outcome(held=True, waiting=start)
            if draft.offset.gaps:
                draft.offset = start[0]
                self._reconcile(draft, start[1])
                return _Outcome(again=True)
            for first in (name for name in self._config.wait_for if not has_delivered_all(self.context, name)):
                return _Outcome(held=True, waiting=f"the service {first} to deliver all that its source has")
            draft.offset, tables = start
            is_taken_over = self._config.start_after and "slot" not in draft.known.made
            if is_taken_over or not self._config.initial_load:
                draft.known = replace(draft.known, tables=tuple(followable(tables)))
                for table in draft.known.tables:
                    draft.add(draft.known.info(table), self._log.reader.blank_row(table), SCHEMA)
        return _Outcome(again=True)

    def _step(self, draft: Draft, fill: Fill | None) -> _Outcome:
        known = draft.known
        if not self._has_begun:
            self._begin(draft)
        self._look(draft)
        if draft.known is not known:  # A block is read again with the version before it.
            return _Outcome(again=True)
        if draft.offset.staged and not self._is_reconciled:  # Its rows are of an earlier snapshot, as the position is.
            self._loader.fill(draft, None, self.limit)
            return _Outcome(again=True)
        if self._snapshot is None and (self._is_altered or fill or draft.known.needs_snapshot):
            self._snapshot = self._log.snapshot(draft.known, self._database)
            self._halt_until = time.monotonic() + self._halt_seconds
        if (snapshot := self._snapshot) is None:
            return self._play(draft, self._end if self._is_last_end else NO_END)
        has_rows = bool(draft.known.followed or draft.offset.after)
        is_halted = not has_rows or time.monotonic() < self._halt_until
        if not snapshot.is_ready(_WAIT_SECONDS * is_halted):
            outcome = _Outcome() if is_halted else self._play(draft, NO_END)
            return replace(outcome, held=True, waiting=None if has_rows and is_halted else snapshot.waits_for)
        if max(draft.offset.lsn, self._playback.lsn) > snapshot.lsn:
            self._end_snapshot()
            self._halt_seconds *= 2
        elif draft.offset.lsn < snapshot.lsn and has_rows:
            self._play(draft, snapshot.lsn)
        else:
            draft.offset = self._log.offset_at(draft.offset, snapshot)
            return _Outcome(again=True, is_replay=self._at_snapshot(draft, snapshot, fill))
        return _Outcome(again=True)

    def _begin(self, draft: Draft) -> None:
        draft.known, draft.offset = self._log.resumed(draft.known, draft.offset)
        self._has_begun = True
        if draft.offset.staged and not self._loader.has_staged(draft.offset):  # It is on another host.
            draft.known = replace(draft.known, to_replace=(*draft.known.to_replace, draft.known.loads[0].table))
            draft.offset = replace(draft.offset, staged=None, loaded=0)

    def _protect_source(self, known: Known) -> None:
        """It is called while the service is paused or a target is down, too."""
        is_stalled = time.monotonic() > self._fetched_at + _STALLED_SECONDS
        if self._is_reconciled and self._snapshot and (is_stalled or self._snapshot.blocks_others(self._session())):
            self._end_snapshot()  # The load goes on at a later one.
        self._log.look(known)

    def _look(self, draft: Draft) -> None:
        self._is_last_end &= self.is_awaited
        ends_now = self.is_awaited and not self._is_last_end and self._snapshot is None
        if not ends_now and (self._is_last_end or time.monotonic() < self._look_due):
            return
        self._end, written = self._log.end()
        deadline = time.monotonic() + _ASYNC_COMMIT_SECONDS * ends_now
        while self._end < written and time.monotonic() < deadline:
            time.sleep(0.05)
            self._end = self._log.end()[0]
        self._is_last_end = ends_now
        self._protect_source(draft.known)
        self._look_due, tables = self._log.catalog.due, self._log.catalog.tables
        self._loader.clear(draft.offset)
        if self._snapshot is None:
            self._is_altered = differ(draft.known.tables, tables)
            if not self._is_altered and {*draft.known.tables} != {*tables}:
                draft.known = replace(draft.known, tables=tuple(tables))

    def _play(self, draft: Draft, upto: int) -> _Outcome:
        if draft.offset.lsn < upto:
            limits = Limits(self.limit, self.context.budget, self._config.max_transaction_size)
            before, draft.is_of_log = draft.offset.splits, True
            self._playback.play(draft, limits, _WAIT_SECONDS, upto)
            if draft.offset.splits > before:
                log.warning(
                    "%s: a transaction is larger than max_transaction_size, so it arrives in several blocks",
                    self.context.name,
                )
        is_behind = draft.offset.lsn < self._end or bool(draft.offset.change_lsn) or draft.known.needs_snapshot
        if not (is_behind or draft.tables):
            self._playback.behind_since = None
        is_eager = self.context.service.interval < _WAIT_SECONDS or self._playback.behind_since or self.is_awaited
        is_unsure = self.is_awaited and not self._is_last_end
        return _Outcome(again=bool(is_eager and draft.tables), held=is_behind or is_unsure)

    def _at_snapshot(self, draft: Draft, snapshot: Snapshot, fill: Fill | None) -> bool:
        """Returns whether `fill` has made the draft."""
        self._playback.close()
        self._log.omitting(snapshot.reader)
        if not self._is_reconciled:
            self._reconcile(draft, self._log.tables_at(draft.known, snapshot))
            self._is_reconciled, self._is_altered = True, False
        self._loader.fill(draft, snapshot, self.limit)
        is_filled = fill is not None and not (draft.tables or draft.known.loads)
        if fill and is_filled:
            fill(draft, snapshot)
        if not (draft.known.loads or self._keeps_snapshot) and (is_filled or not fill):
            self._end_snapshot()
        return is_filled

    def _reconcile(self, draft: Draft, tables: list[LogTable]) -> None:
        selection = self._log.selection(draft.known)
        found = reconcile(
            self.context.name,
            draft.known,
            followable(tables),
            self._log.compare,
            selection.is_filtered,
            has_begun=bool(draft.offset.after),
        )
        draft.known = found.known
        if not found.keeps_progress:
            draft.offset = replace(draft.offset, after=None, loaded=0)
        for table, alteration in found.altered:
            info = replace(found.known.info(table), former=alteration.former, retyped=alteration.retyped)
            draft.add(info, self._log.reader.blank_row(table), SCHEMA)
        for table in found.emptied:
            draft.add(found.known.info(table), self._log.reader.blank_row(table), TRUNCATE)

    def _end_snapshot(self) -> None:
        self._loader.stop()
        self.leave_snapshot()
        snapshot, self._snapshot, self._is_reconciled = self._snapshot, None, False
        if snapshot is not None:
            snapshot.close()

    def reread(self, entry: Entry) -> RowSet | None:
        before, after = entry.offsets or (None, None)
        offset = Offset.of(before, self.privacy)
        if after is None or (known := self._known(offset.version)) is None:
            return super().reread(entry)
        draft = Draft(known, offset, entry.after)
        with suppress(LogGap):
            self._playback.play_to(draft, Offset.of(after))
        if draft.serial != entry.upto:
            return super().reread(entry)
        return ChangeSet.of_tables(draft.tables, entry.after, entry.upto)

    def release(self, entry: Entry) -> None:
        if entry.offsets:
            self._release(Offset.of(entry.offsets[1] or entry.offsets[0]))

    def release_all(self, position: Position) -> None:
        self._release(Offset.of(position.offset))

    def _release(self, offset: Offset) -> None:
        if offset.gaps == self._gaps:
            self._playback.confirm(offset.lsn)
        if offset.version > self._pruned and (holder := self.context.holder):
            holder.state.history.prune(holder.task.id, offset.version)
            self._pruned = offset.version

    def report(self, position: Position) -> LogReport | None:
        offset = Offset.of(position.offset)
        if (known := self._known(offset.version)) is None:
            return None
        try:
            if offset.lsn and time.monotonic() > self._look_due:  # No fetch has done it.
                self._protect_source(known)
            self._report = measure(self._log, known, offset)
        except IsmError:  # A server that shuts down waits for the readers of its log.
            self._playback.close()
            self._close_session()
            raise
        return self._report

    def remaining(self, position: Position) -> Remaining | None:
        if self._report is None or self._report.behind_since:
            return None
        left = sum(max(1, (load.estimate or 0) - load.rows) for load in self._report.loading)
        return Remaining(left, is_estimate=True) if left or not self._report.unread_bytes else None

    def _close_session(self) -> None:
        session, self._open_session = self._open_session, None
        if session is not None:
            session.close()

    def close(self) -> None:
        self._log.close()
        self._end_snapshot()
        self._close_session()
