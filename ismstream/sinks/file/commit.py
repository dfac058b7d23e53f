"""Commits a staged block to its file. Safe to repeat after a crash: each step is first noted in the state database."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from typing import TypeVar

from ismstream.files.connection import StoreConnection
from ismstream.files.publication import Staged, discard, is_staged, placed, publish
from ismstream.files.stores.store import Store
from ismstream.model.errors import IsmError, Misconfigured
from ismstream.model.faults import Point, reach
from ismstream.sinks.checkpoint import Checkpoint
from ismstream.state.journal import Journal, JournalEntry, TempFile

log = logging.getLogger("ismstream")
T = TypeVar("T")
_SWEEP_SECONDS = 300  # before a server that was down is asked again to delete a temporary file
_turns: dict[object, threading.RLock] = {}


@dataclass(frozen=True)
class PendingBlock:
    xid: str | None
    number: int
    checkpoint: Checkpoint  # as it will be
    files: Sequence[Staged]
    decided: bool

    @classmethod
    def of(cls, stored: JournalEntry | None) -> "PendingBlock | None":
        if stored is None or (held := stored.held) is None:
            return None
        stored_files = held["files"] if "files" in held else filter(None, [held["file"]])  # before state database 6
        files = [Staged(**file) for file in stored_files]
        return cls(held["xid"], held["number"], Checkpoint.from_json(held["checkpoint"]), files, held["decided"])

    @property
    def temps(self) -> list[str]:
        return [file.temp for file in self.files if file.temp]

    def on(self, stored: JournalEntry) -> "PendingBlock | None":
        """This attempt at this block as the page has it, if it still does."""
        held = PendingBlock.of(stored)
        same = held and (held.number, held.checkpoint.epoch) == (self.number, self.checkpoint.epoch)
        return held if same and held and held.temps == self.temps else None


class FileCommit:
    """Moves one sink's staged block from prepared to decided to published, in the lane's thread."""

    def __init__(self, connection: StoreConnection, journal: Journal) -> None:
        self._connection = connection
        self._journal = journal
        self._sweep_after = 0.0
        self.turn = _turns.setdefault(journal.identity, threading.RLock())  # Parallel workers publish one at a time.

    def is_intact(self, files: Sequence[Staged]) -> bool:
        return all(self._with_store(is_staged, file) for file in files if file.temp)

    def _with_store(self, action: Callable[[Store, Staged], T], file: Staged) -> T:
        with self._connection.use(file.server) as store:
            return action(store, file)

    def commit(self, prepared: PendingBlock, data: Sequence[bytes]) -> bool:
        """False if the block is no longer prepared, or its file has been deleted, which undoes it."""
        intact = self.is_intact(prepared.files)
        files = [self._with_store(placed, file) if intact else file for file in prepared.files]
        decided = replace(prepared, files=files, decided=True)
        with self._journal.changing() as stored:
            if (found := prepared.on(stored)) is None or found.decided:
                return False
            stored.held, stored.data = (asdict(decided), stored.data) if intact else (None, None)
        if intact:
            self.finish(decided, data, again=False)
        else:
            log.warning("the prepared file of block %d has been deleted in %s", prepared.number, self._connection.name)
        return intact

    def roll_back(self, prepared: PendingBlock) -> bool:
        """Returns whether its file is of no more use."""
        with self._journal.changing() as stored:
            if (found := prepared.on(stored)) and not found.decided:
                stored.held = stored.data = None
        return not (found and found.decided)

    def finish(self, held: PendingBlock, data: Sequence[bytes], *, again: bool) -> None:
        """`data` has the bytes of the files, as far as they are at hand."""
        reach(Point.FILE_DECIDED)
        for file, own in zip_longest(held.files, data):
            self._publish(file, own, again=again)
        with self._journal.changing(settled=held.temps) as stored:
            if held.on(stored):
                stored.checkpoint = asdict(replace(held.checkpoint, epoch=stored.checkpoint["epoch"]))
                for file in (file for file in held.files if file.if_exists == "append"):
                    stored.appended = {"path": file.path, "size": file.final_size}
                stored.held = stored.data = None

    def _publish(self, file: Staged, data: bytes | None, *, again: bool) -> None:
        try:
            with self._connection.use(file.server) as store:
                publish(store, file, data, again=again)
        except Misconfigured as error:
            if file.temp is not None:
                error.remedy += f" The block is decided, so else deliver {file.temp} as {file.path} by hand."
            raise

    def complete_decided(self) -> None:
        with self.turn:
            stored = self._journal.read()
            if stored and (held := PendingBlock.of(stored)) and held.decided:
                self.finish(held, stored.file_data, again=True)

    def delete(self, temp: TempFile) -> bool:
        """A server that is down holds up nothing. The journal keeps the file for a later sweep."""
        with suppress(IsmError):
            with self._connection.use(temp.server) as store:
                discard(store, temp.path)
            self._journal.forget(temp)
            return True
        self._sweep_after = time.monotonic() + _SWEEP_SECONDS
        return False

    def sweep(self, epoch: int, is_stale: Callable[[TempFile], bool]) -> None:
        stale = list(filter(is_stale, self._journal.temp_files())) if time.monotonic() > self._sweep_after else []
        # Listed first: while the epoch is still this worker's, none of them is a successor's.
        if stale and (stored := self._journal.read()) and stored.checkpoint["epoch"] == epoch:
            down: set[str] = set()
            for temp in stale:
                if temp.server not in down and not self.delete(temp):
                    down.add(temp.server)
