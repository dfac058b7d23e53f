"""Tracks how many rows the source still holds and since when, for `status`."""

import time
from collections import deque
from contextlib import suppress

from ismstream.model.errors import IsmError
from ismstream.producers.source import Source
from ismstream.state.records import Backlog, LogReport, Position, Task

_SECONDS = 3
_SHARE = 0.02  # of the time, at most


class BacklogCounter:
    """Asks the source now and then, and counts down in between. It belongs to the producer's thread."""

    def __init__(self, task: Task) -> None:
        self.rows: int | None = None
        self.log: LogReport | None = None
        self.due = time.monotonic() + 1
        self._is_estimate = False
        self._since = task.source.backlog.since
        self._sightings: deque[tuple[tuple[int, int], float]] = deque(maxlen=5000)  # period and serial, and when

    @property
    def now(self) -> Backlog:
        since = self._sightings[0][1] if self._sightings and self.rows else None
        return Backlog(self.rows, since, self._is_estimate and bool(self.rows))

    def took(self, position: Position, rows: int) -> None:
        self.rows = (self.rows and max(0, self.rows - rows)) or None
        while self._sightings and self._sightings[0][0] <= (position.period, position.serial):
            self._sightings.popleft()

    def drained(self) -> None:
        self.rows, self._since = 0, None
        self._sightings.clear()

    def measure(self, source: Source, position: Position) -> None:
        started, left = time.monotonic(), None
        with suppress(IsmError):  # It is then unknown; the next poll says what is wrong.
            self.log = source.report(position)
            left = source.remaining(position)
        self.rows, self._is_estimate = (left.rows, left.is_estimate) if left else (None, False)
        if left and left.newest and (not self._sightings or left.newest > self._sightings[-1][0]):
            self._sightings.append((left.newest, self._since or time.time()))
            self._since = None
        if self.rows == 0:
            self.drained()
        self.due = time.monotonic() + max(_SECONDS, (time.monotonic() - started) / _SHARE)
