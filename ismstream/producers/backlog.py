"""How many rows the source still holds, and for how long. No look reads more than a bounded part of an index."""

import time
from collections import deque
from contextlib import suppress
from typing import Any

from ismstream.model.errors import IsmError, NoSuchTable
from ismstream.producers.sources.serial.exact_guards import has_serial_index
from ismstream.producers.sources.serial.reader import PeriodView
from ismstream.producers.sources.serial.source import Poller
from ismstream.state.records import Task

COUNT_LIMIT = 100_000  # Beyond this, the serials' range stands for their number.
_SECONDS = 3
_SHARE = 0.02  # of the time, at most
_LATER_DAYS = 31


class Unread:
    def __init__(self, task: Task) -> None:
        self.rows: int | None = None
        self.due = time.monotonic() + 1
        self._is_estimate = False
        self._since = task.unread_since
        self._marks: deque[tuple[tuple[int, int], float]] = deque(
            maxlen=5000
        )  # period and serial, and when it was seen
        self._indexed: dict[PeriodView, bool] = {}

    @property
    def facts(self) -> dict[str, Any]:
        """As the task stores them."""
        since = self._marks[0][1] if self._marks and self.rows else None
        return {"unread": self.rows, "unread_since": since, "unread_is_estimate": self._is_estimate and bool(self.rows)}

    def took(self, poller: Poller, rows: int) -> None:
        self.rows = (self.rows and max(0, self.rows - rows)) or None
        while self._marks and self._marks[0][0] <= (poller.position.period, poller.position.serial):
            self._marks.popleft()

    def drained(self) -> None:
        self.rows, self._since = 0, None
        self._marks.clear()

    def measure(self, poller: Poller) -> None:
        started, self.rows, self._is_estimate = time.monotonic(), None, False
        with suppress(IsmError):  # It is then unknown; the next poll says what is wrong.
            self.rows = self._count(poller)
        if self.rows == 0:
            self.drained()
        self.due = time.monotonic() + max(_SECONDS, (time.monotonic() - started) / _SHARE)

    def _count(self, poller: Poller) -> int | None:
        source, position, total, newest = poller.source, poller.position, 0, None
        later = list(poller.periods.later_views(position, poller.periods.system_date()))
        self._is_estimate = len(later) > _LATER_DAYS
        for view, after in [(poller.view, position.serial), *((view, 0) for view in later[:_LATER_DAYS])]:
            with suppress(NoSuchTable):
                if view not in self._indexed:
                    self._indexed[view] = has_serial_index(source, view)
                if not self._indexed[view]:
                    return None
                if (highest := source.highest(view, after)) is not None:
                    count = source.count(view, after, COUNT_LIMIT) if total < COUNT_LIMIT else None
                    self._is_estimate |= count is None
                    total, newest = total + (highest - after if count is None else count), (view.period, highest)
        if newest and (not self._marks or newest > self._marks[-1][0]):
            self._marks.append((newest, self._since or time.time()))
            self._since = None
        return min(total, 2**62)
