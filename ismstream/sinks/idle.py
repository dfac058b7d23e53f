"""Lets a lane end while its service is idle, since an idle Kafka consumer still costs CPU."""

import threading
import time
from collections.abc import Sequence

from ismstream.state.records import Task
from ismstream.worker.threads import WorkerKey

SLOW_INTERVAL = 10.0
_IDLE_SECONDS = 40.0  # longer than the default interval, so that a service with steady rows keeps its consumer


class IdleLanes:
    """The lanes of one process that have ended as idle. Every lane's thread and the role's own share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed: dict[
            WorkerKey, tuple[tuple[int, int], float]
        ] = {}  # the revision and last block, and since when
        self._ended: dict[WorkerKey, tuple[int, int]] = {}

    def is_needed(self, lane: WorkerKey, task: Task) -> bool:
        with self._lock:
            return _has_work(task) or self._ended.get(lane) != (task.revision, task.last_block)

    def started(self, lane: WorkerKey) -> None:
        with self._lock:
            self._changed.pop(lane, None)

    def may_end(self, lane: WorkerKey, task: Task, sinks: Sequence[str], interval: float) -> bool:
        """True once the sinks have had every block for a while, where blocks are far apart anyway."""
        now, at = time.monotonic(), (task.revision, task.last_block)
        with self._lock:
            known, since = self._changed.setdefault(lane, (at, now))
            if known != at or _has_work(task) or task.problems:
                self._changed[lane] = (at, now)
                return False
            own = [task.sinks.get(sink) for sink in sinks]
            is_level = all(one and one.seen_at and one.block >= task.last_block for one in own)
            if is_idle := is_level and interval >= SLOW_INTERVAL and now > since + _IDLE_SECONDS:
                self._ended[lane] = at
            return is_idle


def _has_work(task: Task) -> bool:
    return task.due.jobs or task.due.post_tasks_from is not None
