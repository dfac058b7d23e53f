"""Tells the state database and the log how far a lane is, without a write for every block."""

import logging
import time
from collections import Counter, deque
from dataclasses import replace

from ismstream.config.service import is_sink
from ismstream.model.counted import counted
from ismstream.sinks.checkpoint import Checkpoints
from ismstream.sinks.delivery import Delivery
from ismstream.state.records import Progress, Task
from ismstream.state.store import State
from ismstream.worker.threads import SIGN_OF_LIFE

log = logging.getLogger("ismstream")
_REPORT_SECONDS = 0.1
_LOG_SECONDS = 2.0
_RATE_SECONDS = 10.0


class ProgressReporter:
    def __init__(self, state: State, task: Task) -> None:
        self._state = state
        self._task = task
        self._unreported: dict[str, Progress] = {}
        self._unlogged: list[int] = []
        self._rows: Counter[str] = Counter()
        self._recent: dict[str, deque[tuple[float, int]]] = {}
        self._started = time.monotonic()
        self._serial: int | None = None
        self._reported_at = self._logged_at = 0.0

    def add(self, delivery: Delivery, checkpoints: Checkpoints) -> None:
        unmatched = delivery.routed.unmatched()
        for sink, checkpoint in (item for item in checkpoints.items() if is_sink(item[0])):
            rows, earlier = delivery.count(sink), self._unreported.get(sink, Progress(0, None))
            self._unreported[sink] = Progress(
                checkpoint.block, checkpoint.serial, earlier.rows + rows, earlier.unmatched + unmatched
            )
            self._rows[sink] += rows
        self._unlogged.append(delivery.number)
        self._serial = self._serial if delivery.mark.serial is None else delivery.mark.serial

    @property
    def is_reported(self) -> bool:
        return not self._unreported

    def keep_alive(self, checkpoints: Checkpoints) -> None:
        if not self._unreported and time.monotonic() > self._reported_at + SIGN_OF_LIFE:
            self._unreported = {sink: Progress(at.block, at.serial) for sink, at in checkpoints.items()}

    def _rate(self, sink: str, rows: int, moment: float) -> float:
        recent = self._recent.setdefault(sink, deque())
        recent.append((moment, rows))
        while recent[0][0] < moment - _RATE_SECONDS:
            recent.popleft()
        return sum(count for _, count in recent) / max(1.0, min(_RATE_SECONDS, moment - self._started))

    def flush(self, *, now: bool = False) -> None:
        moment = time.monotonic()
        if self._unlogged and (now or moment > self._logged_at + _LOG_SECONDS):
            first, last = self._unlogged[0], self._unlogged[-1]
            log.info(
                "%s: applied %s, up to serial %s: %s",
                self._task.service,
                f"block {first}" if first == last else f"{len(self._unlogged)} blocks, {first} to {last}",
                self._serial,
                ", ".join(f"{counted(rows, 'row')} to {sink}" for sink, rows in self._rows.items() if rows)
                or "no rows",
            )
            self._unlogged, self._rows, self._logged_at = [], Counter(), moment
        if self._unreported and (now or moment > self._reported_at + _REPORT_SECONDS):
            rated = {
                sink: replace(new, rate=self._rate(sink, new.rows, moment)) for sink, new in self._unreported.items()
            }
            self._state.tasks.report_progress(self._task.id, rated)
            self._unreported, self._reported_at = {}, moment
