"""The source for `follow: timestamp`."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace

import numpy as np
import pyarrow as pa

from ismstream.config.timestamp import TimestampSource
from ismstream.model.block import pack_as_text, unpack_text
from ismstream.model.columns import shown, tighten, to_values
from ismstream.model.errors import BadRow, Diverged, Misconfigured
from ismstream.model.findings import Notes
from ismstream.model.hashing import short_hash
from ismstream.model.table_changes import DELETE, READ, SCHEMA, UPDATE, Mask, info_of, loaded, stacked
from ismstream.producers.row_set import ChangeSet
from ismstream.producers.source import Fetch, NewBlock, Remaining, Source, SourceContext, SourceTable
from ismstream.producers.sources.timestamp import seen
from ismstream.producers.sources.timestamp.check import check_timestamp, in_the_future, without_time
from ismstream.producers.sources.timestamp.deletions import Deletions
from ismstream.producers.sources.timestamp.looking import look_at, start_of, window_of
from ismstream.producers.sources.timestamp.reader import TIME, TimedRows
from ismstream.producers.sources.timestamp.replay import Replay
from ismstream.producers.sources.timestamp.scans import SECOND, Offset, next_scan
from ismstream.state.records import DeadLetter, Position

log = logging.getLogger("ismstream")
_COUNTED = 1_000_000


class TimestampReader(Source):
    """Delivers each row as it is when it is read, unless it was delivered just so. Its blocks cannot be read again."""

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        config = context.service.source
        assert isinstance(config, TimestampSource)
        self._config = config
        self._database = context.databases.get(
            config.system, context.project.settings.database(config.system), source=True
        )
        self._deletions = Deletions(config)
        self._seen = seen.Seen(context.holder) if context.holder else None
        self._fitting = 1000  # rows, by the bytes that the last ones had
        self._is_fresh = False  # This object has begun the scan, so it sees all that came before the run.
        self._refusal: Misconfigured | None = None

    @contextmanager
    def rows(self) -> Iterator[TimedRows]:
        with self._database.session() as session:
            source = TimedRows(self.context.project, self.context.name, session)
            with source.reading():
                yield source

    def tables(self) -> list[SourceTable]:
        with self.rows() as source:
            info, rows = source.info, source.blank().drop_columns(TIME)
        return [SourceTable(info.label, self.privacy.hide_changes(loaded(info, rows, 0, 0)), info.key)]

    def start(self) -> Position:
        return Position(1, self.context.today, 0)

    @property
    def start_settings(self) -> str:
        return str(self._config.start_after)

    def check(self, position: Position | None) -> list[tuple[str, Notes]]:
        def notes() -> Notes:
            with self.rows() as source:
                self._deletions.among(source.blank())
                yield from check_timestamp(source, self._config, self.context.clock)

        return [("source", notes())]

    def _begin(self, source: TimedRows, offset: Offset) -> Offset:
        look = look_at(source, self._config, self.context.clock)
        if not offset.began:
            offset = replace(
                offset, start=start_of(source, self._config, look), skips=self._config.start_after == "latest"
            )
        if not self._is_fresh and (warning := in_the_future(source, look)):
            log.warning("%s: %s", self.context.name, warning)
        self._is_fresh, self._refusal = True, without_time(source)
        return next_scan(offset, look, int(window_of(source, self._config) * SECOND))

    def _identity(self, source: TimedRows, stored: str) -> tuple[str, bool]:
        """With whether `stored` means this table: it does while either its setting or the server's name stays."""
        columns = ([one.name for one in source.stamps], source.info.key)
        written = short_hash(self._config.table, *columns)
        found = short_hash(source.info.schema, source.info.name, *columns)
        former = short_hash(source.info.name, *columns)
        return f"{written} {found}", stored == former or not {written, found}.isdisjoint(stored.split())

    def fetch(self, position: Position) -> Fetch:
        assert self._seen is not None
        offset = Offset.of_position(position.offset)
        self._seen.load(position, offset.seen)
        with self.rows() as source:
            what, is_same = self._identity(source, offset.of)
            if is_same:
                offset = replace(offset, of=what)
            else:
                if offset.of:
                    log.warning("%s: its table, timestamp or key is another, so all rows come again", self.context.name)
                offset = Offset(what, offset.start, began=offset.began, seen=[offset.seen[1]] * 2)
                return Fetch(replace(position, offset=asdict(offset)), again=True)
            if offset.before is None:
                self._seen.forget_before(offset.remembered_from or 0)
                offset = self._begin(source, offset)
            rows, has_more = self._page(source, offset)
        last = (
            self.privacy.seal(pack_as_text(rows.select([TIME, *source.info.key]).take([len(rows) - 1])))
            if has_more
            else None
        )
        offset = offset.with_columns(rows.column_names)
        rows, versions = self._unseen(source, position, offset, rows)
        rows, operation = rows[:0] if offset.skips else rows, UPDATE if offset.finished else READ
        offset = replace(offset, after=last, seen=versions)
        offset = offset if has_more else replace(offset, since=None, before=None, skips=False, finished=offset.began)
        operations = np.where(self._deletions.among(rows), DELETE, operation)
        if not len(rows) and not position.serial:  # So that a sink can make its table.
            rows, operations = source.blank().take(pa.nulls(1, pa.int64())), np.array([SCHEMA])
        changes = loaded(source.info, tighten(rows.drop_columns(TIME)), position.serial, 0, operations)
        fetch = with_block(replace(position, offset=asdict(offset)), changes)
        return replace(fetch, again=has_more or not self._is_fresh, refusal=self._refusal)

    def _page(self, source: TimedRows, offset: Offset) -> tuple[pa.Table, bool]:
        limit, budget = min(self.limit, self._fitting), self.context.budget
        rows, is_cut = source.page(offset.since, offset.before or 0, self._cursor(offset), limit + 1, budget)
        if rows.num_rows:  # To stop a read early costs the connection.
            self._fitting = max(1, len(rows) * 4 // 5 if is_cut else len(rows) * budget // (3 * rows.nbytes))
        key = self.privacy.hide(rows.select(source.info.key), source.info)
        distinct = key.group_by(key.column_names).aggregate([])
        if len(distinct) < len(key) or any(column.null_count for column in key.columns):
            cause = f"rows of {source.info.label} have no key or share one, near {shown(to_values(key[0])[0])}"
            raise BadRow(cause, "Name columns in source.key that are unique and never NULL.")
        return rows[:limit], is_cut or rows.num_rows > limit

    def _unseen(
        self, source: TimedRows, position: Position, offset: Offset, rows: pa.Table
    ) -> tuple[pa.Table, list[int]]:
        """Also stores their hashes, where a later scan may read them again."""
        assert self._seen is not None and self.context.holder is not None and offset.remembered_from is not None
        times = source.times(rows)
        first = 0 if offset.finished else int(np.searchsorted(times, offset.remembered_from))
        hidden = self.privacy.hide(rows[first:], source.info)
        entries = seen.entries_of(hidden, source.info.key, times[first:])
        is_new: Mask = ~self._seen.has(entries)
        for names, _ in offset.former_columns:  # A new column alone makes no change.
            former = hidden.select([name for name in names if name in hidden.column_names])
            is_new &= ~self._seen.has(seen.entries_of(former, source.info.key, times[first:]))
        rows = rows.filter(pa.array(np.concatenate([np.ones(first, np.bool_), is_new])))
        if not len(entries := entries[is_new & (entries[:, seen.TIME] >= offset.remembered_from)]):
            return rows, offset.seen
        self.context.holder.check(position)
        return rows, self._seen.store(entries)

    def replay(self, position: Position, letters: Sequence[DeadLetter]) -> Fetch:
        with self.rows() as source:
            replay = Replay(source, letters)
            if replay.kept:
                return Fetch(position, again=True, kept=replay.kept)
            present, gone = replay.present(), replay.gone(self.privacy)
        rows = stacked([present, *gone]).drop_columns(TIME)
        is_deleted = np.append(self._deletions.among(present), np.ones(len(gone), np.bool_))
        changes = loaded(source.info, rows, position.serial, 0, np.where(is_deleted, DELETE, UPDATE))
        return replace(with_block(position, changes), again=True, is_replay=True)

    def check_replay(self, letters: Iterable[DeadLetter]) -> None:
        with self.rows() as source:
            for letter in letters:
                if why := Replay(source, [letter]).kept.get(letter.id):
                    raise Diverged(
                        f"the dead letter {letter.id} cannot be replayed: {why}",
                        "Take what you need from `ismstream dead-letters list`, and discard it.",
                    )

    def _cursor(self, offset: Offset) -> pa.Table | None:
        return unpack_text(self.privacy.unseal(offset.after)) if offset.after else None

    def remaining(self, position: Position) -> Remaining | None:
        offset = Offset.of_position(position.offset)
        if offset.before is None:
            return None
        with self.rows() as source:
            count = source.count(offset.since, offset.before, self._cursor(offset), _COUNTED)
        return Remaining(count, is_estimate=True) if count < _COUNTED else None


def with_block(position: Position, changes: pa.Table) -> Fetch:
    """`position` is the one after them, but for its serial."""
    if not changes.num_rows:
        return Fetch(position)
    after, upto = position.serial, position.serial + changes.num_rows
    rows = ChangeSet.of_tables({info_of(changes).label: changes}, after, upto)
    block = NewBlock(rows, position.period, position.date, None, after, upto, [None, None], can_reread=False)
    return Fetch(replace(position, serial=upto), block)
