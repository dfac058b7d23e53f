"""Collects the rows of a block that cannot be written, and stores them as dead letters."""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from ismstream.config.service import Service
from ismstream.model.allowance import SHARE_ROWS, Allowance
from ismstream.model.block import Block
from ismstream.model.columns import RECORD, SERIAL, row_label, serials_in
from ismstream.model.errors import BadRow
from ismstream.model.faults import Point, reach
from ismstream.model.routed import Routed
from ismstream.state.dead_letter_rows import locate, pack_row
from ismstream.state.dead_letters import DeadLetterTable
from ismstream.state.records import DeadLetter, Task

log = logging.getLogger("ismstream")


@dataclass(frozen=True)
class DeadLetterNote:
    """New dead letters, by the position of their rows. They count once `token` is in a committed checkpoint."""

    token: str
    letters: Mapping[int, DeadLetter]


class BadRows:
    """The rows that every target leaves out of one commit. The targets add to them side by side."""

    def __init__(self, store: "DeadLetterStore", block: Block | None, routed: Routed, sinks: Collection[str]) -> None:
        self._store = store
        self._block = block
        self._routed = routed
        self._lock = threading.Lock()
        self._allowance = store.allowance(block) if block else None
        self._earlier: dict[str, Collection[int]] = dict.fromkeys(sinks, ())
        if block and block.body and block.number <= store.last_block:
            found = store.earlier(block.number)
            for sink in sinks:
                self._earlier[sink] = locate([one for one in found if sink in one.sinks], routed.source, self._serials)
        self.new: dict[int, tuple[str, str]] = {}  # position: sink and reason
        for sink, route in routed.routes.items():
            for position, reason in sorted(route.rejected.items()) if sink in sinks else ():
                self.add(position, sink, reason)

    @cached_property
    def _serials(self) -> list[int]:
        assert self._block is not None
        return serials_in(self._routed.source, self._block.serial_column)

    @property
    def lenient(self) -> bool:
        return self._allowance is not None

    def left_out_of(self, sink: str) -> frozenset[int]:
        with self._lock:
            return frozenset([*self._earlier[sink], *self.new])

    def add(self, position: int, sink: str, reason: str, place: str = "") -> None:
        """Raises BadRow if the row may not become a dead letter."""
        with self._lock:
            if position in self._earlier[sink] or position in self.new:
                return
            if self._allowance is not None and self._allowance.take(position):
                self.new[position] = (sink, reason)
                return
        assert self._block is not None
        outcome = f"cannot be written to {place}" if place else "is refused"
        label = row_label(self._block.serial_column, self._serials[position], self._block.table)
        label += self._routed.origin(position)
        cause = f"{label} {outcome} (sink {sink}): {reason}"
        again = "batch retry ID" if self._block.serial_column == RECORD else f"task resend {self._block.service}"
        if self._allowance is not None:
            error = self._store.commit.too_many(cause)
        elif self._block.serial_column == SERIAL:  # A log or a topic has the change as it was.
            remedy = (
                "Change the target or the sink's mapping, or keep such rows aside with commit: {rollback: failed_rows}."
            )
            error = BadRow(cause, remedy)
        else:
            error = BadRow(
                cause,
                "Change the target or the sink's mapping; or correct the row at the source and run "
                f"`ismstream {again} --accept-changes`; or keep such rows aside with "
                "commit: {rollback: failed_rows}.",
            )
        error.block, error.sinks = self._block.number, [sink]
        raise error

    def store(self) -> DeadLetterNote | None:
        """Put the new letters into the state database, before the commit that leaves their rows out."""
        block = self._block
        if block is None or not self.new:
            return None
        rows = {position: self._routed.row(position) for position in self.new}
        takers = [name for name in self._earlier if name in (block.replay_for or self._earlier)]
        letters = {
            position: DeadLetter(
                block=block.number,
                period=block.period,
                date=block.date,
                table=rows[position][0] or block.table,
                serial_column=block.serial_column,
                serial=self._serials[position],
                sink=sink,
                sinks=sorted(name for name in takers if position not in self._earlier[name]),
                reason=reason.replace("\0", "\\0"),
                row=pack_row(rows[position][1], 0),
                failed_at=time.time(),
            )
            for position, (sink, reason) in sorted(self.new.items())
        }
        letter_note = DeadLetterNote(uuid.uuid4().hex, letters)
        self._store.letters.store(block.task, letter_note.token, list(letters.values()))
        reach(Point.LETTERS_STORED)
        return letter_note


class DeadLetterStore:
    """Stores and confirms the dead letters of one lane's blocks."""

    def __init__(self, letters: DeadLetterTable, task: Task, service: Service) -> None:
        self.letters = letters
        self.commit = service.commit
        self._service = service
        self.last_block = 0  # A block up to this one may have letters from when another sink took it.
        self.confirmed: frozenset[str] = frozenset()
        self._task = task
        self._recent: deque[tuple[int, int]] = deque(maxlen=SHARE_ROWS)  # each block's rows and bad rows

    def confirm(self, tokens: Collection[str], applied: Mapping[str, int], *, startup: bool = False) -> None:
        if startup or not self.confirmed.issuperset(tokens):
            self.letters.confirm(self._task.id, tokens, applied)
            self.last_block = self.letters.last_block(self._task.id)
            self.confirmed = frozenset(tokens)

    def earlier(self, number: int) -> list[DeadLetter]:
        return list(self.letters.of_blocks(self._task.id, number, number))

    def allowance(self, block: Block) -> Allowance | None:
        """A small block is judged together with those before it, or a trickle of bad rows would never stop."""
        allowed, rows = self._service.allowance(block.row_count, replay=bool(block.replay_for)), block.row_count
        if allowed is None or block.replay_for:
            return allowed
        for count, bad in reversed(self._recent):
            if (rows := rows + count) > SHARE_ROWS:
                break
            allowed.spent += bad
        return allowed

    def committed(self, block: Block, bad_rows: BadRows) -> None:
        if block.row_count and not block.replay_for:
            self._recent.append((block.row_count, len(bad_rows.new)))
        if bad_rows.new:
            sink, reason = bad_rows.new[min(bad_rows.new)]
            log.warning(
                "%s: block %d left dead letters: %d. The first, at the sink %s: %s",
                *(block.service, block.number, len(bad_rows.new), sink, reason),
            )
