"""A cached copy of all tasks, read again when a cheap summary query shows a change."""

import time

from ismstream.state.records import Task
from ismstream.state.tasks import Tasks

_STALE_SECONDS = 20
_QUIET_SECONDS = 5


class TaskWatch:
    def __init__(self, source: Tasks) -> None:
        self._source = source
        self._summary: object = None
        self._due = self._changed_at = self._rest_until = 0.0
        self._tasks: dict[str, Task] = {}

    @property
    def rest(self) -> float:
        """For how many seconds `read` will give nothing new."""
        return self._rest_until - time.monotonic()

    def read(self, *, fresh: bool = False) -> dict[str, Task]:
        """The same dict for as long as it is not read again."""
        if not fresh and time.monotonic() < self._rest_until:
            return self._tasks
        summary = self._source.summary()
        if summary != self._summary:
            self._changed_at = time.monotonic()
        elif time.monotonic() > self._changed_at + _QUIET_SECONDS:  # Even the summary costs, where tasks are many.
            self._rest_until = time.monotonic() + min(1, len(self._tasks) / 200)
        if fresh or summary != self._summary or time.monotonic() > self._due:
            self._tasks, self._summary = self._source.all(), summary
            self._rest_until = max(self._rest_until, time.monotonic() + min(1, len(self._tasks) / 300))
            self._due = time.monotonic() + min(_STALE_SECONDS, 1 + len(self._tasks) / 10)
        return self._tasks
