"""Reads the rows of tables at a snapshot, a block at a time, so that a load can go on after a kill."""

import logging
import os
import shutil
import uuid
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from ismstream.databases.log.snapshot import Snapshot
from ismstream.databases.log.tables import LogTable
from ismstream.model.block import pack, unpack
from ismstream.model.columns import tighten
from ismstream.model.errors import Unavailable
from ismstream.model.table_changes import READ, Numbers, TableInfo, info_of, loaded, stacked, with_info
from ismstream.producers.privacy import Privacy
from ismstream.producers.sources.log.position import Known, Offset

log = logging.getLogger("ismstream")


@dataclass
class Draft:
    """The next block, and where the source will stand after it."""

    known: Known
    offset: Offset
    serial: int
    tables: dict[str, pa.Table] = field(default_factory=dict)
    is_of_log: bool = False  # and so can be read again
    hide: Callable[[pa.Table], pa.Table] = lambda changes: changes  # so that pieces which are stacked are alike

    def add(self, info: TableInfo, rows: pa.Table, operations: Numbers | int, committed_at: int | None = None) -> None:
        self.put(loaded(info, rows, self.serial, self.offset.lsn, operations, committed_at))
        self.serial += rows.num_rows

    def put(self, changes: pa.Table) -> None:
        changes = self.hide(changes)
        earlier = self.tables.get(label := info_of(changes).label)
        self.tables[label] = changes if earlier is None else with_info(stacked([earlier, changes]), info_of(earlier))

    def has_rows_of(self, table: LogTable) -> bool:
        """Whether the sinks have some that they are going to keep."""
        is_begun = bool(self.offset.after) and self.known.loads[0].table == table.oid
        return (is_begun or table.oid in self.known.followed) and table.oid not in self.known.to_replace


class Loader:
    """A table with a key is read in key order, and goes on after the last key that was delivered.

    One without is first staged whole on this host, since no later snapshot could say which rows are left.
    """

    def __init__(self, service: str, folder: Path, budget: int, privacy: Privacy) -> None:
        self._service = service
        self._privacy = privacy
        self._folder = folder
        self._budget = budget
        self._pieces: Generator[tuple[pa.Table, bool]] | None = None
        self._rest: tuple[pa.Table, bool] | None = None  # of a piece that did not fit into a block
        self._staging: tuple[str, int] | None = None  # a folder, and how many pieces it has

    def stop(self) -> None:
        """The snapshot is going."""
        if self._pieces is not None:
            self._pieces.close()
        self._pieces = self._rest = self._staging = None

    def has_staged(self, offset: Offset) -> bool:
        return bool(offset.staged and self._file(*offset.staged[:2]).exists())

    def clear(self, offset: Offset) -> None:
        """Delete what was staged and is of no more use."""
        for folder in self._folder.glob("*"):
            if folder.name not in (offset.staged and offset.staged[0], self._staging and self._staging[0]):
                shutil.rmtree(folder, ignore_errors=True)

    def _file(self, name: str, number: int) -> Path:
        return self._folder / name / f"{number}.arrow"

    def fill(self, draft: Draft, snapshot: Snapshot | None, limit: int) -> None:
        """Add rows until the block is full. Without a snapshot, only those of the table that is staged."""
        size = count = 0
        while draft.known.loads and (snapshot or draft.offset.staged) and count < limit and size < self._budget // 2:
            load = draft.known.loads[0]
            table = draft.known.by_oid[load.table]
            if draft.offset.staged:
                rows, has_more = self._next_staged(draft, limit - count)
            else:
                assert snapshot is not None
                rows, has_more = self._next(draft, snapshot, table, limit - count)
                if not table.key and (has_more or self._staging):
                    self._stage(draft, self._privacy.hide(rows, draft.known.info(table)), has_more)
                    return
            if rows.num_rows:
                draft.add(draft.known.info(table), tighten(rows), READ)
            size, count = size + rows.nbytes, count + rows.num_rows
            draft.offset = replace(draft.offset, loaded=draft.offset.loaded + rows.num_rows)
            if snapshot and has_more and table.key and rows.num_rows:
                draft.offset = replace(
                    draft.offset, after=snapshot.reader.key_texts(rows, table.key, rows.num_rows - 1)
                )
            elif not has_more:
                self._finish(draft, table)

    def _finish(self, draft: Draft, table: LogTable) -> None:
        loads, count = draft.known.loads[1:], draft.offset.loaded
        if not loads or loads[0].table != table.oid:
            log.info("%s: has read %s, rows: %s", self._service, draft.known.info(table).label, f"{count:,}")
            count = 0
        draft.known = replace(draft.known, loads=loads)
        draft.offset = replace(draft.offset, after=None, staged=None, loaded=count)

    def _next(self, draft: Draft, snapshot: Snapshot, table: LogTable, limit: int) -> tuple[pa.Table, bool]:
        if self._rest is None:
            if self._pieces is None:
                partition = next(one for one in table.partitions if one.oid == draft.known.loads[0].partition)
                self._pieces = snapshot.rows(table, partition, draft.offset.after, self._budget // 2)
            self._rest = next(self._pieces)
        (rows, has_more), self._rest = self._rest, None
        if rows.num_rows > limit and table.key:
            self._rest = (rows[limit:], has_more)
            return rows[:limit], True
        if not has_more:
            self._pieces = None
        return rows, has_more

    def _stage(self, draft: Draft, rows: pa.Table, has_more: bool) -> None:
        name, count = self._staging or (uuid.uuid4().hex, 0)
        file = self._file(name, count)
        try:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            with file.open("wb") as stream:
                stream.write(pack([rows]))
                stream.flush()
                os.fsync(stream.fileno())
        except OSError as error:
            raise Unavailable(f"a table without a key cannot be staged in {self._folder}: {error.strerror}") from None
        self._staging = (name, count + 1) if has_more else None
        if not has_more:  # The folder, the next piece, how many there are, and the rows of it that are delivered.
            draft.offset = replace(draft.offset, staged=[name, 0, count + 1, 0])

    def _next_staged(self, draft: Draft, limit: int) -> tuple[pa.Table, bool]:
        name, number, count, start = draft.offset.staged or []
        [rows] = unpack(self._file(name, number).read_bytes())
        staged = [name, number, count, start + limit] if start + limit < rows.num_rows else [name, number + 1, count, 0]
        draft.offset = replace(draft.offset, staged=staged)
        return rows[start : start + limit], staged[1] < count
